//! Prefill and decode speed, beside the least time in which the device can read what they read.

use std::fmt;
use std::sync::Arc;

use crynux_protocol::description::DType;
use crynux_protocol::plan::{Mode, Numerics};
use serde::Serialize;

use super::cost::Cost;
use super::{BenchError, Exchanges, Workload, median};
use crate::devices::Machine;
use crate::engine::{Engine, Model, SchedulerLimits};
use crate::util::units::{Bytes, count};

#[derive(Debug, Serialize)]
pub struct DecodeReport {
    pub device: String,
    pub mode: Mode,
    pub world_size: usize,
    pub numerics: Numerics,
    pub dtype: DType,
    #[serde(flatten)]
    pub workload: Workload,
    /// Present if only one rank's shard was timed.
    #[serde(flatten)]
    pub left_out: Option<Exchanges>,
    /// Of the first task, which has the device to itself.
    pub prefill_ms: f64,
    /// The prefill's arithmetic a second, over the measured rate of a large matrix product.
    pub prefill_share_of_matrix_rate: f64,
    /// Of all tasks together, from when the last has its first token until one ends.
    pub decode_tokens_per_s: f64,
    /// The weights and the cache that one step reads, on the ranks that it passes in turn.
    pub bytes_per_step: u64,
    pub memory_bytes_per_s: f64,
    pub matrix_flops_per_s: f64,
    /// The speed if a step took only the time to read its bytes.
    pub floor_tokens_per_s: f64,
    pub share_of_floor: f64,
}

pub fn decode(
    engine: &Engine,
    machine: &Machine,
    model: &Arc<Model>,
    workload: Workload,
    left_out: Option<Exchanges>,
) -> Result<DecodeReport, BenchError> {
    let (description, plan) = (model.description(), model.plan());
    let (prompt, new) = (workload.prompt_tokens as usize, workload.new_tokens as usize);
    workload.check(model)?;
    workload.run(engine, model)?;
    let runs = (0..workload.runs).map(|_| workload.run(engine, model));
    let runs = runs.map(|run| run.map(|timing| (timing.prefill_ms, timing.tokens_per_s)));
    let (prefills, rates): (Vec<_>, Vec<_>) = runs.collect::<Result<_, _>>()?;
    let (prefill_ms, decode_tokens_per_s) = (median(prefills), median(rates));
    let ceilings = engine.measure()?;

    let (shape, tasks) = (SchedulerLimits::from(plan), workload.tasks as usize);
    let batch = shape.batch_rows(tasks);
    // Each stage may be at work on a batch of its own.
    let at_once = tasks.min(batch * shape.stages);
    let in_turn = if plan.mode == Mode::DeviceMap { &plan.ranks[..] } else { &plan.ranks[..1] };
    let costs = in_turn.iter().map(|rank| Cost::of(description, plan, rank, batch, prompt, new));
    let (bytes_per_step, flops) = costs.fold((0, 0.0), |(bytes, flops), cost| {
        (bytes + cost.step_bytes, flops + cost.prefill_flops)
    });
    let floor_tokens_per_s = at_once as f64 * ceilings.memory_bytes_per_s / bytes_per_step as f64;
    Ok(DecodeReport {
        device: machine.slots[0].name.clone(),
        mode: plan.mode,
        world_size: plan.world_size(),
        numerics: plan.numerics,
        dtype: plan.dtype,
        workload,
        left_out,
        prefill_ms,
        prefill_share_of_matrix_rate: flops / (prefill_ms / 1e3) / ceilings.flops_per_s,
        decode_tokens_per_s,
        bytes_per_step,
        memory_bytes_per_s: ceilings.memory_bytes_per_s,
        matrix_flops_per_s: ceilings.flops_per_s,
        floor_tokens_per_s,
        share_of_floor: decode_tokens_per_s / floor_tokens_per_s,
    })
}

impl fmt::Display for DecodeReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Workload { prompt_tokens, new_tokens, tasks, .. } = self.workload;
        let ranks = match self.left_out {
            Some(Exchanges { shard_of, .. }) => format!("one rank's shard of {shard_of}"),
            None => count(self.world_size, "rank"),
        };
        let Self { device, mode, dtype, numerics, .. } = self;
        writeln!(
            f,
            "{device}: {ranks}, {mode}, {dtype}, {numerics} numerics, {} of {prompt_tokens} + \
             {new_tokens} tokens",
            count(tasks as usize, "task")
        )?;
        writeln!(
            f,
            "prefill  {:8.1} ms        {:3.0}% of the measured matrix rate, {:.2} TFLOP/s",
            self.prefill_ms,
            self.prefill_share_of_matrix_rate * 100.0,
            self.matrix_flops_per_s / 1e12
        )?;
        writeln!(
            f,
            "decode   {:8.1} tokens/s  {:3.0}% of the floor",
            self.decode_tokens_per_s,
            self.share_of_floor * 100.0
        )?;
        write!(
            f,
            "floor    {:8.1} tokens/s  {} a step at the measured {:.1} GB/s",
            self.floor_tokens_per_s,
            Bytes(self.bytes_per_step),
            self.memory_bytes_per_s / 1e9
        )?;
        self.left_out.map_or(Ok(()), |exchanges| write!(f, "\n{exchanges}"))
    }
}
