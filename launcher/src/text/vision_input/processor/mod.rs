//! transformers' image processors: how a model's images are resized, and expanded in its prompt.

mod config;
mod grid;
mod pending;
mod prompt;
mod tiles;

pub use pending::PendingImages;
pub use prompt::{MAX_IMAGES, MAX_RESIZED_PIXELS, MAX_TOTAL_PIXELS, Processor, PromptError};
