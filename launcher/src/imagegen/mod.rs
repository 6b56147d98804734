//! Reduces an image task's prompts and scheduler to the linear sums that the ranks work out.

mod defaults;
mod files;
mod model;
mod png;
mod prompt;
mod running;
mod samplers;
mod size;

pub use self::png::{encode_png, is_our_png};
pub use defaults::PipelineDefaults;
pub use files::FileError;
pub use model::{ImageModel, PipelineConfig, PreparedImageTask};
pub use prompt::{Flaw, MAX_CHUNKS, MAX_PROMPT_BYTES, PromptError, Prompter, SyntaxError};
pub use running::{Pictures, RunningImageTask};
pub use samplers::{Method, Schedule, ScheduleError, schedule};
pub use size::{ImageSize, MAX_PIXELS};
