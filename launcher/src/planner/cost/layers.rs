//! The memory of a rank's layers: their weights and their part of the cache.

use std::ops::Range;

use crynux_protocol::description::Layer;
use crynux_protocol::plan::{LayerShard, Numerics, Paging, Pool, SLAB_PAGES};
use crynux_protocol::step::PAGE_TOKENS;

use super::allocator::allocated;
use super::invariant::unconfirmed_updates;
use super::weights::{LayerWeights, Weights, first_alike_layers};
use super::{CacheSize, FLOAT32, REFERENCE_ROWS, RankShard};

/// The bytes of consecutive layers.
#[derive(Clone, Copy, Default)]
pub struct LayerSpan {
    pub weights: Weights,
    /// A token's keys and values in all layers, in those with no sliding window, and in the others.
    attention: u64,
    full: u64,
    windowed: u64,
    /// One row's state in linear attention.
    pub state: u64,
    /// What linear attention keeps until drafts are confirmed.
    unconfirmed_updates: u64,
    /// The experts in host memory, which are no part of `weights`.
    pub host: u64,
    /// What the card takes to stage those of any one layer.
    staging: u64,
}

impl LayerSpan {
    /// What the layers add to the rank's activations. One layer's experts are staged while the one
    /// before it runs.
    pub fn scratch(&self) -> u64 {
        self.unconfirmed_updates + 2 * self.staging
    }

    fn combine(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            weights: Weights {
                bytes: combine(self.weights.bytes, other.weights.bytes),
                allocated: combine(self.weights.allocated, other.weights.allocated),
            },
            attention: combine(self.attention, other.attention),
            full: combine(self.full, other.full),
            windowed: combine(self.windowed, other.windowed),
            state: combine(self.state, other.state),
            unconfirmed_updates: combine(self.unconfirmed_updates, other.unconfirmed_updates),
            host: combine(self.host, other.host),
            staging: self.staging.max(other.staging),
        }
    }

    fn join(self, other: Self) -> Self {
        self.combine(other, |one, other| one + other)
    }
}

pub struct LayerCosts {
    is_cuda: bool,
    weights: Vec<LayerWeights>,
    layers: Vec<LayerSpan>,
    /// Indexed by layer count: no span of that many layers has more of anything.
    largest: Vec<LayerSpan>,
}

impl LayerCosts {
    pub fn new(shard: &RankShard) -> Self {
        let mut weights: Vec<LayerWeights> = Vec::new();
        for first in first_alike_layers(shard.model) {
            let known = weights.get(first).cloned();
            weights.push(known.unwrap_or_else(|| LayerWeights::new(shard, first)));
        }
        let layers = Vec::from_iter(shard.layers().map(|(layer, own)| {
            let head_bytes = |head_dim| shard.cache_dtype.head_bytes(head_dim, shard.dtype);
            let head_bytes = layer.attention().map_or(0, |it| head_bytes(it.head_dim));
            let attention = (2 * own.kv_heads.len() * head_bytes) as u64;
            let windowed = layer.window().map_or(0, |_| attention);
            LayerSpan {
                attention,
                full: attention - windowed,
                windowed,
                state: state_bytes(layer, own, shard.numerics),
                unconfirmed_updates: unconfirmed_updates(shard, layer, own),
                ..LayerSpan::default()
            }
        }));
        let mut costs = Self { is_cuda: shard.is_cuda, weights, layers, largest: Vec::new() };
        costs.set_host_experts(&shard.rank_plan.layer_shards);
        costs
    }

    pub fn set_host_experts(&mut self, shards: &[LayerShard]) {
        for ((span, weights), own) in self.layers.iter_mut().zip(&self.weights).zip(shards) {
            (span.weights, span.host) = weights.with_host_experts(own.host_experts, self.is_cuda);
            span.staging = allocated(span.host, self.is_cuda);
        }
        self.largest = largest_spans(&self.layers);
    }

    pub fn span(&self, layers: Range<usize>) -> LayerSpan {
        self.layers[layers].iter().copied().fold(LayerSpan::default(), LayerSpan::join)
    }

    /// A bound on every span of this many layers.
    pub fn largest_span(&self, layer_count: usize) -> LayerSpan {
        self.largest[layer_count]
    }

    /// The most layers that fit in `bytes` and `host_bytes`, whichever they are.
    pub fn max_layers(&self, bytes: u64, host_bytes: u64, cache: &CacheSize) -> usize {
        let fits = |span: &LayerSpan| self.total(span, cache) <= bytes && span.host <= host_bytes;
        self.largest.partition_point(fits) - 1
    }

    fn total(&self, span: &LayerSpan, cache: &CacheSize) -> u64 {
        span.weights.allocated + self.cache(span, cache) + span.scratch()
    }

    pub fn cache(&self, span: &LayerSpan, cache: &CacheSize) -> u64 {
        match cache {
            CacheSize::Contiguous { tokens } => {
                // A decode graph has its own copy of a row's states.
                let states = (REFERENCE_ROWS as u64 + 1) * span.state;
                span.attention * *tokens as u64 + states
            }
            CacheSize::Paged(paging) => {
                Pool::ALL.iter().map(|&pool| self.pool_bytes(span, paging, pool)).sum()
            }
        }
    }

    pub fn block_bytes(&self, span: &LayerSpan, paging: &Paging, pool: Pool) -> u64 {
        match (pool, paging.window) {
            (Pool::Pages, None) => span.attention * PAGE_TOKENS as u64,
            (Pool::Pages, Some(_)) => span.full * PAGE_TOKENS as u64,
            (Pool::WindowPages, None) => 0,
            (Pool::WindowPages, Some(_)) => span.windowed * PAGE_TOKENS as u64,
            (Pool::States, _) => span.state,
        }
    }

    fn pool_bytes(&self, span: &LayerSpan, paging: &Paging, pool: Pool) -> u64 {
        let block_bytes = self.block_bytes(span, paging, pool);
        let slab = |blocks: usize| allocated(blocks as u64 * block_bytes, self.is_cuda);
        let (blocks, per_slab) =
            (paging.blocks[pool], if pool == Pool::States { 1 } else { SLAB_PAGES });
        (blocks / per_slab) as u64 * slab(per_slab) + slab(blocks % per_slab)
    }
}

fn state_bytes(layer: &Layer, own: &LayerShard, numerics: Numerics) -> u64 {
    let Some(linear) = layer.linear_attention() else { return 0 };
    let values = own.heads.len() * linear.value_dim;
    let channels = 2 * own.kv_heads.len() * linear.key_dim + values;
    // transformers also keeps the input that the convolution is about to drop.
    let positions = linear.taps - usize::from(numerics == Numerics::Invariant);
    (values * linear.key_dim + channels * positions) as u64 * FLOAT32
}

fn largest_spans(layers: &[LayerSpan]) -> Vec<LayerSpan> {
    let mut largest = vec![LayerSpan::default(); layers.len() + 1];
    for first in 0..layers.len() {
        let mut span = LayerSpan::default();
        for (layer, largest) in layers[first..].iter().zip(&mut largest[1..]) {
            span = span.join(*layer);
            *largest = largest.combine(span, Ord::max);
        }
    }
    largest
}
