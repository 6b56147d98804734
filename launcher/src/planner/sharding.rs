//! Each tensor-parallel rank's shard of a layer: its heads and its rows of each matrix.

use std::ops::Range;

use crynux_protocol::description::{Description, Layer, Layout, Mlp};
use crynux_protocol::plan::{Block, LayerShard, Numerics, RankPlan, Transformers};

use super::options::PlanOptions;
use super::parallelism::most_invariant_ranks;

/// The matmul kernels take this many of a matrix's rows at a time.
const ROW_TILE: usize = 16;

/// Returns each rank's shard. `world_size` must come from `parallelism::choose`.
pub fn shard_layer(model: &Description, options: &PlanOptions, world_size: usize) -> Vec<RankPlan> {
    match options.numerics() {
        Numerics::Reference => (0..world_size)
            .map(|index| Block { index, count: world_size })
            .map(|block| reference_shard(model, options.transformers(), block))
            .collect(),
        Numerics::Invariant => invariant_shards(model, world_size),
    }
}

/// The drafter's shards for ranks that split the model's layers, or the one whole drafter that each
/// of them holds. A prediction head has its model's sizes, and so gets the same ranges.
pub fn shard_drafter(drafter: &Description, world_size: usize) -> Vec<RankPlan> {
    match world_size <= most_invariant_ranks(drafter).0 {
        true => invariant_shards(drafter, world_size),
        false => vec![RankPlan::whole(drafter)],
    }
}

fn reference_shard(model: &Description, transformers: Transformers, block: Block) -> RankPlan {
    let unless_gathered = if model.layout == Layout::Joined { Block::WHOLE } else { block };
    let of_experts = if model.experts_in_tp_plan { block } else { Block::WHOLE };
    let splits_head =
        model.head_in_tp_plan && (!model.tied_head || transformers.splits_embedding(model));
    let of_layer = |layer: &Layer| {
        let whole = LayerShard::whole(layer);
        // Linear attention gathers its projections.
        let of_mixer = if layer.attention().is_some() { unless_gathered } else { Block::WHOLE };
        LayerShard {
            heads: of_mixer.of(whole.heads.end),
            kv_heads: of_mixer.of(whole.kv_heads.end),
            intermediate: unless_gathered.of(whole.intermediate.end),
            expert_intermediate: of_experts.of(whole.expert_intermediate.end),
            ..whole
        }
    };
    RankPlan {
        layer_shards: model.layers.iter().map(of_layer).collect(),
        vocab: if splits_head { block.of(model.vocab) } else { 0..model.vocab },
        block,
        ..RankPlan::whole(model)
    }
}

fn invariant_shards(model: &Description, world_size: usize) -> Vec<RankPlan> {
    let layers = Vec::from_iter(model.layers.iter().map(|it| invariant_layer(it, world_size)));
    let rank_plan = |rank: usize| RankPlan {
        layer_shards: layers.iter().map(|shards| shards[rank].clone()).collect(),
        hidden: rows(model.hidden, rank, world_size),
        vocab: rows(model.vocab, rank, world_size),
        ..RankPlan::whole(model)
    };
    (0..world_size).map(rank_plan).collect()
}

fn invariant_layer(layer: &Layer, world_size: usize) -> Vec<LayerShard> {
    let [count, kv_count] = layer.mixer.heads();
    let shard = |(rank, [heads, kv_heads]): (usize, [Range<usize>; 2])| {
        let of = |mlp: Option<&Mlp>| mlp.map_or(0..0, |it| rows(it.intermediate, rank, world_size));
        let expert_intermediate = of(layer.experts().map(|experts| &experts.mlp));
        let intermediate = of(layer.mlp());
        LayerShard { heads, kv_heads, intermediate, expert_intermediate, host_experts: 0 }
    };
    heads(count, count / kv_count, world_size).into_iter().enumerate().map(shard).collect()
}

/// The most experts that each layer can have in host memory.
pub fn movable_experts(model: &Description) -> impl Iterator<Item = usize> {
    model.layers.iter().map(|layer| layer.experts().map_or(0, |experts| experts.count - 1))
}

/// Spreads so many experts in host memory evenly over the layers.
pub fn host_experts_by_layer(model: &Description, total: usize) -> Vec<usize> {
    let (all, mut before) = (movable_experts(model).sum::<usize>().max(1), 0);
    let of_layer = |own: usize| {
        before += own;
        total * before / all - total * (before - own) / all
    };
    movable_experts(model).map(of_layer).collect()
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
fn heads(count: usize, heads_per_kv: usize, world_size: usize) -> Vec<[Range<usize>; 2]> {
    let (per_rank, extra) = (count / world_size, count % world_size);
    let start = |rank: usize, extras_taken: usize| rank * per_rank + extras_taken;

    // The fewest copies from a rank on, by how many spare heads the ranks before it took.
    let mut kv_copies = vec![vec![usize::MAX; extra + 2]; world_size + 1];
    kv_copies[world_size][extra] = 0;
    for rank in (0..world_size).rev() {
        for extras_taken in 0..=extra {
            let copied = !start(rank, extras_taken).is_multiple_of(heads_per_kv);
            let later =
                kv_copies[rank + 1][extras_taken].min(kv_copies[rank + 1][extras_taken + 1]);
            kv_copies[rank][extras_taken] = later.saturating_add(copied.into());
        }
    }

    let mut extras_taken = 0;
    let block = |rank: usize| {
        let first = start(rank, extras_taken);
        extras_taken +=
            usize::from(kv_copies[rank + 1][extras_taken + 1] <= kv_copies[rank + 1][extras_taken]);
        let end = start(rank + 1, extras_taken);
        [first..end, first / heads_per_kv..end.div_ceil(heads_per_kv)]
    };
    (0..world_size).map(block).collect()
}
