//! What multiplying packed matrices takes on a card, beyond what dense ones take.

use std::collections::BTreeSet;

use crynux_protocol::description::Part;

use super::weights::{Segment, first_alike_layers, segments};
use super::{FLOAT32, RankShard};

/// A longer chunk multiplies dequantised slices of a matrix.
const MAX_FUSED_CHUNK_TOKENS: usize = 256;
const MAX_SLICE_WEIGHTS: usize = 64 << 20;
/// Decoding may hold this many partial sums of each of a matmul's outputs.
const PARTIAL_SUMS: u64 = 8;

/// Each is the most that any one matmul takes, in bytes.
#[derive(Clone, Copy, Default)]
pub struct PackedScratch {
    slice: u64,
    /// A token's input, copied in the order of a permuted matrix's columns.
    pub permuted_input: u64,
    /// For each row of a decode pass.
    pub partial_sums: u64,
}

impl PackedScratch {
    pub fn of_layers(shard: &RankShard) -> Self {
        let layers = BTreeSet::from_iter(first_alike_layers(shard.model));
        Self::of(shard, layers.into_iter().flat_map(|layer| segments(shard, Some(layer))))
    }

    pub fn of_head(shard: &RankShard) -> Self {
        let part = if shard.model.tied_head { Part::Embedding } else { Part::Head };
        let head = segments(shard, None).into_iter().filter(|it| it.stack.part == part);
        Self::of(shard, head.map(|head| Segment { rows: shard.rank_plan.vocab.len(), ..head }))
    }

    pub fn dequantized(&self, chunk_tokens: usize) -> u64 {
        if chunk_tokens > MAX_FUSED_CHUNK_TOKENS { self.slice } else { 0 }
    }

    fn of(shard: &RankShard, segments: impl Iterator<Item = Segment>) -> Self {
        let mut most = Self::default();
        for Segment { stack, format, depth, rows, .. } in segments {
            let Some(format) = format.filter(|_| shard.is_cuda) else { continue };
            let experts = shard.model.experts.filter(|_| stack.part.is_of_expert());
            let (picks, outputs) = experts.map_or((1, rows), |it| (it.active, rows / it.count));
            let slice = MAX_SLICE_WEIGHTS.min(rows * depth) as u64 * shard.element_bytes();
            let copied = if format.is_permuted { picks * depth } else { 0 } as u64;
            let sums = (picks * outputs) as u64 * PARTIAL_SUMS;
            most = Self {
                slice: most.slice.max(slice),
                permuted_input: most.permuted_input.max(copied * shard.element_bytes()),
                partial_sums: most.partial_sums.max(sums * FLOAT32),
            };
        }
        most
    }
}
