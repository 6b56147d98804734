//! Assigns ranks to slots and layers to stages, within each slot's free memory.

use std::cmp::Reverse;

use crynux_protocol::description::{DType, Description};
use crynux_protocol::plan::{Numerics, RankPlan};

use super::cost::{MemoryModel, Role};
use super::options::PlanOptions;
use super::parallelism::Parallelism;
use super::sharding::shard_layer;
use crate::devices::Machine;

/// The cache is capped at this many whole contexts.
const MAX_CONTEXTS_IN_CACHE: usize = 16;

/// One rank of a candidate placement, before its layers are chosen.
#[derive(Clone, Copy)]
struct RankSpec {
    slot: usize,
    free_bytes: u64,
    role: Role,
    /// An index into [`Placer::rank_plans`].
    shard: usize,
    min_layers: usize,
}

pub struct Placement {
    pub ranks: Vec<RankPlan>,
    pub token_capacity: usize,
}

pub struct Placer<'a> {
    model: &'a Description,
    parallelism: Parallelism,
    numerics: Numerics,
    /// The shard of each tensor-parallel rank, or the one whole layer that every stage holds.
    rank_plans: Vec<RankPlan>,
    /// The memory model of each of `rank_plans`.
    costs: Vec<MemoryModel>,
    /// The candidate assignments of ranks to slots, best first.
    candidates: Vec<Vec<RankSpec>>,
}

impl<'a> Placer<'a> {
    pub fn new(
        model: &'a Description,
        dtype: DType,
        options: &PlanOptions,
        machine: &Machine,
        parallelism: Parallelism,
    ) -> Self {
        let numerics = options.numerics();
        let mut by_free_memory: Vec<usize> = (0..machine.slots.len()).collect();
        by_free_memory.sort_by_key(|&slot| Reverse(machine.slots[slot].free_bytes));
        let (rank_plans, orders) = match parallelism {
            // The stock worker's rank r takes the rth card, whatever its memory.
            Parallelism::TensorParallel { world_size } if numerics.matches_transformers() => {
                (shard_layer(model, options, world_size), vec![(0..world_size).collect()])
            }
            Parallelism::TensorParallel { world_size } => (
                shard_layer(model, options, world_size),
                vec![sorted(&by_free_memory[..world_size])],
            ),
            Parallelism::DeviceMap => {
                by_free_memory.truncate(max_stages(model));
                (vec![RankPlan::whole(model)], stage_orders(&by_free_memory))
            }
        };
        let specs_for = |order: Vec<usize>| {
            let is_tensor_parallel = parallelism != Parallelism::DeviceMap;
            let last = order.len() - 1;
            let specs = order.into_iter().enumerate().map(|(rank, slot)| {
                let (embeds, samples) =
                    (is_tensor_parallel || rank == 0, is_tensor_parallel || rank == last);
                let role = Role { embeds, samples, has_peers: last > 0 };
                let shard = if is_tensor_parallel { rank } else { 0 };
                let min_layers = match rank {
                    _ if is_tensor_parallel => model.layers.len(),
                    0 => min_first_stage_layers(model),
                    _ => 1,
                };
                RankSpec {
                    slot,
                    free_bytes: machine.slots[slot].free_bytes,
                    role,
                    shard,
                    min_layers,
                }
            });
            specs.collect()
        };
        let costs =
            |rank| MemoryModel::new(model, dtype, numerics, &rank_plans, rank, machine.is_cuda());
        let costs = (0..rank_plans.len()).map(costs).collect();
        let candidates = orders.into_iter().map(specs_for).collect();
        Self { model, parallelism, numerics, rank_plans, costs, candidates }
    }

    pub fn fits(&self, context: usize) -> bool {
        self.candidates.iter().any(|group| self.fits_on(group, context))
    }

    /// The longest context that fits, up to `limit`.
    pub fn longest_context(&self, limit: usize) -> Option<usize> {
        let (mut fitting, mut too_long) = (0, limit + 1);
        while too_long - fitting > 1 {
            let middle = fitting.midpoint(too_long);
            if self.fits(middle) { fitting = middle } else { too_long = middle }
        }
        (fitting > 0).then_some(fitting)
    }

