//! The OpenAI-compatible server.
//!
//! A request passes the `gate`, becomes an `order` (by `chat` or `completions`), is put on the
//! engine and followed by a `generation`, and goes back in its dialect's words through `respond`.

mod admission;
mod catalog;
mod crynux;
mod lifecycle;
mod offload;
mod openai;
mod options;
mod params;
mod reload;
mod routes;

pub use lifecycle::serve;
pub use options::{Limits, ServeOptions};
