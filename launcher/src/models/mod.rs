//! Models on disk: what `config.json` describes, where the weights are, and how both are
//! downloaded.

mod checkpoint;
mod config;
pub mod diffusion;
mod families;
mod fields;
mod file_set;
pub mod gguf;
pub mod hub;
mod prediction_head;
mod quantization;
mod rope;
mod vision;

pub use checkpoint::{CheckpointError, FileProblem};
pub use config::{ConfigError, MissingVisionTower, ModelConfig};
pub use families::FamilyCompat;
pub use fields::{MAX_POSITIONS, Unsupported};
pub use file_set::FileSet;
pub use prediction_head::HeadError;
pub use quantization::QUANTIZATION_FILES;
pub use vision::{DEFAULT_SOFT_TOKENS, SOFT_TOKENS};
