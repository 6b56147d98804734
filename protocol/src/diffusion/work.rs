//! The steps of an image task.
//!
//! Images are generated in rounds. In a data-parallel plan, rank `r` takes image `first + r` of a
//! round, if the job has that many. Where the pipeline is split, a round is one image.

use serde::{Deserialize, Serialize};

use super::ImageJob;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ImageWork {
    /// Registers the task, and encodes its prompts.
    Begin(Box<ImageJob>),
    /// Runs one denoising step. Step 0 starts a round, whichever came before it.
    Denoise {
        first: usize,
        step: usize,
        /// The previous step's [`ImageOutput::Latents`], if it gave any.
        latents: Option<Vec<u8>>,
    },
    /// Decodes the round's images with the VAE.
    Finish { first: usize },
}

/// A rank's output for one [`ImageWork`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ImageOutput {
    /// The latents from the last rank of a split UNet, which the launcher passes to its first.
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
    /// The latents that it was decoded from, in little-endian float32.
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
