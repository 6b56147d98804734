//! The HTTP server: OpenAI's and Anthropic's APIs and Crynux tasks, on one engine.
//!
//! Each API has a folder whose `mod.rs` lists its routes. A handler passes `admission`, reads its
//! `params`, finds its model in the `catalog`, and makes a job with `text` or `imagegen`. Those
//! that generate text only translate, and leave the rest to `generation`.

// The APIs.
mod anthropic;
mod crynux;
mod openai;
mod tokenize;

// What they share.
mod admission;
mod catalog;
mod conversation;
mod error;
mod generation;
mod offload;
mod params;
mod prompt_limits;
mod state;
mod without_job;

// The process.
mod lifecycle;
mod options;
mod reload;

pub use lifecycle::serve;
pub use options::{Limits, ServeOptions};
