//! The temporary memory of a rank under `reference`. It counts the tensors that the rank's
//! `numerics::reference` holds at once.

use crynux_protocol::description::{
    Activation, Attention, DType, Experts, Join, Layer, Layout, LinearAttention, Mixer, Mlp,
    NormKind,
};
use crynux_protocol::plan::LayerShard;

use super::allocator::with_fragmentation;
use super::bitsandbytes::BitsandbytesScratch;
use super::{FLOAT32, REFERENCE_ROWS, RankShard};

/// The chunk length of the chunked delta rule, in positions.
const CHUNK: usize = 64;
/// The logits, their filtered copies, and a sort's values, indices and scratch space.
const SAMPLING_BYTES_PER_LOGIT: u64 = 48;
/// A token's id and its positions.
const INDEX_BYTES: u64 = 64;
/// The widest norm that the fused kernel takes in a prefill.
const MAX_FUSED_HIDDEN: usize = 8160;

pub struct ReferenceScratch {
    /// The peak per token over all blocks.
    per_token: u64,
    /// What a token holds while attention's scores and mask exist.
    attention_per_token: u64,
    score_bytes_per_pair: u64,
    mask_bytes_per_pair: u64,
    narrowest_window: Option<usize>,
    /// A card decodes with a copy of each row's experts. One row is budgeted.
    gathered_experts: u64,
    bitsandbytes: BitsandbytesScratch,
    pub sampling: u64,
}

impl ReferenceScratch {
    pub fn new(shard: &RankShard) -> Self {
        let RankShard { model, dtype, is_cuda, .. } = *shard;
        let element = shard.element_bytes();
        let is_fused = is_cuda
            && dtype != DType::Float32
            && model.norm.kind != NormKind::Layer
            && model.hidden <= MAX_FUSED_HIDDEN
            && model.hidden.is_multiple_of(8);
        let (usual, unfused) = (Pass { shard, is_fused }, Pass { shard, is_fused: false });
        // The plain kernel holds the scores, their softmax and a masked copy of that. With sinks
        // they stay in the model's dtype.
        let scores = most(shard, |layer, own| {
            let attention = layer.attention()?;
            let score = if attention.has_sinks { element } else { FLOAT32 };
            has_plain_attention(shard, attention).then_some(3 * score * own.heads.len() as u64)
        });
        let gathered = most(shard, |layer, own| {
            let experts = layer.experts().filter(|_| is_cuda)?;
            Some((3 * experts.active * own.expert_intermediate.len() * model.hidden) as u64)
        });
        let attention = most(shard, |layer, own| Some(usual.attention(layer.attention()?, own)));
        Self {
            // A rank gives up its fused kernels if they fail their check on its card.
            per_token: with_fragmentation(usual.peak()).max(unfused.peak()),
            attention_per_token: with_fragmentation(usual.lasting() + attention),
            score_bytes_per_pair: scores,
            // Booleans and their additive form, which a card copies to align its rows.
            mask_bytes_per_pair: 1 + element * (1 + u64::from(is_cuda)),
            // A picture that is seen whole brings a mask at any length.
            narrowest_window: (model.whole_picture_tokens().map(|_| 1)).or(model
                .layers
                .iter()
                .filter_map(Layer::window)
                .min()),
            gathered_experts: gathered * element,
            bitsandbytes: BitsandbytesScratch::new(shard),
            sampling: REFERENCE_ROWS as u64 * SAMPLING_BYTES_PER_LOGIT * model.vocab as u64,
        }
    }

    /// What a prompt of a whole context takes. The vision tower can use this memory too.
    pub fn prefill(&self, context: usize) -> u64 {
        let is_masked = self.narrowest_window.is_some_and(|window| context >= window);
        let per_pair =
            self.score_bytes_per_pair + if is_masked { self.mask_bytes_per_pair } else { 0 };
        let tokens = context as u64;
        let per_token = self.per_token.max(self.attention_per_token + tokens * per_pair);
        tokens * (per_token + self.bitsandbytes.per_token)
    }

    pub fn decode(&self) -> u64 {
        self.gathered_experts + self.bitsandbytes.matrices
    }
}

