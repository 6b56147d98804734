//! The OpenAI-compatible server.
//!
//! A request passes the `gate`, becomes an `order` (by `chat` or `completions`), is put on the
//! engine and followed by a `generation`, and goes back in its dialect's words through `respond`.

mod body;
mod call_format;
mod catalog;
mod chat;
mod choice;
mod completions;
mod conversation;
mod gate;
mod generation;
mod images;
mod json_size;
mod life_cycle;
mod offload;
mod options;
mod order;
mod params;
mod reload;
mod respond;
mod routes;
mod tasks;

pub use life_cycle::serve;
pub use options::{Limits, ServeOptions};
