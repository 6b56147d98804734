//! What each rank of a tensor-parallel group holds of a layer.

use std::ops::Range;

use crynux_protocol::description::{Description, Layout};
use crynux_protocol::plan::{Block, Numerics, RankPlan};

/// The product kernels take this many of a matrix's rows at a time.
const ROW_TILE: usize = 16;

/// By rank. The world size is one that `parallelism::choose` gave.
pub fn shares(model: &Description, numerics: Numerics, world_size: usize) -> Vec<RankPlan> {
    match numerics {
        Numerics::Reference => (0..world_size).map(|rank| equal(model, rank, world_size)).collect(),
        Numerics::Invariant => uneven(model, world_size),
    }
}

fn equal(model: &Description, rank: usize, world_size: usize) -> RankPlan {
    let block = Block { index: rank, count: world_size };
    let whole = RankPlan::whole(model);
    let unless_gathered = if model.layout == Layout::Joined { Block::WHOLE } else { block };
    let splits_head = model.head_in_tp_plan && !model.tied_head;
    RankPlan {
        heads: unless_gathered.of(model.heads),
        kv_heads: unless_gathered.of(model.kv_heads),
        intermediate: unless_gathered.of(model.intermediate),
        expert_intermediate: block.of(whole.expert_intermediate.end),
        vocab: if splits_head { block.of(model.vocab) } else { 0..model.vocab },
        block,
        ..whole
    }
}

fn uneven(model: &Description, world_size: usize) -> Vec<RankPlan> {
    let attention = heads(model.heads, model.heads_per_kv(), world_size);
    let linear = model.linear_attention;
    let linear = linear.map(|it| heads(it.value_heads, it.values_per_key(), world_size));
    let share = |(rank, [heads, kv_heads]): (usize, [Range<usize>; 2])| {
        let [linear_heads, linear_key_heads] =
            linear.as_ref().map(|all| all[rank].clone()).unwrap_or_default();
        let of_experts = model.experts.map(|it| rows(it.intermediate, rank, world_size));
        RankPlan {
            heads,
            kv_heads,
            linear_heads,
            linear_key_heads,
            intermediate: rows(model.intermediate, rank, world_size),
            expert_intermediate: of_experts.unwrap_or_default(),
            hidden: rows(model.hidden, rank, world_size),
            vocab: rows(model.vocab, rank, world_size),
            ..RankPlan::whole(model)
        }
    };
    attention.into_iter().enumerate().map(share).collect()
}

/// The widest block sets the pace, so the early ranks all take that width and the last take what
/// is left. An all-gather then leaves no padding between blocks.
fn rows(size: usize, rank: usize, world_size: usize) -> Range<usize> {
    let unit = if size.div_ceil(ROW_TILE) >= world_size { ROW_TILE } else { 1 };
    let units = size.div_ceil(unit);
    let widest = units.div_ceil(world_size);
    let start = |rank: usize| ((rank * widest).min(units - (world_size - rank)) * unit).min(size);
    start(rank)..start(rank + 1)
}

/// Some ranks take one head more than the others. They are chosen so that the fewest cuts fall
/// among heads that share a KV head, since both sides of such a cut must hold it.
/// Each rank gets its heads, and the KV heads that they need.
fn heads(count: usize, sharing: usize, world_size: usize) -> Vec<[Range<usize>; 2]> {
    let (least, spare) = (count / world_size, count % world_size);
    let start = |rank: usize, given: usize| rank * least + given;

    // The fewest copies from a rank on, by how many spare heads the ranks before it took.
    let mut copies = vec![vec![usize::MAX; spare + 2]; world_size + 1];
    copies[world_size][spare] = 0;
    for rank in (0..world_size).rev() {
        for given in 0..=spare {
            let copied = !start(rank, given).is_multiple_of(sharing);
            let later = copies[rank + 1][given].min(copies[rank + 1][given + 1]);
            copies[rank][given] = later.saturating_add(copied.into());
        }
    }

    let mut given = 0;
    let block = |rank: usize| {
        let first = start(rank, given);
        given += usize::from(copies[rank + 1][given + 1] <= copies[rank + 1][given]);
        let end = start(rank + 1, given);
        [first..end, first / sharing..end.div_ceil(sharing)]
    };
    (0..world_size).map(block).collect()
}
