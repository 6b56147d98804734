//! A prompt's images after their headers are checked and before they are decoded.

use std::fmt;
use std::sync::Arc;

use crynux_protocol::images::Picture;

use super::PromptError;
use super::config::ProcessorConfig;
use crate::engine::PictureSource;
use crate::text::vision_input::ImageFile;
use crate::text::vision_input::pixel_budget::PixelPermit;

/// Files whose sizes are within the limits. They stay compressed until they are needed.
pub struct PendingImages {
    pub(super) files: Vec<ImageFile>,
    pub(super) config: Arc<ProcessorConfig>,
    /// The total pixels after resizing.
    pub(super) resized_pixels: usize,
}

/// Leaves the files out.
impl fmt::Debug for PendingImages {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("PendingImages").finish_non_exhaustive()
    }
}

impl PendingImages {
    pub fn into_source(self: Arc<Self>) -> PictureSource {
        Arc::new(move || self.decode().map_err(|error| error.to_string()))
    }

    /// Finds a damaged file before its task is queued, and keeps no pixel.
    pub fn check(&self) -> Result<(), PromptError> {
        (1..).zip(&self.files).try_for_each(|(number, file)| {
            let _permit = PixelPermit::acquire(file.size().pixels());
            file.decode().map(drop).map_err(|error| PromptError::Image(number, error))
        })
    }

    /// Decodes and resizes the images into the job's pictures.
    pub fn decode(&self) -> Result<Vec<Picture>, PromptError> {
        let largest = self.files.iter().map(|file| file.size().pixels()).max();
        let _permit = PixelPermit::acquire(largest.unwrap_or(0) + self.resized_pixels);
        let ProcessorConfig { layout, filter, .. } = &*self.config;
        let mut pictures = Vec::new();
        for (number, file) in (1..).zip(&self.files) {
            let unusable = |error| PromptError::Image(number, error);
            let picture = file.decode().map_err(unusable)?;
            pictures.extend(layout.pictures(picture, *filter).map_err(unusable)?);
        }
        Ok(pictures)
    }
}
