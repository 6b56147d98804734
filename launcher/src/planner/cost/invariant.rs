//! The temporary memory of a rank under `invariant`. It counts the tensors that the rank's
//! `numerics::invariant` holds at once.

use crynux_protocol::description::{Attention, Experts, Join, Layer, LinearAttention, Mixer, Mlp};
use crynux_protocol::draft::{MAX_DRAFTS, MAX_UNCONFIRMED_POSITIONS};
use crynux_protocol::plan::{LayerShard, RankPlan};
use crynux_protocol::step::BATCH_ROWS;

use super::allocator::{MEDIUM_SEGMENT, with_fragmentation};
use super::packed::PackedScratch;
use super::{FLOAT32, INVARIANT_ROWS, RankShard};

/// The most rows in a decode pass.
const PASS_ROWS: u64 = BATCH_ROWS as u64;
/// A card has a graph for each power of two, and one cannot use the blocks of a smaller one.
pub const GRAPH_ROWS: u64 = 2 * PASS_ROWS - 1;
/// Short passes have further graphs for spans of several positions: up to 16 rows for one such span,
/// and up to 8 for more.
pub const DRAFT_GRAPH_ROWS: u64 = 3 * (MAX_DRAFTS as u64 + 1);
/// Decode attention on a card cuts a row's keys into this many parts.
const ATTENTION_SPLITS: usize = 32;
/// The graphs' pool rounds each graph's large tensors up, and has segments that are partly filled.
const GRAPH_POOL_SLACK: u64 = 3 * MEDIUM_SEGMENT;

pub struct InvariantScratch {
    per_prompt_token: u64,
    packed: PackedScratch,
    /// The private pool of the decode graphs, without their logits.
    graphs: u64,
    /// What one row of a decode pass takes, and its logits.
    pub per_row: u64,
    pub logits_per_row: u64,
    /// The logits, and the sampler's memory.
    pub sampling: u64,
}

impl InvariantScratch {
    pub fn new(shard: &RankShard) -> Self {
        let RankShard { model, is_cuda, .. } = *shard;
        let packed = PackedScratch::new(shard);
        let per_token = Pass(shard).peak() + packed.permuted_input;
        let partials = shard.layers().filter_map(|(layer, own)| {
            Some(own.heads.len() * ATTENTION_SPLITS * (layer.attention()?.head_dim + 2))
        });
        let partials = partials.max().unwrap_or_default();
        let per_row = per_token + partials as u64 * FLOAT32;
        let graph_rows = GRAPH_ROWS + if shard.speculates { DRAFT_GRAPH_ROWS } else { 0 };
        let graphs = graph_rows * per_row + packed.partial_sums + GRAPH_POOL_SLACK;

        let vocab = model.vocab as u64;
        let logits = Pass(shard).gathered(model.vocab, |rank| rank.vocab.len()) * FLOAT32;
        // The sampler's scratch, and the logits that a step keeps beside those of its last pass.
        let copies = 2 * PASS_ROWS * vocab * FLOAT32;
        // A card marks the tokens that each row has seen, for its repetition penalty.
        let (rows, seen) =
            if is_cuda { (graph_rows, INVARIANT_ROWS as u64 * vocab) } else { (PASS_ROWS, 0) };
        Self {
            per_prompt_token: with_fragmentation(per_token),
            packed,
            graphs: if is_cuda { graphs } else { 0 },
            per_row,
            logits_per_row: logits,
            sampling: rows * logits + copies + seen,
        }
    }

    /// What a chunk takes. The vision tower can use this memory too.
    pub fn prefill(&self, chunk_tokens: usize) -> u64 {
        chunk_tokens as u64 * self.per_prompt_token + self.packed.dequantized(chunk_tokens)
    }

    pub fn decode(&self) -> u64 {
        self.graphs
    }
}

/// What a card keeps for one layer of linear attention until drafts are confirmed. Each position has
/// its keys, its values and a decay for each head in float32, and the convolution's input.
pub fn unconfirmed_updates(shard: &RankShard, layer: &Layer, own: &LayerShard) -> u64 {
    let Some(linear) = layer.linear_attention().filter(|_| shard.is_cuda && shard.speculates)
    else {
        return 0;
    };
    let heads = own.heads.len();
    let (keys, values) = (own.kv_heads.len() * linear.key_dim, heads * linear.value_dim);
    let input = (2 * keys + values) as u64 * shard.element_bytes();
    let position = (keys + values + heads) as u64 * FLOAT32 + input;
    with_fragmentation(MAX_UNCONFIRMED_POSITIONS as u64 * position)
}

/// Peaks are in bytes per token, and leave out a step's input.
struct Pass<'a>(&'a RankShard<'a>);

