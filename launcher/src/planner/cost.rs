//! How much memory a rank takes. Everything is arithmetic on a few sums made once.

use crynux_protocol::description::{Activation, DType, Description, Part};
use crynux_protocol::plan::{Numerics, RankPlan};
use crynux_protocol::step::PAGE_TOKENS;

const MIB: u64 = 1 << 20;
/// The CUDA context, loaded kernels, cuBLAS workspaces and graph pools.
const CUDA_RESERVE: u64 = 1024 * MIB;
const NCCL_RESERVE: u64 = 512 * MIB;
/// libtorch's own pages, and the buffers that CPU ranks share.
const CPU_RESERVE: u64 = 256 * MIB;
/// A paged cache grows by slabs of this size, so the last may be almost empty.
const CACHE_SLAB: u64 = 64 * MIB;
const FLOAT32: u64 = 4;
/// The logits, their filtered copies, and a sort's values, indices and scratch space.
const SAMPLING_BYTES_PER_LOGIT: u64 = 48;
const SAMPLED_ROWS: u64 = 16;

/// A rank's place in its group.
#[derive(Clone, Copy, Debug)]
pub struct Role {
    pub embeds: bool,
    pub samples: bool,
    pub has_peers: bool,
}

/// The costs of one share of each layer. All sizes are bytes.
pub struct Costs {
    is_cuda: bool,
    numerics: Numerics,
    tied_head: bool,
    layer_weights: u64,
    embedding: u64,
    position_table: u64,
    /// The final norm, and the head unless it is tied.
    output_weights: u64,
    sampling: u64,
    /// For one token in one layer.
    pub cache_entry: u64,
    activations_per_token: u64,
    scores_per_pair: u64,
    mask_per_pair: u64,
    narrowest_window: Option<usize>,
}

impl Costs {
    /// `group` gives the heads and rows of the ranks that share a layer, and nothing else is read.
    pub fn new(
        model: &Description,
        dtype: DType,
        numerics: Numerics,
        group: &[RankPlan],
        rank: usize,
        is_cuda: bool,
    ) -> Self {
        let share = &group[rank];
        let element = dtype.bytes() as u64;
        let one_layer = Description { layers: model.layers[..1].to_vec(), ..model.clone() };
        let everything = RankPlan { layers: 0..1, embeds: true, samples: true, ..share.clone() };
        let (mut layer_weights, mut embedding, mut position_table, mut output_weights) =
            (0, 0, 0, 0);
        for shard in everything.shards(&one_layer, numerics) {
            let sum = match (shard.tensor.id.layer, shard.tensor.id.part) {
                (Some(_), _) => &mut layer_weights,
                (None, Part::Embedding) => &mut embedding,
                (None, Part::PositionEmbedding) => &mut position_table,
                (None, _) => &mut output_weights,
            };
            *sum += shard.elements() * element;
        }

        // No fused CUDA kernel takes float32 with grouped KV heads. The plain one holds the
        // scores, their softmax and a masked copy of that.
        let holds_scores = is_cuda && dtype == DType::Float32 && model.heads_per_kv() > 1;
        let scores_per_pair = if holds_scores { 3 * FLOAT32 * share.heads.len() as u64 } else { 0 };
        let activations = match numerics {
            Numerics::Reference => reference_activations(model, share, element),
            Numerics::Invariant => invariant_activations(model, group, share, element),
        };
        Self {
            is_cuda,
            numerics,
            tied_head: model.tied_head,
            layer_weights,
            embedding,
            position_table,
            output_weights,
            sampling: SAMPLED_ROWS * SAMPLING_BYTES_PER_LOGIT * model.vocab as u64,
            cache_entry: 2 * (share.kv_heads.len() * model.head_dim) as u64 * element,
            // A quarter more, for the blocks that the allocator caches but cannot reuse.
            activations_per_token: activations * 5 / 4,
            scores_per_pair,
            // Booleans, then the additive form that the kernels take.
            mask_per_pair: 1 + element,
            narrowest_window: model.layers.iter().filter_map(|layer| layer.window).min(),
        }
    }

