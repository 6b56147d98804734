//! A Crynux task, from its JSON to a job and from the job's tokens to the stock worker's bytes.

mod coerce;
mod differences;
mod error;
mod error_conversions;
mod fields;
mod generation;
pub mod image_task;
mod images;
mod json_schema;
mod llm_task;
mod message;
mod prepare;
mod quantization;
mod result;
mod stock_llm;
mod strict;
#[cfg(test)]
mod strict_tests;
mod syntax;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod traceback_tests;

pub use error::{RunError, TaskError, TaskErrorKind};
pub use images::{image_formats, images_differ_from_stock};
pub use llm_task::{GenerationConfig, LlmTask, MAX_TASK_BYTES};
pub use message::{Block, Content, Message};
pub use prepare::{Executor, PreparedLlmTask, prepare, prepare_with_processor};
pub use quantization::Quantization;
pub use result::{Choice, FinishReason, LlmResult, Usage};
pub use stock_llm::{ModelKey, RunningLlmTask, StockLlm};
