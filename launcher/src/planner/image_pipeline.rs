//! Plans an image pipeline: data parallel, with a copy on every card that has the memory, or else
//! split into consecutive units over as few cards as possible.

use std::cmp::Reverse;
use std::ops::Range;

use crynux_protocol::description::DType;
use crynux_protocol::diffusion::{Pipeline, Unit};
use crynux_protocol::plan::{MemoryParts, Mode, Numerics, Plan, RankPlan};

use super::cost::reserve;
use super::fingerprint::pipeline_fingerprint;
use super::options::PlanOptions;
use super::parallelism::devices;
use super::plan::{PlanError, replicas_note};
use crate::devices::Machine;
use crate::util::units::Bytes;

/// `pixels` is the size of the largest image to budget memory for.
pub fn plan_pipeline(
    pipeline: &Pipeline,
    dtype: DType,
    pixels: usize,
    machine: &Machine,
    options: &PlanOptions,
) -> Result<Plan, PlanError> {
    let (note, machine) = (replicas_note(machine), &machine.one_replica());
    let (ranks, reason) = place(&pipeline.units(dtype, pixels), machine, options.split_pipeline)?;
    let reason = reason + &note;
    let fingerprint = pipeline_fingerprint(pipeline, dtype, &ranks, machine);
    let (mode, numerics) = (Mode::DeviceMap, Numerics::Reference);
    Ok(Plan {
        mode,
        numerics,
        transformers: Default::default(),
        dtype,
        reason,
        ranks,
        context: pixels,
        token_capacity: pixels,
        row_capacity: None,
        paging: None,
        speculation: Default::default(),
        fingerprint,
    })
}

fn place(
    units: &[Unit],
    machine: &Machine,
    must_split: bool,
) -> Result<(Vec<RankPlan>, String), PlanError> {
    let reserve = reserve(machine.is_cuda(), machine.slots.len() > 1);
    let parts = |range: &Range<usize>| {
        // What earlier stages keep passes through this one.
        let kept: u64 = units[..range.end].iter().map(|unit| unit.kept_bytes).sum();
        let own = &units[range.clone()];
        let weights: u64 = own.iter().map(|unit| unit.weight_bytes).sum();
        let activations = kept + own.iter().map(|unit| unit.scratch_bytes).max().unwrap_or(0);
        MemoryParts { weights, activations, reserve, ..MemoryParts::default() }
    };
    let memory = |range: &Range<usize>| parts(range).total();
    let rank = |slot: usize, range: Range<usize>| RankPlan {
        slot,
        embeds: range.start == 0,
        samples: range.end == units.len(),
        memory_bytes: memory(&range),
        memory_parts: parts(&range),
        layers: range,
        ..RankPlan::default()
    };
    let free = |slot: usize| machine.slots[slot].free_bytes;
    let (all, whole) = (0..machine.slots.len(), 0..units.len());

    let replicated = all.clone().filter(|&slot| memory(&whole) <= free(slot));
    let replicated: Vec<_> = replicated.map(|slot| rank(slot, whole.clone())).collect();
    let must_split = must_split && all.len() > 1;
    if !replicated.is_empty() && !must_split {
        let reason = match replicated.len() {
            1 => format!("the pipeline fits on {}", devices(machine, 1)),
            many => format!(
                "data parallel on {}, each with a whole copy of the pipeline",
                devices(machine, many)
            ),
        };
        return Ok((replicated, reason));
    }

    let mut by_free_memory: Vec<usize> = all.collect();
    by_free_memory.sort_by_key(|&slot| Reverse(free(slot)));
    by_free_memory.truncate(units.len());
    let min_stages = if must_split { by_free_memory.len() } else { 2 };
    for stages in min_stages..=by_free_memory.len() {
        // The last stage runs the VAE, which takes the most memory.
        let mut slots = by_free_memory[..stages].to_vec();
        slots.reverse();
        let utilization =
            |stage: usize, range: &Range<usize>| memory(range) as f64 / free(slots[stage]) as f64;
        let ranges = balance_stages(units.len(), stages, utilization);
        if ranges.iter().zip(&slots).all(|(range, &slot)| memory(range) <= free(slot)) {
            let cause =
                if must_split { "--split-pipeline asks for it" } else { "it does not fit on one" };
            let reason =
                format!("the pipeline is split over {}, as {cause}", devices(machine, stages));
            return Ok((
                slots.into_iter().zip(ranges).map(|(slot, range)| rank(slot, range)).collect(),
                reason,
            ));
        }
    }
    let largest = (0..units.len()).max_by_key(|&unit| memory(&(unit..unit + 1))).unwrap_or(0);
    Err(PlanError::PipelineDoesNotFit(format!(
        "the pipeline does not fit on {}, with at most {} free on one: at this size it takes {} \
         on one, and its {} alone {}; use a smaller image, more memory, or float16 in place of float32",
        devices(machine, machine.slots.len()),
        Bytes(free(by_free_memory[0])),
        Bytes(memory(&whole)),
        units[largest].name,
        Bytes(memory(&(largest..largest + 1))),
    )))
}

