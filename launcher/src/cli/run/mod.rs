//! `run`: one prompt, streamed, or Crynux tasks, to files.

mod args;
mod destinations;
mod earlier;
mod logits;
mod prompt;
mod report;
mod tasks;
mod trace;

pub use args::{Args, announce, main};
pub use destinations::{check as check_destination, check_writable};
