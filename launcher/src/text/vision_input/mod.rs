//! From image files to the pictures and tokens of a job, with transformers' pixels.

mod error;
mod file;
mod formats;
mod orientation;
mod pixel_budget;
mod processor;
mod resize;

pub use error::ImageError;
pub use file::{ImageFile, MAX_FILE_BYTES, MAX_PIXELS, MAX_SIDE, Reading, Size};
pub use processor::{
    MAX_IMAGES, MAX_PIXELS_IN_ALL, MAX_RESIZED_PIXELS, PendingImages, Processor, PromptError,
};
