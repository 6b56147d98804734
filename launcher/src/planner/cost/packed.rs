//! What multiplying packed matrices takes on a card, beyond what dense ones take.

use std::collections::BTreeSet;

use crynux_protocol::description::{
    MAX_DEQUANTIZED_WEIGHTS, MAX_FUSED_TOKENS, MAX_PARTIAL_SUM_BYTES,
};

use super::RankShard;
use super::weights::{Segment, first_alike_layers, segments};

/// The decode graphs of 16, 32 and 64 rows.
const GRAPHS_WITH_PARTIAL_SUMS: u64 = 3;

/// Each is the most that any one matmul takes, in bytes.
#[derive(Clone, Copy, Default)]
pub struct PackedScratch {
    slice: u64,
    /// A token's input, copied in the order of a permuted matrix's columns.
    pub permuted_input: u64,
    /// For all the decode graphs.
    pub partial_sums: u64,
}

impl PackedScratch {
    pub fn new(shard: &RankShard) -> Self {
        let layers = BTreeSet::from_iter(first_alike_layers(shard.model));
        let places = layers.into_iter().map(Some).chain([None]);
        let mut most = Self::default();
        for Segment { stack, format, depth, rows, .. } in places.flat_map(|it| segments(shard, it))
        {
            let Some(format) = format.filter(|_| shard.is_cuda) else { continue };
            let experts = shard.model.experts_of(stack);
            let picks = experts.map_or(1, |experts| experts.active);
            // Only a layer's matrices multiply whole chunks.
            let slice = stack.layer.map_or(0, |_| MAX_DEQUANTIZED_WEIGHTS.min(rows * depth)) as u64;
            let copied = if format.is_permuted { picks * depth } else { 0 } as u64;
            most = Self {
                slice: most.slice.max(slice * shard.element_bytes()),
                permuted_input: most.permuted_input.max(copied * shard.element_bytes()),
                partial_sums: GRAPHS_WITH_PARTIAL_SUMS * MAX_PARTIAL_SUM_BYTES as u64,
            };
        }
        most
    }

    pub fn dequantized(&self, chunk_tokens: usize) -> u64 {
        if chunk_tokens > MAX_FUSED_TOKENS { self.slice } else { 0 }
    }
}