/// The largest of the layers' sizes.
fn most(shard: &RankShard, size: impl Fn(&Layer, &LayerShard) -> Option<u64>) -> u64 {
    shard.layers().filter_map(|(layer, own)| size(layer, own)).max().unwrap_or_default()
}

/// Whether libtorch has no fused attention kernel for a layer. None takes sinks. Only flash attention
/// takes grouped KV heads, and it needs Ampere and 16 bits. Older cards have none for bfloat16 either.
fn has_plain_attention(shard: &RankShard, attention: &Attention) -> bool {
    let RankShard { dtype, is_cuda, is_before_ampere, .. } = *shard;
    let lacks_flash = dtype == DType::Float32 || is_before_ampere;
    let lacks_any = is_before_ampere && dtype == DType::BFloat16;
    attention.has_sinks || is_cuda && (lacks_any || lacks_flash && attention.heads_per_kv() > 1)
}

/// Peaks are in bytes per token, and leave out what lasts through a block.
struct Pass<'a> {
    shard: &'a RankShard<'a>,
    is_fused: bool,
}

impl Pass<'_> {
    fn peak(&self) -> u64 {
        self.lasting() + most(self.shard, |layer, own| Some(self.layer(layer, own)))
    }

    fn layer(&self, layer: &Layer, own: &LayerShard) -> u64 {
        let mixer = match &layer.mixer {
            Mixer::Attention(attention) => self.attention(attention, own),
            Mixer::Linear(linear) => self.linear_attention(linear),
        };
        let hidden = self.row(self.shard.model.hidden);
        // A shared expert runs beside the others' sum, and its result is scaled.
        let beside = layer.experts().map_or(0, |_| 2 * hidden);
        let mlp = layer.mlp().map_or(0, |mlp| beside + self.mlp(mlp, own));
        let experts = layer.experts().map_or(0, |experts| self.experts(experts, own));
        self.norms(layer).max(mixer).max(mlp).max(experts)
    }

    fn row(&self, columns: usize) -> u64 {
        columns as u64 * self.shard.element_bytes()
    }

    /// The residual stream, its norm, and the cosines and sines of up to two RoPEs.
    fn lasting(&self) -> u64 {
        let model = self.shard.model;
        let head_dim = model.attentions().map(|it| it.head_dim).max().unwrap_or_default();
        self.row(2 * model.hidden + 4 * head_dim) + INDEX_BYTES
    }

    /// libtorch's RMS norm holds a normalised and a scaled float32 copy, and converts before and
    /// after.
    fn norm(&self, columns: usize) -> u64 {
        let wide = columns as u64 * FLOAT32;
        2 * wide + if self.shard.dtype == DType::Float32 { 0 } else { wide + self.row(columns) }
    }

    /// The steps between blocks.
    fn norms(&self, layer: &Layer) -> u64 {
        let model = self.shard.model;
        let (hidden, norm) = (self.row(model.hidden), self.norm(model.hidden));
        let before = if self.is_fused { 2 * hidden } else { norm - hidden };
        let after = if layer.has_result_norms { hidden + norm } else { 0 };
        let is_deep = model.vision.as_ref().is_some_and(|vision| vision.deep_layers() > 0);
        before.max(after).max(if is_deep { 4 * hidden } else { 0 })
    }

    /// A matmul's result. Where the ranks gather it, there are also the parts and the rank's own.
    fn column_parallel(&self, columns: usize) -> u64 {
        match self.shard.group.len() {
            1 => self.row(columns),
            ranks => self.row(2 * columns + columns.div_ceil(ranks)),
        }
    }

    /// A block's last matmul: its input, a rank's copy of a part of that, the sum and a biased one.
    fn row_parallel(&self, depth: usize) -> u64 {
        let (model, ranks) = (self.shard.model, self.shard.group.len());
        let part = if model.layout == Layout::Joined { depth / ranks } else { 0 };
        self.row(depth + part + 2 * model.hidden)
    }

    fn attention(&self, attention: &Attention, own: &LayerShard) -> u64 {
        let RankShard { model, dtype, is_cuda, .. } = *self.shard;
        let queries = own.heads.len() * attention.head_dim;
        let keys = own.kv_heads.len() * attention.head_dim;
        // The gates are projected with the queries, and then copied out.
        let qkv = queries * if attention.is_gated { 3 } else { 1 } + 2 * keys;
        let projection = if model.layout == Layout::Joined { self.column_parallel(qkv) } else { 0 };
        let head_norm = if attention.has_qk_norm { self.norm(queries) } else { 0 };
        // RoPE holds the rotated keys, the swapped halves, two products and their sum. Attention
        // holds the rotated queries, repeated keys and values and its result, and a card's
        // plain kernel scales the queries and the keys too, in float32 copies of them all.
        let copies = match dtype {
            DType::Float32 if is_cuda => 6,
            _ if has_plain_attention(self.shard, attention) => 14,
            _ => 4,
        };
        let work = head_norm.max(self.row(copies * queries + keys)).max(self.row_parallel(queries));
        projection.max(self.row(qkv) + work)
    }

    fn linear_attention(&self, linear: &LinearAttention) -> u64 {
        let (key, value) = (linear.key_dim, linear.value_dim);
        let channels = 2 * linear.key_heads * key + linear.value_heads * value;
        // The projection, its contiguous copy, the convolution and its activation.
        let convolution = self.row(4 * channels);
        // Each head's floats while a chunk's system is built, while it is solved for the keys, and
        // in the norm of what was read.
        let floats = (3 * key + 3 * value + 5 * CHUNK).max(6 * key + value + 3 * CHUNK);
        let delta_rule = (linear.value_heads * floats.max(7 * value)) as u64 * FLOAT32;
        let output = self.column_parallel(self.shard.model.hidden);
        // A joined projection is taken apart first, and its gates wait for the delta rule.
        let joined = if linear.joins_inputs { linear.key_heads * linear.input_rows() } else { 0 };
        self.row(joined) + convolution.max(delta_rule + self.row(channels).max(output))
    }

    fn mlp(&self, mlp: &Mlp, own: &LayerShard) -> u64 {
        let (model, width) = (self.shard.model, own.intermediate.len());
        let is_in_place = self.is_fused
            && mlp.activation == Activation::Silu
            && model.layout != Layout::Joined
            && width.is_multiple_of(4);
        let copies = match (mlp.is_gated, is_in_place) {
            (true, true) => 2,
            (true, false) => 2 + activation_copies(mlp).max(2),
            (false, _) => 1 + activation_copies(mlp),
        };
        let is_joined = model.layout == Layout::Joined;
        let projection = if is_joined { self.column_parallel(2 * width) } else { 0 };
        projection.max(self.row(copies * width)).max(self.row_parallel(width))
    }

    fn experts(&self, experts: &Experts, own: &LayerShard) -> u64 {
        let RankShard { model, dtype, is_cuda, .. } = *self.shard;
        let (hidden, width) = (model.hidden, own.expert_intermediate.len());
        let wide = hidden as u64 * FLOAT32;
        // The CPU converts the results before it multiplies them by float32 weights.
        let weighted = match experts.router.has_wide_weights {
            true => wide * (1 + u64::from(!is_cuda && dtype != DType::Float32)),
            false => self.row(hidden),
        };
        let steps = [
            self.row(hidden + 2 * width),
            self.row((2 + activation_copies(&experts.mlp).max(2)) * width),
            self.row(hidden) + weighted,
        ];
        let per_pick = steps.into_iter().fold(0, Ord::max) + INDEX_BYTES;
        let router = 3 * experts.count as u64 * FLOAT32;
        // The shared expert's result, and the experts' own input.
        let beside = if experts.join() == Some(Join::Normed) { self.row(2 * hidden) } else { 0 };
        beside + router.max(experts.active as u64 * per_pick + wide)
    }
}

fn activation_copies(mlp: &Mlp) -> usize {
    match mlp.activation {
        Activation::GeluNew => 4,
        Activation::ClampedSwiglu { .. } => 5,
        _ => 1,
    }
}