impl Pass<'_> {
    fn peak(&self) -> u64 {
        let residual = self.row(self.0.model.hidden);
        let layers = (0..self.0.model.layers.len()).map(|index| self.layer(index));
        residual + layers.fold(self.input_projection(), Ord::max)
    }

    fn layer(&self, index: usize) -> u64 {
        let layer = &self.0.model.layers[index];
        let mixer = match &layer.mixer {
            Mixer::Attention(attention) => self.attention(index, attention),
            Mixer::Linear(linear) => self.linear_attention(index, linear),
        };
        let mlp = layer.mlp().map_or(0, |mlp| self.mlp(index, mlp));
        let experts = layer.experts().map_or(0, |experts| self.experts(index, experts));
        mixer.max(self.row(self.0.model.hidden) + mlp.max(experts))
    }

    fn own(&self, index: usize) -> &LayerShard {
        &self.0.rank_plan.layer_shards[index]
    }

    /// A prediction head's two norms, their joined copy, and its matmul.
    fn input_projection(&self) -> u64 {
        let (model, depth) = (self.0.model, 2 * self.0.model.hidden);
        if model.is_prediction_head { self.row(depth) + self.output(depth) } else { 0 }
    }

    fn row(&self, columns: usize) -> u64 {
        columns as u64 * self.0.element_bytes()
    }

    fn matmul(&self, depth: usize, outputs: usize) -> u64 {
        match self.0.is_cuda {
            // A shape's first use holds a random input, two results and their comparison.
            true => self.row(depth + 2 * outputs) + outputs as u64,
            false => (depth + outputs) as u64 * FLOAT32 + self.row(outputs),
        }
    }

    /// The elements of the rank's part, of all parts padded to the widest, and of their joined copy.
    fn gathered(&self, total: usize, columns: impl Fn(&RankPlan) -> usize) -> u64 {
        let group = self.0.group;
        let widest = group.iter().map(columns).max().unwrap_or_default();
        (total + if group.len() > 1 { (group.len() + 1) * widest } else { 0 }) as u64
    }

    fn gather(&self, total: usize, columns: impl Fn(&RankPlan) -> usize) -> u64 {
        self.gathered(total, columns) * self.0.element_bytes()
    }

    /// A block's last matmul with its input, the gather, and the norm of its result.
    fn output(&self, depth: usize) -> u64 {
        let hidden = self.0.model.hidden;
        let matmul = self.matmul(depth, self.0.rank_plan.hidden.len());
        let gather = self.gather(hidden, |rank| rank.hidden.len());
        self.row(depth) + matmul.max(gather).max(self.row(2 * hidden))
    }

    /// A layer's mixer, which projects `qkv` columns and mixes them with `scratch` bytes.
    fn mixer(&self, index: usize, qkv: usize, scratch: u64) -> u64 {
        let (hidden, mixer) = (self.0.model.hidden, &self.0.model.layers[index].mixer);
        let total = mixer.heads()[0] * mixer.value_dim();
        let columns = |rank: &RankPlan| rank.layer_shards[index].heads.len() * mixer.value_dim();
        let widest = self.0.group.iter().map(columns).max().unwrap_or_default();
        let mixing = self.row(qkv + widest) + scratch;
        let until_gathered = self.matmul(hidden, qkv).max(mixing).max(self.gather(total, columns));
        (self.row(hidden) + until_gathered).max(self.output(total))
    }

    fn attention(&self, index: usize, attention: &Attention) -> u64 {
        let own = self.own(index);
        let keys = own.kv_heads.len() * attention.head_dim;
        self.mixer(index, own.heads.len() * attention.query_rows() + 2 * keys, 0)
    }

    fn linear_attention(&self, index: usize, linear: &LinearAttention) -> u64 {
        let own = self.own(index);
        let keys = own.kv_heads.len() * linear.key_dim;
        // A joined matrix is cut only between key heads.
        let heads = match linear.joins_inputs || linear.joins_beta {
            true => own.kv_heads.len() * linear.values_per_key(),
            false => own.heads.len(),
        };
        // Each value head has values, gates, a beta and a time step. The kernels' float32 scratch
        // is as wide, with outputs in place of the gates.
        let qkv = 2 * keys + heads * (2 * linear.value_dim + 2);
        self.mixer(index, qkv, qkv as u64 * FLOAT32)
    }

    fn mlp(&self, index: usize, mlp: &Mlp) -> u64 {
        let columns = |rank: &RankPlan| rank.layer_shards[index].intermediate.len();
        let outputs = (1 + usize::from(mlp.is_gated)) * columns(self.0.rank_plan);
        let gather = self.gather(mlp.intermediate, columns);
        self.matmul(self.0.model.hidden, outputs).max(gather).max(self.output(mlp.intermediate))
    }

    fn experts(&self, index: usize, experts: &Experts) -> u64 {
        let RankShard { model, rank_plan, group, .. } = *self.0;
        let columns = |rank: &RankPlan| rank.layer_shards[index].expert_intermediate.len();
        let widest = group.iter().map(columns).max().unwrap_or_default();
        let (active, result) = (experts.active as u64, rank_plan.hidden.len());
        let per_pick = self
            .row(2 * columns(rank_plan) + widest)
            .max(self.gather(experts.mlp.intermediate, columns))
            .max(self.row(experts.mlp.intermediate + result));
        let router = self.matmul(model.hidden, experts.count + 1);
        let combining = active * self.row(result) + self.output(0);
        // The experts' own input, and both results whole and normalised.
        let norms = if experts.join() == Some(Join::Normed) { 4 * model.hidden } else { 0 };
        // The shared expert's result, and each pick's expert, weight and place in a tile.
        let lasting = self.row(result + norms) + 4 * active * FLOAT32;
        lasting + router.max(active * per_pick).max(combining)
    }
}
