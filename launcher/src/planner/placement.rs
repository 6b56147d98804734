//! Puts a split onto slots, within each one's free memory.

use std::cmp::Reverse;

use crynux_protocol::description::{DType, Description};
use crynux_protocol::plan::{Numerics, RankPlan};

use super::cost::{Costs, Role};
use super::parallelism::Split;
use super::sharding::shares;
use crate::devices::Machine;

/// The cache is capped at this many whole contexts.
const CONTEXTS_IN_CACHE: usize = 16;

#[derive(Clone, Copy)]
struct Seat {
    slot: usize,
    free: u64,
    role: Role,
    /// Which of the shares it holds of each of its layers.
    share: usize,
    /// The fewest layers that it may hold.
    least: usize,
}

pub struct Placement {
    pub ranks: Vec<RankPlan>,
    pub token_capacity: usize,
}

pub struct Placer<'a> {
    model: &'a Description,
    split: Split,
    numerics: Numerics,
    /// One for each tensor-parallel rank, or the whole layer that every stage holds.
    shares: Vec<RankPlan>,
    /// By share.
    costs: Vec<Costs>,
    /// The ways to seat the ranks, best first.
    groups: Vec<Vec<Seat>>,
}

impl<'a> Placer<'a> {
    pub fn new(
        model: &'a Description,
        dtype: DType,
        numerics: Numerics,
        machine: &Machine,
        split: Split,
    ) -> Self {
        let mut roomiest: Vec<usize> = (0..machine.slots.len()).collect();
        roomiest.sort_by_key(|&slot| Reverse(machine.slots[slot].free_bytes));
        let (shares, orders) = match split {
            // The stock worker's rank r takes the rth card, whatever its memory.
            Split::TensorParallel { world_size } if numerics.matches_transformers() => {
                (shares(model, numerics, world_size), vec![(0..world_size).collect()])
            }
            Split::TensorParallel { world_size } => {
                (shares(model, numerics, world_size), vec![sorted(&roomiest[..world_size])])
            }
            Split::DeviceMap => {
                roomiest.truncate(most_stages(model));
                (vec![RankPlan::whole(model)], pipelines(&roomiest))
            }
        };
        let seat = |order: Vec<usize>| {
            let whole = split != Split::DeviceMap;
            let last = order.len() - 1;
            let seats = order.into_iter().enumerate().map(|(rank, slot)| {
                let (embeds, samples) = (whole || rank == 0, whole || rank == last);
                let role = Role { embeds, samples, has_peers: last > 0 };
                let share = if whole { rank } else { 0 };
                let least = match rank {
                    _ if whole => model.layers.len(),
                    0 => first_stage(model),
                    _ => 1,
                };
                Seat { slot, free: machine.slots[slot].free_bytes, role, share, least }
            });
            seats.collect()
        };
        let costs = |rank| Costs::new(model, dtype, numerics, &shares, rank, machine.is_cuda());
        let costs = (0..shares.len()).map(costs).collect();
        let groups = orders.into_iter().map(seat).collect();
        Self { model, split, numerics, shares, costs, groups }
    }

    pub fn fits(&self, context: usize) -> bool {
        self.groups.iter().any(|group| self.holds(group, context))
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
        let group = self.groups.iter().find(|group| self.holds(group, context))?;
        let depths = self.depths(group, context);
        let spare_tokens = group.iter().zip(&depths).map(|(seat, &depth)| {
            let spare = seat.free - self.memory(seat, depth, context, context);
            spare.checked_div(self.costs[seat.share].per_token(depth)).unwrap_or(u64::MAX) as usize
        });
        let kv_cache = self.numerics.kv_cache();
        let (sequence, page) = (kv_cache.allocated(context), kv_cache.page_tokens());
        let spare_tokens = spare_tokens.fold((CONTEXTS_IN_CACHE - 1) * sequence, Ord::min);
        let token_capacity = sequence + spare_tokens / page * page;

        let mut next_layer = 0;
        let ranks = group.iter().zip(depths).map(|(seat, depth)| {
            let mut share = self.shares[seat.share].clone();
            if self.split == Split::DeviceMap {
                share.layers = next_layer..next_layer + depth;
                next_layer += depth;
            }
            let Role { embeds, samples, .. } = seat.role;
            let memory_bytes = self.memory(seat, depth, context, token_capacity);
            RankPlan { slot: seat.slot, embeds, samples, memory_bytes, ..share }
        });
        Some(Placement { ranks: ranks.collect(), token_capacity })
    }

    /// The bytes lacking over all ranks, in the seating that comes closest.
    pub fn missing_bytes(&self, context: usize) -> u64 {
        let missing = |group: &Vec<Seat>| {
            let seats = group.iter().zip(self.depths(group, context));
            seats
                .map(|(seat, depth)| {
                    self.memory(seat, depth, context, context).saturating_sub(seat.free)
                })
                .fold(0, u64::saturating_add)
        };
        self.groups.iter().map(missing).min().unwrap_or_default()
    }

    fn memory(&self, seat: &Seat, depth: usize, context: usize, cached_tokens: usize) -> u64 {
        let costs = &self.costs[seat.share];
        costs.fixed(seat.role, context) + costs.layers(depth, cached_tokens)
    }

    fn holds(&self, group: &[Seat], context: usize) -> bool {
        let total = group.iter().try_fold(0, |total, seat| {
            let costs = &self.costs[seat.share];
            let room = seat.free.checked_sub(costs.fixed(seat.role, context))?;
            let depth = costs.deepest(room, context);
            (depth >= seat.least).then_some(total + depth)
        });
        total.is_some_and(|total| total >= self.model.layers.len())
    }

    /// How many layers each rank holds. In a device map each further layer goes to the stage that
    /// it leaves least full, so no stage overflows while another has room.
    fn depths(&self, group: &[Seat], context: usize) -> Vec<usize> {
        let layers = self.model.layers.len();
        let costs = &self.costs[0];
        let fixed: Vec<u64> = group.iter().map(|seat| costs.fixed(seat.role, context)).collect();
        let mut depths: Vec<usize> = group.iter().map(|seat| seat.least).collect();
        for _ in depths.iter().sum()..layers {
            // Two fractions, compared exactly by cross-multiplying.
            let weighed = |stage: usize, other: usize| {
                let bytes = fixed[stage] + costs.layers(depths[stage] + 1, context);
                u128::from(bytes) * u128::from(group[other].free)
            };
            let emptiest = (0..group.len()).min_by(|&a, &b| weighed(a, b).cmp(&weighed(b, a)));
            depths[emptiest.expect("a group has a rank")] += 1;
        }
        depths
    }
}

/// The stage that holds a vision tower also holds the layers that take its features.
fn first_stage(model: &Description) -> usize {
    model.vision.as_ref().map_or(1, |vision| vision.deep_layers().clamp(1, model.layers.len()))
}

pub fn most_stages(model: &Description) -> usize {
    model.layers.len() + 1 - first_stage(model)
}

/// Orders of stages to try: every slot, then ever fewer of the roomiest. Each set goes in slot
/// order, then with its two roomiest at the ends, which also hold the embedding and the head.
fn pipelines(roomiest: &[usize]) -> Vec<Vec<usize>> {
    let mut orders = Vec::new();
    for stages in (1..=roomiest.len()).rev() {
        orders.push(sorted(&roomiest[..stages]));
        if let [last, first, middle @ ..] = &roomiest[..stages] {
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
