//! Why an image request makes no job.

use std::sync::Arc;

use super::{PromptError, ScheduleError};
use crate::engine::OpenError;

#[derive(Debug, thiserror::Error)]
pub enum ImageRequestError {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error("this model's images must have sides that are multiples of {multiple}")]
    Size { multiple: usize },
    #[error(transparent)]
    Scheduler(#[from] ScheduleError),
    /// Every later request gets the same error.
    #[error(transparent)]
    Tokenizer(Arc<PromptError>),
    #[error(transparent)]
    Prompt(#[from] PromptError),
}
