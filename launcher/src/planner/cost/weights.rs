//! The memory of a rank's weights.

use std::collections::BTreeMap;
use std::ops::Add;

use crynux_protocol::description::{Layout, Part, TensorId};
use crynux_protocol::plan::Numerics;

use super::RankShard;
use super::allocator::allocated;

#[derive(Clone, Copy, Default)]
pub struct Weights {
    pub bytes: u64,
    /// With what the allocator adds.
    pub allocated: u64,
}

impl Add for Weights {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, allocated: self.allocated + other.allocated }
    }
}

impl Weights {
    pub fn of_layer(shard: &RankShard, layer: usize) -> Self {
        Self::of(shard, Some(layer), |_| true)
    }

    /// Of some parts that belong to no layer.
    pub fn of_parts(shard: &RankShard, parts: &[Part]) -> Self {
        Self::of(shard, None, |part| parts.contains(&part))
    }

    fn of(shard: &RankShard, layer: Option<usize>, is_counted: impl Fn(Part) -> bool) -> Self {
        let mut rank_plan = shard.rank_plan.clone();
        rank_plan.layers = layer.map_or(0..0, |layer| layer..layer + 1);
        let mut allocations = BTreeMap::<_, u64>::new();
        for held in rank_plan.shards(shard.model, shard.numerics) {
            let id = held.tensor.id;
            if id.layer == layer && is_counted(id.part) {
                *allocations.entry(first_of_stack(shard, id)).or_default() +=
                    held.bytes(shard.model, shard.dtype);
            }
        }
        let each = |bytes| Self { bytes, allocated: allocated(bytes, shard.is_cuda) };
        allocations.into_values().map(each).fold(Self::default(), Add::add)
    }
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
        KeyConv | ValueConv => QueryConv,
        SharedGate if is_invariant => Router,
        ExpertUp => ExpertGate,
        other => other,
    };
    TensorId { part, item: if part.is_of_expert() { 0 } else { id.item }, ..id }
}