    /// What a layer adds to a rank whose cache holds this many tokens.
    pub fn layer(&self, tokens: usize) -> u64 {
        self.layer_weights + self.cache_entry * paged(self.numerics, tokens) as u64
    }

    /// What a rank takes however few layers it holds.
    pub fn fixed(&self, role: Role, context: usize) -> u64 {
        let when = |condition: bool, bytes: u64| if condition { bytes } else { 0 };
        let reserve = if self.is_cuda {
            CUDA_RESERVE + when(role.has_peers, NCCL_RESERVE)
        } else {
            CPU_RESERVE
        };
        when(role.embeds || (role.samples && self.tied_head), self.embedding)
            + when(role.embeds, self.position_table)
            + when(role.samples, self.output_weights + self.sampling)
            + self.scratch(context)
            + reserve
    }

    /// What comes and goes beside the weights and the cache.
    fn scratch(&self, context: usize) -> u64 {
        let tokens = paged(self.numerics, context) as u64;
        let activations = tokens * self.activations_per_token;
        match self.numerics {
            Numerics::Reference => {
                let masked = self.narrowest_window.is_some_and(|window| context >= window);
                let per_pair = self.scores_per_pair + if masked { self.mask_per_pair } else { 0 };
                activations + tokens * tokens * per_pair
            }
            // Loading holds a layer twice while it stacks the matrices.
            Numerics::Invariant => activations.max(self.layer_weights) + CACHE_SLAB,
        }
    }
}

/// The positions that a sequence takes up in the cache, and in a prefill.
pub fn paged(numerics: Numerics, tokens: usize) -> usize {
    match numerics {
        Numerics::Reference => tokens,
        Numerics::Invariant => tokens.next_multiple_of(PAGE_TOKENS),
    }
}

/// A prefill's peak for each token: what lives through a layer, and its hungriest block.
fn reference_activations(model: &Description, share: &RankPlan, element: u64) -> u64 {
    let hidden = model.hidden as u64;
    let queries = (share.heads.len() * model.head_dim) as u64;
    let keys = (share.kv_heads.len() * model.head_dim) as u64;

    // The stage's input, the residual, a block's input and its output; cosines and sines.
    let resident = 4 * hidden * element + 2 * model.head_dim as u64 * FLOAT32;
    let norm = 3 * hidden * FLOAT32;
    // Rotation holds its input, two products and their sum. A mask makes KV heads repeat.
    let head_norm = if model.qk_norm { 2 * queries * FLOAT32 } else { 0 };
    let attention = (4 * queries + 3 * keys) * element + head_norm.max(2 * queries * element);
    let copies = 3 + u64::from(model.activation == Activation::GeluNew);
    let mlp = copies * share.intermediate.len() as u64 * element;

    resident + norm.max(attention).max(mlp)
}

/// The same under `invariant`, where every rank holds each block's whole result.
fn invariant_activations(
    model: &Description,
    group: &[RankPlan],
    share: &RankPlan,
    element: u64,
) -> u64 {
    // The rank's part, all parts padded to the widest, and their copy without the padding.
    let joined = |columns: &dyn Fn(&RankPlan) -> usize| {
        let widest = group.iter().map(columns).max().unwrap_or_default();
        let total: usize = group.iter().map(columns).sum();
        let gathered = if group.len() > 1 { (group.len() + 1) * widest } else { 0 };
        (gathered + total) as u64 * element
    };
    // A product may be held in float32 before it is rounded.
    let sums = |columns: usize| columns as u64 * (FLOAT32 + element);

    let resident = 3 * model.hidden as u64 * element + joined(&|rank| rank.hidden.len());
    let attention = sums((share.heads.len() + 2 * share.kv_heads.len()) * model.head_dim)
        + joined(&|rank| rank.heads.len() * model.head_dim);
    let mlp = sums((1 + usize::from(model.gated_mlp)) * share.intermediate.len())
        + joined(&|rank| rank.intermediate.len());
    resident + attention.max(mlp)
}
