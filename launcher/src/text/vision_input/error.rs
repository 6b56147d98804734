//! The errors of reading one image.

use std::fmt::Display;

use super::{MAX_FILE_BYTES, MAX_PIXELS, MAX_SIDE, Size};

/// Each message continues a sentence that names the image.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImageError {
    #[error("is not valid base64")]
    Base64,
    #[error("is not a PNG, JPEG, WebP or GIF file")]
    UnknownFormat,
    #[error("is over {} MiB", MAX_FILE_BYTES >> 20)]
    FileTooLarge,
    #[error("is {0} pixels, and the limits are {MAX_SIDE} on a side and {MAX_PIXELS} in all")]
    TooManyPixels(Size),
    #[error("cannot be read as {format}: {cause}")]
    Unreadable { format: &'static str, cause: String },
    #[error("is {0} pixels, and this model's limit on the aspect ratio is {1}")]
    AspectRatio(Size, usize),
}

impl ImageError {
    pub(super) fn unreadable(format: &'static str, cause: impl Display) -> Self {
        Self::Unreadable { format, cause: cause.to_string() }
    }
}
