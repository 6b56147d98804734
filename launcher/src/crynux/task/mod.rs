//! A Crynux task, from its JSON to a job and from the job's tokens to the stock worker's bytes.

mod differences;
mod error;
mod fields;
pub mod image_task;
mod images;
mod lenient;
mod llm_task;
mod message;
mod prepare;
mod result;
mod syntax;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod traceback_tests;

use crate::text::generation::{defaults, job as generation, stop};

pub use defaults::GenerationDefaults;
pub use error::{TaskError, TaskErrorKind};
pub use generation::{is_plain_greedy, sampling_job};
pub use images::{image_formats, images_differ_from_stock};
pub use llm_task::{GenerationConfig, LlmTask, MAX_TASK_BYTES, Origin};
pub use message::{Block, Content, Message};
pub use prepare::{Executor, Prepared, prepare, prepare_at, prepare_with_processor};
pub use result::{Choice, FinishReason, LlmResult, Usage};
pub use stop::stop_strings;