    pub fn place(&self, context: usize) -> Option<Placement> {
        let group = self.candidates.iter().find(|group| self.fits_on(group, context))?;
        let layer_counts = self.layer_counts(group, context);
        let spare_tokens = group.iter().zip(&layer_counts).map(|(spec, &layer_count)| {
            let spare = spec.free_bytes - self.memory(spec, layer_count, context, context);
            spare.checked_div(self.costs[spec.shard].per_token(layer_count)).unwrap_or(u64::MAX)
                as usize
        });
        let kv_cache = self.numerics.kv_cache();
        let (sequence, page) = (kv_cache.allocated(context), kv_cache.page_tokens());
        let spare_tokens = spare_tokens.fold((MAX_CONTEXTS_IN_CACHE - 1) * sequence, Ord::min);
        let token_capacity = sequence + spare_tokens / page * page;

        let mut next_layer = 0;
        let ranks = group.iter().zip(layer_counts).map(|(spec, layer_count)| {
            let mut rank_plan = self.rank_plans[spec.shard].clone();
            if self.parallelism == Parallelism::DeviceMap {
                rank_plan.layers = next_layer..next_layer + layer_count;
                next_layer += layer_count;
            }
            let Role { embeds, samples, .. } = spec.role;
            let memory_bytes = self.memory(spec, layer_count, context, token_capacity);
            RankPlan { slot: spec.slot, embeds, samples, memory_bytes, ..rank_plan }
        });
        Some(Placement { ranks: ranks.collect(), token_capacity })
    }

    /// The bytes missing over all ranks, in the candidate that comes closest to fitting.
    pub fn missing_bytes(&self, context: usize) -> u64 {
        let missing = |group: &Vec<RankSpec>| {
            let specs = group.iter().zip(self.layer_counts(group, context));
            specs
                .map(|(spec, layer_count)| {
                    self.memory(spec, layer_count, context, context).saturating_sub(spec.free_bytes)
                })
                .fold(0, u64::saturating_add)
        };
        self.candidates.iter().map(missing).min().unwrap_or_default()
    }

    fn memory(
        &self,
        spec: &RankSpec,
        layer_count: usize,
        context: usize,
        cached_tokens: usize,
    ) -> u64 {
        let costs = &self.costs[spec.shard];
        costs.fixed(spec.role, context) + costs.layers(layer_count, cached_tokens)
    }

    fn fits_on(&self, group: &[RankSpec], context: usize) -> bool {
        let total = group.iter().try_fold(0, |total, spec| {
            let costs = &self.costs[spec.shard];
            let spare_bytes = spec.free_bytes.checked_sub(costs.fixed(spec.role, context))?;
            let layer_count = costs.max_layers(spare_bytes, context);
            (layer_count >= spec.min_layers).then_some(total + layer_count)
        });
        total.is_some_and(|total| total >= self.model.layers.len())
    }

    /// How many layers each rank holds. In a device map each further layer goes to the stage that
    /// it leaves least full, so no stage overflows while another has room.
    fn layer_counts(&self, group: &[RankSpec], context: usize) -> Vec<usize> {
        let layers = self.model.layers.len();
        let costs = &self.costs[0];
        let fixed: Vec<u64> = group.iter().map(|spec| costs.fixed(spec.role, context)).collect();
        let mut layer_counts: Vec<usize> = group.iter().map(|spec| spec.min_layers).collect();
        for _ in layer_counts.iter().sum()..layers {
            // Two fractions, compared exactly by cross-multiplying.
            let scaled_usage = |stage: usize, other: usize| {
                let bytes = fixed[stage] + costs.layers(layer_counts[stage] + 1, context);
                u128::from(bytes) * u128::from(group[other].free_bytes)
            };
            let emptiest =
                (0..group.len()).min_by(|&a, &b| scaled_usage(a, b).cmp(&scaled_usage(b, a)));
            layer_counts[emptiest.expect("a group has a rank")] += 1;
        }
        layer_counts
    }
}

/// The stage that holds a vision tower also holds the layers that take its features.
fn min_first_stage_layers(model: &Description) -> usize {
    model.vision.as_ref().map_or(1, |vision| vision.deep_layers().clamp(1, model.layers.len()))
}

pub fn max_stages(model: &Description) -> usize {
    model.layers.len() + 1 - min_first_stage_layers(model)
}

/// The orders of stages to try: every slot, then ever fewer of those with the most free memory.
/// Each set comes in slot order, then with its two largest at the ends, which also hold the
/// embedding and the head.
fn stage_orders(by_free_memory: &[usize]) -> Vec<Vec<usize>> {
    let mut orders = Vec::new();
    for stages in (1..=by_free_memory.len()).rev() {
        orders.push(sorted(&by_free_memory[..stages]));
        if let [last, first, middle @ ..] = &by_free_memory[..stages] {
            orders.push([&[*first], sorted(middle).as_slice(), &[*last]].concat());
        }
    }
    orders
}

fn sorted(slots: &[usize]) -> Vec<usize> {
    let mut slots = slots.to_vec();
    slots.sort_unstable();
    slots
}
