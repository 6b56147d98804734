//! The vision tower's activation memory. It counts the tensors that the rank's `vision` holds at
//! once.

use super::{TowerKind, Vision};
use crate::description::Activation;

const FLOAT32: u64 = 4;
/// A patch's row, column and place in its window, and the indices and weights made from them.
const INDEX_BYTES: u64 = 64;

impl Vision {
    /// The most memory that encoding takes beside the weights, its result included, for so many
    /// image tokens over all rows. Every head size that is accepted has a fused attention kernel,
    /// so nothing grows faster than the tokens.
    pub fn scratch_bytes(&self, tokens: usize, element: u64) -> u64 {
        let patches = (self.merge * self.merge) as u64;
        // Angles, their doubled copy, cosines and sines.
        let persistent = 4 * self.head_dim() as u64 * FLOAT32 + INDEX_BYTES;
        let work = self.input_bytes(element).max(patches * self.block_bytes(element));
        // One more, for putting the embeddings back in order.
        let results = (self.deep_layers() as u64 + 2) * self.output as u64 * element;
        // A quarter more, for the blocks that the allocator caches but cannot reuse.
        (patches * persistent + work + results).saturating_mul(5 * tokens as u64) / 4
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

    /// The bytes per patch in a block. Adding the positions and merging take less than attention.
    fn block_bytes(&self, element: u64) -> u64 {
        let (hidden, intermediate) = (self.hidden as u64, self.intermediate as u64);
        // The stream and its norm, three projections and two rotated copies; then either a
        // rotation's three float32 copies, or the result in runs, joined, and the kernel's buffer.
        let attention = hidden * (7 * element + 3 * FLOAT32);
        let copies = if self.activation == Activation::GeluNew { 5 } else { 2 };
        attention.max((3 * hidden + copies * intermediate) * element)
    }
}
