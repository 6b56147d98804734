//! The memory of a rank's layers: their weights and their part of the cache.

use std::collections::BTreeMap;
use std::ops::Range;

use crynux_protocol::plan::{Numerics, Paging, Pool, SLAB_PAGES};
use crynux_protocol::step::PAGE_TOKENS;

use super::allocator::allocated;
use super::invariant::unconfirmed_updates;
use super::weights::{Weights, first_alike_layers};
use super::{CacheSize, FLOAT32, REFERENCE_ROWS, RankShard};

/// Consecutive layers, counted by how they attend.
#[derive(Clone, Copy, Default)]
pub struct LayerSpan {
    pub weights: Weights,
    /// The layers that keep keys and values, with a sliding window or without.
    attention: u64,
    full: u64,
    windowed: u64,
    linear: u64,
}

impl LayerSpan {
    fn combine(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            weights: Weights {
                bytes: combine(self.weights.bytes, other.weights.bytes),
                allocated: combine(self.weights.allocated, other.weights.allocated),
            },
            attention: combine(self.attention, other.attention),
            full: combine(self.full, other.full),
            windowed: combine(self.windowed, other.windowed),
            linear: combine(self.linear, other.linear),
        }
    }

    fn join(self, other: Self) -> Self {
        self.combine(other, |one, other| one + other)
    }
}

pub struct LayerCosts {
    is_cuda: bool,
    layers: Vec<LayerSpan>,
    /// Indexed by layer count: no span of that many layers has more of anything.
    largest: Vec<LayerSpan>,
    /// The keys and values of one token in one layer.
    kv_bytes_per_token: u64,
    /// One row's state in one layer of linear attention.
    state_bytes: u64,
    /// What one such layer keeps until drafts are confirmed.
    update_bytes: u64,
}

impl LayerCosts {
    pub fn new(shard: &RankShard) -> Self {
        let RankShard { model, rank_plan, is_cuda, .. } = *shard;
        let mut known = BTreeMap::new();
        let layers =
            model.layers.iter().zip(first_alike_layers(model)).map(|(layer, first)| LayerSpan {
                weights: *known.entry(first).or_insert_with(|| Weights::of_layer(shard, first)),
                attention: (!layer.is_linear).into(),
                full: (!layer.is_linear && layer.window.is_none()).into(),
                windowed: (!layer.is_linear && layer.window.is_some()).into(),
                linear: layer.is_linear.into(),
            });
        let layers: Vec<_> = layers.collect();
        let head_bytes = shard.cache_dtype.head_bytes(model.head_dim, shard.dtype);
        Self {
            is_cuda,
            largest: largest_spans(&layers),
            layers,
            kv_bytes_per_token: (2 * rank_plan.kv_heads.len() * head_bytes) as u64,
            state_bytes: state_bytes(shard),
            update_bytes: unconfirmed_updates(shard),
        }
    }

    pub fn span(&self, layers: Range<usize>) -> LayerSpan {
        self.layers[layers].iter().copied().fold(LayerSpan::default(), LayerSpan::join)
    }

    /// A bound on every span of this many layers.
    pub fn largest_span(&self, layer_count: usize) -> LayerSpan {
        self.largest[layer_count]
    }

    /// The most layers that fit in `bytes`, whichever they are.
    pub fn max_layers(&self, bytes: u64, cache: &CacheSize) -> usize {
        self.largest.partition_point(|span| self.total(span, cache) <= bytes) - 1
    }

    fn total(&self, span: &LayerSpan, cache: &CacheSize) -> u64 {
        span.weights.allocated + self.cache(span, cache) + self.unconfirmed_updates(span)
    }

    pub fn unconfirmed_updates(&self, span: &LayerSpan) -> u64 {
        span.linear * self.update_bytes
    }

    /// One row's state in linear attention.
    pub fn state(&self, span: &LayerSpan) -> u64 {
        span.linear * self.state_bytes
    }

    pub fn cache(&self, span: &LayerSpan, cache: &CacheSize) -> u64 {
        match cache {
            CacheSize::Contiguous { tokens } => {
                // A decode graph has its own copy of a row's states.
                let states = (REFERENCE_ROWS as u64 + 1) * self.state(span);
                span.attention * self.kv_bytes_per_token * *tokens as u64 + states
            }
            CacheSize::Paged(paging) => {
                Pool::ALL.iter().map(|&pool| self.pool_bytes(span, paging, pool)).sum()
            }
        }
    }

    pub fn block_bytes(&self, span: &LayerSpan, paging: &Paging, pool: Pool) -> u64 {
        let page_bytes = self.kv_bytes_per_token * PAGE_TOKENS as u64;
        match (pool, paging.window) {
            (Pool::Pages, None) => span.attention * page_bytes,
            (Pool::Pages, Some(_)) => span.full * page_bytes,
            (Pool::WindowPages, None) => 0,
            (Pool::WindowPages, Some(_)) => span.windowed * page_bytes,
            (Pool::States, _) => self.state(span),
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

fn state_bytes(&RankShard { model, rank_plan, numerics, .. }: &RankShard) -> u64 {
    let Some(linear) = model.linear_attention else { return 0 };
    let values = rank_plan.linear_heads.len() * linear.value_dim;
    let channels = 2 * rank_plan.linear_key_heads.len() * linear.key_dim + values;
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
