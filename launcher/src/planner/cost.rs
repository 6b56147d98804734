//! The memory model: how many bytes a rank takes. Each query is arithmetic on a few precomputed
//! sums.

use std::collections::BTreeMap;
use std::ops::Range;

use crynux_protocol::description::{DType, Description, Part, TensorId, Vision};
use crynux_protocol::plan::{Numerics, RankPlan};

use super::activations;

const MIB: u64 = 1 << 20;
/// The CUDA context, loaded kernels, cuBLAS workspaces and graph pools.
const CUDA_RESERVE: u64 = 1024 * MIB;
const NCCL_RESERVE: u64 = 512 * MIB;
/// libtorch's own pages, and the buffers that CPU ranks share.
const CPU_RESERVE: u64 = 256 * MIB;
/// A paged cache grows by slabs of this size, so the last may be almost empty.
const KV_CACHE_SLAB: u64 = 64 * MIB;
pub const FLOAT32: u64 = 4;
/// The logits, their filtered copies, and a sort's values, indices and scratch space.
const SAMPLING_BYTES_PER_LOGIT: u64 = 48;
/// How many rows in flight get memory for sampling, and for their linear-attention state.
pub const BUDGETED_ROWS: u64 = 16;

/// What a rank does besides running its layers.
#[derive(Clone, Copy, Debug)]
pub struct Role {
    pub embeds: bool,
    pub samples: bool,
    pub has_peers: bool,
}

/// The memory that a rank with a given shard of each layer takes. All sizes are in bytes.
pub struct MemoryModel {
    is_cuda: bool,
    numerics: Numerics,
    tied_head: bool,
    /// Indexed by layer count: the most that any span of that many consecutive layers takes.
    spans: Vec<LayerSpan>,
    vision: Option<Vision>,
    element_bytes: u64,
    vision_weights: u64,
    /// What `invariant` holds twice while it loads a layer.
    stacked_weights: u64,
    embedding: u64,
    position_table: u64,
    /// The final norm, and the head unless it is tied.
    output_weights: u64,
    sampling: u64,
    /// On a card, `reference` decodes with a copy of each row's experts. One row is budgeted.
    gathered_experts: u64,
    /// The keys and values of one token in one layer.
    kv_bytes_per_token: u64,
    activations_per_token: u64,
    score_bytes_per_pair: u64,
    mask_bytes_per_pair: u64,
    narrowest_window: Option<usize>,
}

#[derive(Clone, Copy, Default)]
struct LayerSpan {
    /// Weights, and the rows' states of linear attention.
    bytes: u64,
    cached_layers: u64,
}

impl MemoryModel {
    /// Only the heads and rows of `group`, the ranks that split a layer, are read.
    pub fn new(
        model: &Description,
        dtype: DType,
        numerics: Numerics,
        group: &[RankPlan],
        rank: usize,
        is_cuda: bool,
    ) -> Self {
        let rank_plan = &group[rank];
        let element_bytes = dtype.bytes() as u64;
        let bytes_of = |layers: Range<usize>, is_counted: &dyn Fn(TensorId) -> bool| {
            let shards =
                RankPlan { layers, ..rank_plan.clone() }.shards(model, numerics).into_iter();
            let counted = shards.filter(|shard| is_counted(shard.tensor.id));
            counted.map(|shard| shard.elements() * element_bytes).sum::<u64>()
        };
        let outer = |parts: &[Part]| bytes_of(0..0, &|id| parts.contains(&id.part));
        let mut by_kind = BTreeMap::new();
        let layers = model.layers.iter().enumerate().map(|(index, layer)| {
            let weights = || bytes_of(index..index + 1, &|id| id.layer.is_some());
            let weights =
                *by_kind.entry((layer.is_linear, layer.is_sparse)).or_insert_with(weights);
            match layer.is_linear {
                true => LayerSpan {
                    bytes: weights + BUDGETED_ROWS * linear_state(model, rank_plan),
                    cached_layers: 0,
                },
                false => LayerSpan { bytes: weights, cached_layers: 1 },
            }
        });
        let spans = largest_spans(&layers.collect::<Vec<_>>());

        // No fused CUDA kernel takes float32 with grouped KV heads. The plain one holds the
        // scores, their softmax and a masked copy of that.
        let holds_scores = is_cuda && dtype == DType::Float32 && model.heads_per_kv() > 1;
        let score_bytes_per_pair =
            if holds_scores { 3 * FLOAT32 * rank_plan.heads.len() as u64 } else { 0 };
        let activations = match numerics {
            Numerics::Reference => activations::reference(model, rank_plan, element_bytes),
            Numerics::Invariant => activations::invariant(model, group, rank_plan, element_bytes),
        };
        Self {
            is_cuda,
            numerics,
            tied_head: model.tied_head,
            spans,
            vision: model.vision.clone(),
            element_bytes,
            stacked_weights: bytes_of(0..1, &|id| id.layer.is_some() && !id.part.is_of_expert()),
            vision_weights: outer(&[Part::Vision]),
            embedding: outer(&[Part::Embedding]),
            position_table: outer(&[Part::PositionEmbedding]),
            output_weights: outer(&[Part::FinalNorm, Part::Head]),
            gathered_experts: model.experts.filter(|_| is_cuda).map_or(0, |experts| {
                (3 * experts.active * rank_plan.expert_intermediate.len() * model.hidden) as u64
                    * element_bytes
            }),
            sampling: BUDGETED_ROWS * SAMPLING_BYTES_PER_LOGIT * model.vocab as u64,
            kv_bytes_per_token: 2
                * (rank_plan.kv_heads.len() * model.head_dim) as u64
                * element_bytes,
            // A quarter more, for the blocks that the allocator caches but cannot reuse.
            activations_per_token: activations * 5 / 4,
            score_bytes_per_pair,
            // Booleans, then the additive form that the kernels take.
            mask_bytes_per_pair: 1 + element_bytes,
            narrowest_window: model.layers.iter().filter_map(|layer| layer.window).min(),
        }
    }

