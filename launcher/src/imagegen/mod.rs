//! Image pipelines: from a request to a job, and from the job's output to PNG files.
//!
//! The launcher computes the prompts' weights and each denoising step's coefficients, so ranks know
//! nothing of prompt syntax or samplers.

mod defaults;
mod error;
mod files;
mod model;
mod png;
mod prompt;
mod request;
mod running;
mod samplers;
mod size;

pub use self::png::{encode_png, is_our_png};
pub use defaults::PipelineDefaults;
pub use error::ImageRequestError;
pub use files::FileError;
pub use model::{ImageModel, PipelineConfig, PreparedImageTask};
pub use prompt::{
    InvalidPrompt, MAX_CHUNKS, MAX_PROMPT_BYTES, PromptEncoder, PromptError, SyntaxError,
};
pub use request::{
    ImageRequest, Lora, MAX_GUIDANCE, MAX_IMAGES, MAX_SEED, MAX_STEPS, PipelineSpec, SchedulerSpec,
};
pub use running::{GeneratedImages, RunningImageTask};
pub use samplers::{SamplerKind, Schedule, ScheduleError, schedule};
pub use size::{ImageSize, MAX_PIXELS};
