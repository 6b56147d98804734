//! Reduces an image task's prompts and scheduler to the linear sums that the ranks work out.

mod files;
mod prompt;
mod schedule;

pub use files::FileError;
pub use prompt::{Flaw, MAX_CHUNKS, MAX_PROMPT_BYTES, PromptError, Prompter, SyntaxError};
pub use schedule::{Method, Schedule, ScheduleError, schedule};
