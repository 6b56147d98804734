//! How much memory a rank takes. Everything is arithmetic on a few sums made once.

use crynux_protocol::description::{Activation, DType, Description, Part};
use crynux_protocol::plan::RankPlan;

const MIB: u64 = 1 << 20;
/// The CUDA context, loaded kernels, cuBLAS workspaces and graph pools.
const CUDA_RESERVE: u64 = 1024 * MIB;
const NCCL_RESERVE: u64 = 512 * MIB;
/// libtorch's own pages, and the buffers that CPU ranks share.
const CPU_RESERVE: u64 = 256 * MIB;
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
    /// `share` gives the rank's heads and rows. Its layers and its role are not read.
    pub fn new(model: &Description, dtype: DType, share: &RankPlan, is_cuda: bool) -> Self {
        let element = dtype.bytes() as u64;
        let one_layer = Description { layers: model.layers[..1].to_vec(), ..model.clone() };
        let everything = RankPlan { layers: 0..1, embeds: true, samples: true, ..share.clone() };
        let (mut layer_weights, mut embedding, mut position_table, mut output_weights) =
            (0, 0, 0, 0);
        for shard in everything.shards(&one_layer, crynux_protocol::plan::Numerics::Reference) {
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
        Self {
            is_cuda,
            tied_head: model.tied_head,
            layer_weights,
            embedding,
            position_table,
            output_weights,
            sampling: SAMPLED_ROWS * SAMPLING_BYTES_PER_LOGIT * model.vocab as u64,
            cache_entry: 2 * (share.kv_heads.len() * model.head_dim) as u64 * element,
            activations_per_token: activations_per_token(model, share, element),
            scores_per_pair,
            // Booleans, then the additive form that the kernels take.
            mask_per_pair: 1 + element,
            narrowest_window: model.layers.iter().filter_map(|layer| layer.window).min(),
        }
    }

    /// What a layer adds to a rank whose cache holds this many tokens.
    pub fn layer(&self, tokens: usize) -> u64 {
        self.layer_weights + self.cache_entry * tokens as u64
    }

    /// What a rank takes however few layers it holds.
    pub fn fixed(&self, role: Role, context: usize) -> u64 {
        let when = |condition: bool, bytes: u64| if condition { bytes } else { 0 };
        let tokens = context as u64;
        let masked = self.narrowest_window.is_some_and(|window| context >= window);
        let per_pair = self.scores_per_pair + when(masked, self.mask_per_pair);
        let prefill = tokens * self.activations_per_token + tokens * tokens * per_pair;
        let reserve = if self.is_cuda {
            CUDA_RESERVE + when(role.has_peers, NCCL_RESERVE)
        } else {
            CPU_RESERVE
        };
        when(role.embeds || (role.samples && self.tied_head), self.embedding)
            + when(role.embeds, self.position_table)
            + when(role.samples, self.output_weights + self.sampling)
            + prefill
            + reserve
    }
}

/// The peak of a prefill: what lives through a layer, and its hungriest block.
fn activations_per_token(model: &Description, share: &RankPlan, element: u64) -> u64 {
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

    // A quarter more, for the blocks that the allocator caches but cannot reuse.
    (resident + norm.max(attention).max(mlp)) * 5 / 4
}
