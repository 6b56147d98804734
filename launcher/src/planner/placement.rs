//! Assigns ranks to slots and layers to stages, within each slot's free memory.

use std::cmp::Reverse;

use crynux_protocol::description::{DType, Description};
use crynux_protocol::draft::Speculation;
use crynux_protocol::plan::{Paging, RankPlan};

use super::cache::{CacheRules, Concurrency};
use super::cost::{CacheSize, LayerSpan, MemoryModel, RankShard, Role, Workload};
use super::options::PlanOptions;
use super::parallelism::Parallelism;
use super::sharding::{host_experts_by_layer, shard_drafter, shard_layer};
use crate::devices::Machine;
use crate::util::search::largest;

/// One rank of a candidate placement, before its layers are chosen.
#[derive(Clone, Copy)]
struct RankSpec {
    slot: usize,
    free_bytes: u64,
    /// The most host memory that its experts may take.
    host_bytes: u64,
    role: Role,
    /// An index into [`Placer::rank_plans`].
    shard: usize,
    min_layers: usize,
}

pub struct Placement {
    pub ranks: Vec<RankPlan>,
    pub token_capacity: usize,
    pub paging: Option<Paging>,
}

pub struct Placer<'a> {
    model: &'a Description,
    parallelism: Parallelism,
    options: &'a PlanOptions,
    is_cuda: bool,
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
        options: &'a PlanOptions,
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
            Parallelism::DeviceMap if !options.stages.is_empty() => {
                let slots = options.stages.iter().map(|&(slot, _)| slot);
                (vec![RankPlan::whole(model)], vec![slots.collect()])
            }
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
                    _ if !options.stages.is_empty() => options.stages[rank].1,
                    0 => min_first_stage_layers(model),
                    _ => 1,
                };
                RankSpec {
                    slot,
                    free_bytes: machine.slots[slot].free_bytes,
                    host_bytes: machine.slots[slot].host.share(options.host_memory),
                    role,
                    shard,
                    min_layers,
                }
            });
            specs.collect()
        };
        let (is_cuda, group, cache_dtype) = (machine.is_cuda(), &rank_plans, options.kv_cache);
        let shard = |rank_plan| RankShard {
            model,
            dtype,
            cache_dtype,
            numerics,
            is_cuda,
            is_before_ampere: machine.architecture_before_ampere().is_some(),
            speculates: options.speculation() != Speculation::Off,
            group,
            rank_plan,
        };
        let drafter = options.drafter.as_deref().map(|it| (it, shard_drafter(it, group.len())));
        let costs = group.iter().enumerate().map(|(rank, rank_plan)| {
            let shard = shard(rank_plan);
            let drafter = drafter.as_ref().map(|(model, group)| {
                let rank_plan = group.get(rank).unwrap_or(&group[0]);
                RankShard { model, group, rank_plan, ..shard }
            });
            MemoryModel::new(&shard, drafter.as_ref())
        });
        let costs = costs.collect();
        let candidates = orders.into_iter().map(specs_for).collect();
        let mut placer =
            Self { model, parallelism, options, is_cuda, rank_plans, costs, candidates };
        if options.experts_in_host > 0 {
            placer.set_host_experts(options.experts_in_host);
        }
        placer
    }

    /// See [`PlanOptions::experts_in_host`].
    pub fn set_host_experts(&mut self, total: usize) {
        let counts = host_experts_by_layer(self.model, total);
        for (rank_plan, costs) in self.rank_plans.iter_mut().zip(&mut self.costs) {
            let shards = &mut rank_plan.layer_shards;
            shards.iter_mut().zip(&counts).for_each(|(shard, &count)| shard.host_experts = count);
            costs.layers.set_host_experts(shards);
        }
    }

    pub fn fits(&self, context: usize, concurrency: Concurrency) -> bool {
        self.first_fitting(context, concurrency).is_some()
    }

    /// The longest context that fits, up to `limit`, or 0.
    pub fn longest_context(&self, limit: usize, concurrency: Concurrency) -> usize {
        largest(0, limit, |context| self.fits(context, concurrency))
    }

    pub fn place(&self, context: usize, concurrency: Concurrency) -> Option<Placement> {
        let group = self.first_fitting(context, concurrency)?;
        let least = self.least_workload(group, context, concurrency);
        let mut next_layer = 0;
        let ranks =
            group.iter().zip(self.layer_counts(group, &least)).map(|(spec, layer_count)| {
                let mut rank_plan = self.rank_plans[spec.shard].clone();
                if self.parallelism == Parallelism::DeviceMap {
                    rank_plan.layers = next_layer..next_layer + layer_count;
                    next_layer += layer_count;
                }
                let Role { embeds, samples, .. } = spec.role;
                RankPlan { slot: spec.slot, embeds, samples, ..rank_plan }
            });
        let mut ranks: Vec<_> = ranks.collect();
        let span = |(spec, rank): (&RankSpec, &RankPlan)| {
            self.costs[spec.shard].layers.span(rank.layers.clone())
        };
        let spans: Vec<_> = group.iter().zip(&ranks).map(span).collect();

        let cache = self.largest_cache(group, &spans, &least);
        for ((rank, spec), span) in ranks.iter_mut().zip(group).zip(&spans) {
            let (costs, workload) = (&self.costs[spec.shard], Workload { context, cache });
            let parts = costs.parts(spec.role, span, &workload);
            (rank.memory_parts, rank.memory_bytes) = (parts, parts.total());
            rank.host_bytes = span.host;
            rank.drafter = costs.drafter_shard(spec.role, &workload).map(Box::new);
        }
        let token_capacity = self.cache_rules(group, context).token_capacity(&cache);
        let paging = if let CacheSize::Paged(paging) = cache { Some(paging) } else { None };
        Some(Placement { ranks, token_capacity, paging })
    }

    /// The bytes missing over all ranks, in the candidate that comes closest to fitting.
    pub fn missing_bytes(&self, context: usize) -> u64 {
        let missing = |group: &Vec<RankSpec>| {
            let workload = self.least_workload(group, context, Concurrency::least(self.options));
            let specs = group.iter().zip(self.layer_counts(group, &workload));
            specs
                .map(|(spec, layer_count)| {
                    self.memory(spec, layer_count, &workload).saturating_sub(spec.free_bytes)
                })
                .fold(0, u64::saturating_add)
        };
        self.candidates.iter().map(missing).min().unwrap_or_default()
    }

    fn cache_rules(&self, group: &[RankSpec], context: usize) -> CacheRules<'a> {
        let Self { model, options, is_cuda, .. } = *self;
        let is_pipelined = self.parallelism == Parallelism::DeviceMap && group.len() > 1;
        CacheRules { model, options, is_cuda, is_pipelined, context }
    }

    fn least_workload(&self, group: &[RankSpec], context: usize, rows: Concurrency) -> Workload {
        Workload { context, cache: self.cache_rules(group, context).least(rows) }
    }

    /// `spans` are the ranks' layers.
    fn largest_cache(
        &self,
        group: &[RankSpec],
        spans: &[LayerSpan],
        least: &Workload,
    ) -> CacheSize {
        let room = |(spec, span): (&RankSpec, _)| {
            let costs = &self.costs[spec.shard];
            let parts = costs.parts(spec.role, span, least);
            let remaining = spec.free_bytes - (parts.total() - parts.cache);
            // The prefix cache fills every pool in time, and the host has other uses for memory.
            let is_halved = !self.is_cuda && matches!(least.cache, CacheSize::Paged(_));
            let room = if is_halved { parts.cache.max(remaining / 2) } else { remaining };
            (costs, spec.role, span, room)
        };
        let ranks: Vec<_> = group.iter().zip(spans).map(room).collect();
        self.cache_rules(group, least.context).largest(
            least.cache,
            |paging, pool| {
                let each = ranks.iter();
                each.map(|&(costs, role, span, _)| costs.block_bytes(role, span, paging, pool))
                    .sum()
            },
            |cache| {
                ranks
                    .iter()
                    .all(|&(costs, role, span, room)| costs.cache(role, span, &cache) <= room)
            },
        )
    }

    /// The most that a rank takes with this many layers, whichever they are.
    fn memory(&self, spec: &RankSpec, layer_count: usize, workload: &Workload) -> u64 {
        let costs = &self.costs[spec.shard];
        costs.parts(spec.role, &costs.layers.largest_span(layer_count), workload).total()
    }

    fn first_fitting(&self, context: usize, concurrency: Concurrency) -> Option<&[RankSpec]> {
        let mut groups = self.candidates.iter().map(Vec::as_slice);
        groups.find(|group| self.fits_on(group, &self.least_workload(group, context, concurrency)))
    }

    fn fits_on(&self, group: &[RankSpec], workload: &Workload) -> bool {
        let total = group.iter().try_fold(0, |total, spec| {
            let costs = &self.costs[spec.shard];
            let spare_bytes = spec.free_bytes.checked_sub(costs.fixed(spec.role, workload))?;
            let layer_count =
                costs.layers.max_layers(spare_bytes, spec.host_bytes, &workload.cache);
            (layer_count >= spec.min_layers).then_some(total + layer_count)
        });
        total.is_some_and(|total| total >= self.model.layers.len())
    }

    /// How many layers each rank holds. In a device map each further layer goes to the stage that
    /// it leaves least full, so no stage overflows while another has room.
    fn layer_counts(&self, group: &[RankSpec], workload: &Workload) -> Vec<usize> {
        let mut layer_counts: Vec<usize> = group.iter().map(|spec| spec.min_layers).collect();
        for _ in layer_counts.iter().sum()..self.model.layers.len() {
            // Two fractions, compared exactly by cross-multiplying.
            let scaled_usage = |stage: usize, other: usize| {
                let bytes = self.memory(&group[stage], layer_counts[stage] + 1, workload);
                let layers = &self.costs[group[stage].shard].layers;
                let host_bytes = layers.largest_span(layer_counts[stage] + 1).host;
                let overflows_host = host_bytes > group[stage].host_bytes;
                (overflows_host, u128::from(bytes) * u128::from(group[other].free_bytes))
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
