//! What each rank of a tensor-parallel group holds of a layer.

use std::ops::Range;

use crynux_protocol::description::Description;
use crynux_protocol::plan::{Numerics, RankPlan};

/// The product kernels take this many of a matrix's rows at a time.
const ROW_TILE: usize = 16;

/// By rank. The world size is one that `split::choose` gave.
pub fn shares(model: &Description, numerics: Numerics, world_size: usize) -> Vec<RankPlan> {
    match numerics {
        Numerics::Reference => (0..world_size).map(|rank| equal(model, rank, world_size)).collect(),
        Numerics::Invariant => uneven(model, world_size),
    }
}

fn equal(model: &Description, rank: usize, world_size: usize) -> RankPlan {
    let block = |size: usize| size / world_size * rank..size / world_size * (rank + 1);
    RankPlan {
        heads: block(model.heads),
        kv_heads: block(model.kv_heads),
        intermediate: block(model.intermediate),
        vocab: if model.tied_head { 0..model.vocab } else { block(model.vocab) },
        ..RankPlan::whole(model)
    }
}

fn uneven(model: &Description, world_size: usize) -> Vec<RankPlan> {
    let sharing = model.heads_per_kv();
    let share = |(rank, heads): (usize, Range<usize>)| RankPlan {
        kv_heads: heads.start / sharing..heads.end.div_ceil(sharing),
        heads,
        intermediate: rows(model.intermediate, rank, world_size),
        hidden: rows(model.hidden, rank, world_size),
        vocab: rows(model.vocab, rank, world_size),
        ..RankPlan::whole(model)
    };
    heads(model, world_size).into_iter().enumerate().map(share).collect()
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
fn heads(model: &Description, world_size: usize) -> Vec<Range<usize>> {
    let (least, spare) = (model.heads / world_size, model.heads % world_size);
    let start = |rank: usize, given: usize| rank * least + given;

    // The fewest copies from a rank on, by how many spare heads the ranks before it took.
    let mut copies = vec![vec![usize::MAX; spare + 2]; world_size + 1];
    copies[world_size][spare] = 0;
    for rank in (0..world_size).rev() {
        for given in 0..=spare {
            let copied = !start(rank, given).is_multiple_of(model.heads_per_kv());
            let later = copies[rank + 1][given].min(copies[rank + 1][given + 1]);
            copies[rank][given] = later.saturating_add(copied.into());
        }
    }

    let mut given = 0;
    let block = |rank: usize| {
        let first = start(rank, given);
        given += usize::from(copies[rank + 1][given + 1] <= copies[rank + 1][given]);
        first..start(rank + 1, given)
    };
    (0..world_size).map(block).collect()
}
