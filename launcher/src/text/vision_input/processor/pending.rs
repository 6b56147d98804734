//! A prompt's images between their headers and their pixels.

use std::fmt;
use std::sync::Arc;

use crynux_protocol::images::Picture;

use super::PromptError;
use super::config::{Layout, Settings};
use crate::engine::PictureSource;
use crate::text::vision_input::ImageFile;
use crate::text::vision_input::pixel_budget::Allowance;
use crate::text::vision_input::resize::resize;

/// Files whose sizes are within the limits. They take no more memory than they came with.
pub struct PendingImages {
    pub(super) files: Vec<ImageFile>,
    pub(super) settings: Arc<Settings>,
    /// Of all the pictures that they become.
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
            let _allowance = Allowance::take(file.size().pixels());
            file.decode().map(drop).map_err(|error| PromptError::Image(number, error))
        })
    }

    /// The job's pictures.
    pub fn decode(&self) -> Result<Vec<Picture>, PromptError> {
        let largest = self.files.iter().map(|file| file.size().pixels()).max();
        let _allowance = Allowance::take(largest.unwrap_or(0) + self.resized_pixels);
        let Settings { layout, filter, .. } = &*self.settings;
        let mut pictures = Vec::new();
        for (number, file) in (1..).zip(&self.files) {
            let unusable = |error| PromptError::Image(number, error);
            let picture = file.decode().map_err(unusable)?;
            match layout {
                Layout::Tiles(tiles) => pictures.extend(tiles.pictures(picture, *filter)),
                Layout::Grid(grid) => {
                    let size = grid.resized(grid.cells(file.size()).map_err(unusable)?);
                    pictures.push(resize(picture, size, *filter));
                }
            }
        }
        Ok(pictures)
    }
}
