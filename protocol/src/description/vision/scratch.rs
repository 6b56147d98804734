//! The vision tower's activation memory. It counts the tensors that the rank's `vision` holds at
//! once.

use super::{TowerKind, Vision};
use crate::description::Activation;

const FLOAT32: u64 = 4;
/// A patch's row, column and place in its window, and the indices and weights made from them.
const INDEX_BYTES: u64 = 64;
/// The default maximum of the Qwen processors.
const MAX_PICTURE_TOKENS: usize = 16_384;
/// Pixtral's mask grows with the square of a prompt's patches, so a context full of them could never
/// fit. This many of its largest pictures are budgeted.
const MASKED_PICTURES: usize = 2;
/// Gemma's pictures have many patches for each token, so a context full of them would leave little
/// of it for text.
const POOLED_PICTURES: usize = 8;

impl Vision {
    /// The tokens of the largest picture that is budgeted, which for a tiled tower is one tile.
    pub fn picture_tokens(&self) -> usize {
        match self.design {
            TowerKind::Tiled { side } | TowerKind::Siglip { side } => {
                side.div_ceil(self.merge).pow(2)
            }
            TowerKind::Windowed { .. } | TowerKind::Interpolated { .. } => MAX_PICTURE_TOKENS,
            TowerKind::Gemma4(tower) => tower.max_tokens,
            TowerKind::Pixtral(tower) => tower.image_size.div_ceil(self.merge * self.patch).pow(2),
        }
    }

    /// The embeddings and the DeepStack features of so many image tokens.
    pub fn feature_bytes(&self, tokens: usize, element: u64) -> u64 {
        (tokens * (1 + self.deep_layers()) * self.output) as u64 * element
    }

    /// What [`Self::scratch_bytes`] becomes when a prompt's pictures are encoded together, with the
    /// padding and masks of transformers.
    pub fn batch_scratch_bytes(&self, tokens: usize, element: u64) -> u64 {
        let largest = self.picture_tokens();
        // Booleans, their additive form, and the copy by which a card aligns its rows.
        let mask = |tokens: usize| {
            ((tokens * self.merge * self.merge) as u64).saturating_pow(2) * (1 + 2 * element)
        };
        match self.design {
            TowerKind::Siglip { .. } => {
                self.scratch_bytes(tokens.min(POOLED_PICTURES * largest), element)
            }
            // The processor fills at least half of a picture's tokens.
            TowerKind::Gemma4(_) => {
                let pictures = (2 * tokens).div_ceil(largest).min(POOLED_PICTURES);
                pictures as u64 * (self.scratch_bytes(largest, element) + mask(largest))
            }
            TowerKind::Pixtral(_) => {
                self.scratch_bytes(tokens, element) + mask(tokens.min(MASKED_PICTURES * largest))
            }
            _ => self.scratch_bytes(tokens, element),
        }
    }

    /// The most memory that encoding takes beside the weights, its result included, for so many
    /// image tokens over all rows. Every head size that is accepted has a fused attention kernel,
    /// so nothing grows faster than the tokens.
    pub fn scratch_bytes(&self, tokens: usize, element: u64) -> u64 {
        let patches = (self.merge * self.merge) as u64;
        // Angles, their doubled copy, cosines and sines.
        let persistent = 4 * self.head_dim() as u64 * FLOAT32 + INDEX_BYTES;
        let block = patches * self.block_bytes(element);
        let (embedding, features) = (self.output as u64 * element, self.feature_bytes(1, element));
        // The stream and its norm's copies, and then the embeddings before and after reordering.
        let merging = patches * self.hidden as u64 * (2 * element + 3 * FLOAT32) + 2 * embedding;
        // Gemma 4 pools by a matrix that has a weight for each patch and token.
        let merging = match self.design {
            TowerKind::Gemma4(tower) => merging + patches * tower.max_tokens as u64 * FLOAT32,
            _ => merging,
        };
        let work = self.input_bytes(element).max(block.max(merging) + features - embedding);
        // `reference` may copy the features for the rows of a job.
        (patches * persistent + work).max(2 * features).saturating_mul(tokens as u64)
    }

    /// The bytes per token until its patches are embedded.
    fn input_bytes(&self, element: u64) -> u64 {
        // A tile may have almost one more row and column of patches, which are left out.
        let across = self.merge + usize::from(matches!(self.design, TowerKind::Tiled { .. }));
        let samples = 3 * (across * self.patch).pow(2) as u64;
        let pixels = samples * self.frames as u64 * element;
        // Bytes, their indices and their levels, beside the patches and their joined copy.
        let lookup = samples * (1 + 4 + element) + 2 * pixels;
        // A convolution may copy its input with the channels padded to eight, and its output.
        let outputs = (self.merge * self.merge * self.hidden) as u64;
        lookup.max(4 * pixels + 2 * outputs * FLOAT32)
    }

    /// The bytes per patch in a block. Adding the positions takes less than attention.
    fn block_bytes(&self, element: u64) -> u64 {
        let (hidden, intermediate) = (self.hidden as u64, self.intermediate as u64);
        // The stream and its norm, three projections and two rotated copies; then either a
        // rotation's three float32 copies, or the result in runs, joined, and the kernel's buffer.
        let rotation =
            if matches!(self.design, TowerKind::Siglip { .. }) { 0 } else { 3 * FLOAT32 };
        let attention = hidden * (7 * element + rotation);
        let copies = if self.activation == Activation::GeluNew { 5 } else { 2 };
        attention.max((3 * hidden + copies * intermediate) * element)
    }
}
