//! `run`: one prompt, streamed, or Crynux tasks, to files.

mod args;
mod logits;
mod outputs;
mod prompt;
mod report;
mod stale_outputs;
mod tasks;
mod trace;

pub use args::{Args, log_plan, main};
pub use outputs::{check as check_destination, check_writable};
pub use prompt::read_image;
