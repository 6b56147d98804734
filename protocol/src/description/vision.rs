//! A vision tower: what turns pictures into embeddings.

use serde::{Deserialize, Serialize};

use crate::job::Token;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vision {
    /// The token whose places in a prompt take the tower's embeddings.
    pub image_token: Token,
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The side of the square of patches that makes one token.
    pub merge: usize,
}

impl Vision {
    /// Each tensor's name, without the prefix that a checkpoint may put before it, and its shape.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        Vec::new()
    }

    /// How many of the decoder's first layers have more of the tower's features added after them.
    /// The stage that holds the tower holds these too.
    pub fn deep_layers(&self) -> usize {
        0
    }

    /// The most memory that encoding takes beside the weights, for a prompt of so many tokens.
    pub fn scratch_bytes(&self, _tokens: usize, _element: u64) -> u64 {
        0
    }
}
