//! Turns image files into a job's pixels and tokens, with the same pixel values as transformers.

mod error;
mod file;
mod formats;
mod orientation;
mod pixel_budget;
mod processor;

pub use crynux_resize::Size;
pub use error::ImageError;
pub use file::{DecodeMode, ImageFile, MAX_FILE_BYTES, MAX_PIXELS, MAX_SIDE};
pub use processor::{
    MAX_IMAGES, MAX_RESIZED_PIXELS, MAX_TOTAL_PIXELS, PendingImages, Processor, PromptError,
    check_no_audio_or_video,
};
