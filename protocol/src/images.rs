//! A task's images as the ranks see them: decoded, resized and tiled.

use serde::{Deserialize, Serialize};

/// The most pixels in all of a job's pictures. They take three quarters of a frame, and leave room
/// for a prompt of three million tokens with their positions.
pub const MAX_JOB_PIXELS: usize = 1 << 26;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VisionInput {
    /// In the order of the prompt's image tokens. An image that is tiled gives several.
    pub pictures: Vec<Picture>,
    /// For red, green and blue, the 256 values that a byte has once rescaled and normalised.
    pub levels: [Vec<f32>; 3],
    /// Only for a model with M-RoPE.
    pub positions: Option<MropePositions>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Picture {
    pub height: usize,
    pub width: usize,
    /// `[height, width, 3]`. Empty while the task waits, and for a rank that has no tower.
    #[serde(with = "serde_bytes")]
    pub rgb: Vec<u8>,
}

impl Picture {
    /// A picture with a size and no pixels.
    pub fn size_only(height: usize, width: usize) -> Self {
        Self { height, width, rgb: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MropePositions {
    /// Each token's time, row and column.
    pub prompt: Vec<[u32; 3]>,
    /// The position of the first new token, on all three axes.
    pub next: u32,
}
