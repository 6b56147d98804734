//! transformers' processors: how a model's images are sized, and what they become in its prompt.

mod config;
mod grid;
mod pending;
mod prompt;
mod tiles;

pub use pending::PendingImages;
pub use prompt::{MAX_IMAGES, MAX_PIXELS_IN_ALL, MAX_RESIZED_PIXELS, Processor, PromptError};