/// Cuts `count` units into a range for each stage, minimising the highest utilization.
fn balance_stages(
    count: usize,
    stages: usize,
    utilization: impl Fn(usize, &Range<usize>) -> f64,
) -> Vec<Range<usize>> {
    // Indexed by the number of units placed on the stages so far.
    let mut best: Vec<Option<(f64, Vec<Range<usize>>)>> = vec![None; count + 1];
    best[0] = Some((0.0, Vec::new()));
    for stage in 0..stages {
        let extended = |end: usize| {
            let splits = best[..end].iter().enumerate().filter_map(|(start, before)| {
                let (worst, ranges) = before.as_ref()?;
                Some((worst.max(utilization(stage, &(start..end))), ranges, start))
            });
            let (worst, ranges, start) = splits.min_by(|a, b| a.0.total_cmp(&b.0))?;
            Some((worst, ranges.iter().cloned().chain(std::iter::once(start..end)).collect()))
        };
        best = (0..=count).map(extended).collect();
    }
    best.pop().flatten().map(|(_, ranges)| ranges).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::planner::tests::fixtures::{GIB, cards};

    fn units(sizes: &[(u64, u64)]) -> Vec<Unit> {
        let unit = |&(weights, scratch): &(u64, u64)| Unit {
            name: "unit".into(),
            is_of_unet: true,
            parameters: 0,
            weight_bytes: weights * GIB,
            kept_bytes: 0,
            scratch_bytes: scratch * GIB,
        };
        sizes.iter().map(unit).collect()
    }

    #[test]
    fn data_parallel_comes_first_and_then_the_fewest_stages() {
        let placed = |free: &[u64]| {
            let (ranks, _) =
                place(&units(&[(2, 1), (2, 1), (2, 1), (0, 4)]), &cards(free), false).ok()?;
            Some(ranks.into_iter().map(|rank| (rank.slot, rank.layers)).collect::<Vec<_>>())
        };
        assert_eq!(placed(&[12, 8, 12]), Some(vec![(0, 0..4), (2, 0..4)]));
        assert_eq!(placed(&[9, 3, 8]), Some(vec![(2, 0..2), (0, 2..4)]));
        assert_eq!(placed(&[5; 8]), None);
    }

    #[test]
    fn every_unit_has_an_owner_and_no_card_is_over_budget() {
        let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
        let sizes = prop::collection::vec((0..4u64, 0..4u64), 1..10);
        proptest!(config, |(sizes in sizes, free in prop::collection::vec(0..16u64, 1..6), split: bool)| {
            let Ok((ranks, _)) = place(&units(&sizes), &cards(&free), split) else { return Ok(()) };
            let is_split = ranks.iter().flat_map(|rank| rank.layers.clone()).eq(0..sizes.len());
            prop_assert!(is_split || ranks.iter().all(|rank| rank.layers == (0..sizes.len())));
            for rank in ranks {
                let weights: u64 = sizes[rank.layers].iter().map(|(weights, _)| weights * GIB).sum();
                prop_assert!(weights < rank.memory_bytes && rank.memory_bytes <= free[rank.slot] * GIB);
            }
        });
    }
}
