//! Why a language model or an image pipeline cannot be opened.

use crate::models::hub::HubError;
use crate::models::{CheckpointError, ConfigError};
use crate::planner::PlanError;
use crate::util::digests::UnreadableFile;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Hub(#[from] HubError),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    #[error(transparent)]
    Changed(#[from] UnreadableFile),
    /// The engine knows nothing of tokenizers, so the cause is in words.
    #[error("cannot draft with {name}: {cause}")]
    Draft { name: String, cause: String },
}
