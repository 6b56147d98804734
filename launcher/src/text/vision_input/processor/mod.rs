//! transformers' image processors: how a model's images are resized, and expanded in its prompt.

mod config;
mod gemma;
mod grid;
mod layout;
mod pending;
mod pixtral;
mod prompt;
mod settings;
mod tiles;

pub use pending::PendingImages;
pub use prompt::{
    MAX_IMAGES, MAX_RESIZED_PIXELS, MAX_TOTAL_PIXELS, Processor, PromptError,
    check_no_audio_or_video,
};
