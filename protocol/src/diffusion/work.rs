//! The steps of an image task.
//!
//! Images are painted in rounds. Where every rank holds the whole pipeline, rank `r` takes image
//! `first + r` of a round, if the job has so many. Where the pipeline is split, a round is one image.

use serde::{Deserialize, Serialize};

use super::ImageJob;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ImageWork {
    /// Takes the task in, and encodes its prompts.
    Begin(Box<ImageJob>),
    /// Takes one stride. Stride 0 starts a round, whichever came before it.
    Denoise {
        first: usize,
        step: usize,
        /// What the stride before gave as [`ImageOutput::Latents`], if it gave any.
        latents: Option<Vec<u8>>,
    },
    /// Decodes the round's images.
    Finish { first: usize },
}

/// What a rank has to show for a stroke.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ImageOutput {
    /// From the last of the ranks that the UNet is split over, for the first of them.
    Latents(Vec<u8>),
    Image(Image),
    /// In place of an image whose latents or pixels were not finite.
    NotFinite,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Image {
    pub index: usize,
    /// `[height, width, 3]`, all black if it is flagged.
    pub rgb: Vec<u8>,
    pub safety: Safety,
    /// What it was decoded from, in little-endian float32.
    pub latents: Vec<u8>,
}

/// The safety checker's verdict. Without a checker every image is clear.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Safety {
    Clear,
    /// Not flagged, but by so little that other rounding might flag it.
    Close,
    Flagged,
}

impl Image {
    pub fn is_flagged(&self) -> bool {
        self.safety == Safety::Flagged
    }
}