    /// The most that this many consecutive layers take, with a KV cache of this many tokens.
    pub fn layers(&self, layer_count: usize, tokens: usize) -> u64 {
        self.spans[layer_count].bytes
            + self.per_token(layer_count) * self.numerics.kv_cache().allocated(tokens) as u64
    }

    /// The KV cache bytes per token of this many layers.
    pub fn per_token(&self, layer_count: usize) -> u64 {
        self.spans[layer_count].cached_layers * self.kv_bytes_per_token
    }

    /// The most layers that fit in `bytes`, with a KV cache of this many tokens.
    pub fn max_layers(&self, bytes: u64, tokens: usize) -> usize {
        let kv_bytes = self.kv_bytes_per_token * self.numerics.kv_cache().allocated(tokens) as u64;
        self.spans.partition_point(|span| span.bytes + span.cached_layers * kv_bytes <= bytes) - 1
    }

    /// What a rank takes however few layers it holds.
    pub fn fixed(&self, role: Role, context: usize) -> u64 {
        let when = |condition: bool, bytes: u64| if condition { bytes } else { 0 };
        when(role.embeds || (role.samples && self.tied_head), self.embedding)
            + when(role.embeds, self.position_table + self.vision_tower(context))
            + when(role.samples, self.output_weights + self.sampling)
            + self.scratch(context)
            + reserve(self.is_cuda, role.has_peers)
    }

    /// The tower's scratch is freed before the prefill, but the allocator may be unable to reuse
    /// it.
    fn vision_tower(&self, context: usize) -> u64 {
        let scratch = |vision: &Vision| vision.scratch_bytes(context, self.element_bytes);
        self.vision_weights + self.vision.as_ref().map_or(0, scratch)
    }

    /// Temporary memory, beside the weights and the KV cache.
    fn scratch(&self, context: usize) -> u64 {
        let tokens = self.numerics.kv_cache().allocated(context) as u64;
        let activations = tokens * self.activations_per_token;
        match self.numerics {
            Numerics::Reference => {
                let masked = self.narrowest_window.is_some_and(|window| context >= window);
                let per_pair =
                    self.score_bytes_per_pair + if masked { self.mask_bytes_per_pair } else { 0 };
                activations + tokens * tokens * per_pair + self.gathered_experts
            }
            Numerics::Invariant => activations.max(self.stacked_weights) + KV_CACHE_SLAB,
        }
    }
}

/// What a rank takes before it holds anything.
pub fn reserve(is_cuda: bool, has_peers: bool) -> u64 {
    match (is_cuda, has_peers) {
        (true, true) => CUDA_RESERVE + NCCL_RESERVE,
        (true, false) => CUDA_RESERVE,
        (false, _) => CPU_RESERVE,
    }
}

/// One row's state in one layer, with the convolution's inputs at their widest.
fn linear_state(model: &Description, rank_plan: &RankPlan) -> u64 {
    let Some(linear) = model.linear_attention else { return 0 };
    let values = rank_plan.linear_heads.len() * linear.value_dim;
    let channels = 2 * rank_plan.linear_key_heads.len() * linear.key_dim + values;
    (values * linear.key_dim + channels * linear.taps) as u64 * FLOAT32
}

fn largest_spans(layers: &[LayerSpan]) -> Vec<LayerSpan> {
    let mut largest = vec![LayerSpan::default(); layers.len() + 1];
    for first in 0..layers.len() {
        let mut span = LayerSpan::default();
        for (layer, largest) in layers[first..].iter().zip(&mut largest[1..]) {
            span.bytes += layer.bytes;
            span.cached_layers += layer.cached_layers;
            largest.bytes = largest.bytes.max(span.bytes);
            largest.cached_layers = largest.cached_layers.max(span.cached_layers);
        }
    }
    largest
}
