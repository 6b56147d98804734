//! The memory of a rank's weights.

use std::ops::Add;

use crynux_protocol::description::{Description, Format, Layout, Part, TensorId};
use crynux_protocol::plan::Numerics;

use super::RankShard;
use super::allocator::allocated;

#[derive(Clone, Copy, Default)]
pub struct Weights {
    pub bytes: u64,
    /// With what the allocator adds.
    pub allocated: u64,
}

/// What a rank loads as one: the matrices that share an input, as far as they have one format.
#[derive(Clone, Copy)]
pub struct Segment {
    /// The first tensor of those that share the input.
    pub stack: TensorId,
    pub format: Option<Format>,
    pub depth: usize,
    /// Those of every expert.
    pub rows: usize,
    pub bytes: u64,
}

impl Add for Weights {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, allocated: self.allocated + other.allocated }
    }
}

impl Weights {
    /// Of some parts that belong to no layer.
    pub fn of_parts(shard: &RankShard, parts: &[Part]) -> Self {
        let all = segments(shard, None).into_iter();
        Self::of(shard, all.filter(|segment| parts.contains(&segment.stack.part)))
    }

    fn of(shard: &RankShard, segments: impl IntoIterator<Item = Segment>) -> Self {
        segments
            .into_iter()
            .flat_map(Segment::allocations)
            .map(|bytes| Self::of_tensor(bytes, shard.is_cuda))
            .fold(Self::default(), Add::add)
    }

    fn of_tensor(bytes: u64, is_cuda: bool) -> Self {
        Self { bytes, allocated: allocated(bytes, is_cuda) }
    }
}

/// A layer's weights, of which the experts' matrices may be partly in host memory.
#[derive(Clone)]
pub struct LayerWeights {
    /// With the experts' biases, row factors and column orders.
    fixed: Weights,
    experts: u64,
    /// One expert's bytes in each segment.
    expert_bytes: Vec<u64>,
}

impl LayerWeights {
    pub fn new(shard: &RankShard, layer: usize) -> Self {
        let experts = shard.model.layers[layer].experts().map_or(0, |it| it.count as u64);
        let is_movable = |it: &Segment| it.stack.part.is_of_expert() && !it.stack.bias;
        let (movable, others): (Vec<_>, Vec<_>) =
            segments(shard, Some(layer)).into_iter().partition(is_movable);
        let (mut fixed, mut expert_bytes) = (Weights::of(shard, others), Vec::new());
        for [matrices, beside] in movable.into_iter().map(Segment::allocations) {
            fixed = fixed + Weights::of_tensor(beside + matrices % experts, shard.is_cuda);
            expert_bytes.push(matrices / experts);
        }
        Self { fixed, experts, expert_bytes }
    }

    /// What is on the device, and the bytes in host memory.
    pub fn with_host_experts(&self, count: usize, is_cuda: bool) -> (Weights, u64) {
        let (each, residents) = (self.expert_bytes.iter(), self.experts - count as u64);
        let own = each.clone().map(|bytes| Weights::of_tensor(residents * bytes, is_cuda));
        (own.fold(self.fixed, Add::add), count as u64 * each.sum::<u64>())
    }
}

impl Segment {
    /// The weights, and any row factors and column orders.
    fn allocations(self) -> [u64; 2] {
        let only_tiles = |format| Format { row_factor: None, is_permuted: false, ..format };
        let tiles = self.format.map(|format| only_tiles(format).bytes(self.rows, self.depth));
        let weights = tiles.unwrap_or(self.bytes);
        [weights, self.bytes - weights]
    }
}

/// Those of a layer, or those that belong to none.
pub fn segments(shard: &RankShard, layer: Option<usize>) -> Vec<Segment> {
    let (model, mut rank_plan) = (shard.model, shard.rank_plan.clone());
    rank_plan.layers = layer.map_or(0..0, |layer| layer..layer + 1);
    let held = rank_plan.shards(model, shard.numerics).into_iter();
    let parts = held.filter(|held| held.tensor.id.layer == layer).map(|held| {
        let (id, depth) = (held.tensor.id, model.depth_of(&held.tensor));
        let (stack, format) = (first_of_stack(shard, id), model.formats.get(id));
        let (rows, bytes) = (held.elements() as usize / depth, held.bytes(model, shard.dtype));
        (id.part, Segment { stack, format, depth, rows, bytes })
    });
    // A stack has its parts in the order in which they are declared.
    let mut parts = Vec::from_iter(parts);
    parts.sort_by_key(|(part, segment)| (segment.stack, *part));
    let runs = parts.chunk_by(|(_, a), (_, b)| (a.stack, a.format) == (b.stack, b.format));
    let join = |run: &[(Part, Segment)]| Segment {
        rows: run.iter().map(|(_, part)| part.rows).sum(),
        bytes: run.iter().map(|(_, part)| part.bytes).sum(),
        ..run[0].1
    };
    runs.map(join).collect()
}

/// For each layer, the first that has the same tensors in the same formats.
pub fn first_alike_layers(model: &Description) -> Vec<usize> {
    let mut formats = vec![Vec::new(); model.layers.len()];
    for (id, format) in model.formats.iter() {
        if let Some(layer) = id.layer {
            formats[layer].push((id.part, format));
        }
    }
    let kinds = Vec::from_iter(model.layers.iter().zip(formats));
    let first = |index: usize| kinds[..index].iter().position(|kind| *kind == kinds[index]);
    (0..kinds.len()).map(|index| first(index).unwrap_or(index)).collect()
}

/// A rank loads the matrices that share an input into one tensor. This is the first of them.
fn first_of_stack(shard: &RankShard, id: TensorId) -> TensorId {
    use Part::*;
    let is_invariant = shard.numerics == Numerics::Invariant;
    let is_joined = is_invariant || shard.model.layout == Layout::Joined;
    let part = match id.part {
        Key | Value if is_joined => Query,
        Up if is_joined => Gate,
        LinearKey | LinearValue => LinearQuery,
        LinearGate | Beta | TimeStep if is_invariant => LinearQuery,
        BetaTimeStep if is_invariant => LinearInputs,
        KeyConv | ValueConv => QueryConv,
        SharedGate if is_invariant => Router,
        ExpertUp => ExpertGate,
        other => other,
    };
    TensorId { part, item: if part.is_of_expert() { 0 } else { id.item }, ..id }
}
