//! Prefill and decode speed, beside the least time in which the device can read what they read.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use crynux_protocol::description::{DType, Description};
use crynux_protocol::job::{Job, Token};
use crynux_protocol::plan::{Mode, Numerics, Plan, RankPlan};
use serde::Serialize;

use crate::devices::Machine;
use crate::engine::{Completion, Engine, EngineError, Model};
use crate::units::{Bytes, count};

#[derive(clap::Args, Clone, Copy, Debug, Serialize)]
pub struct Workload {
    /// The length of each prompt
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..=1 << 22))]
    pub prompt_tokens: u32,

    /// How many tokens each task generates
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u32).range(2..=1 << 22))]
    pub new_tokens: u32,

    /// How many tasks run at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=16))]
    pub tasks: u32,

    /// How many timed runs the median is taken of, after one to warm up
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub runs: u32,
}

#[derive(Debug, Serialize)]
pub struct DecodeReport {
    pub device: String,
    pub mode: Mode,
    pub world_size: usize,
    pub numerics: Numerics,
    pub dtype: DType,
    #[serde(flatten)]
    pub workload: Workload,
    /// Of the first task, which has the device to itself.
    pub prefill_ms: f64,
    /// The prefill's arithmetic a second, over the measured rate of a large matrix product.
    pub prefill_share_of_matrix_rate: f64,
    /// Of all tasks together, from when the last has its first token.
    pub decode_tokens_per_s: f64,
    /// The weights and the cache that one step reads, on the ranks that it passes in turn.
    pub bytes_per_step: u64,
    pub memory_bytes_per_s: f64,
    pub matrix_flops_per_s: f64,
    /// The speed if a step of one task took only the time to read its bytes.
    pub floor_tokens_per_s: f64,
    pub share_of_floor: f64,
}

pub fn decode(
    engine: &Engine,
    machine: &Machine,
    model: &Arc<Model>,
    workload: Workload,
) -> Result<DecodeReport, EngineError> {
    let (description, plan) = (model.description(), model.plan());
    let (prompt, new) = (workload.prompt_tokens as usize, workload.new_tokens as usize);
    if prompt + new - 1 > plan.context {
        return Err(EngineError::PromptTooLong { tokens: prompt + new - 1, context: plan.context });
    }
    run_once(engine, model, workload)?;
    let runs = (0..workload.runs).map(|_| run_once(engine, model, workload));
    let (prefills, rates): (Vec<_>, Vec<_>) = runs.collect::<Result<_, _>>()?;
    let (prefill_ms, decode_tokens_per_s) = (median(prefills), median(rates));
    let ceilings = engine.measure()?;

    let in_turn = if plan.mode == Mode::DeviceMap { &plan.ranks[..] } else { &plan.ranks[..1] };
    let costs = in_turn.iter().map(|rank| Cost::of(description, plan, rank, prompt, new));
    let (bytes_per_step, flops) = costs.fold((0, 0.0), |(bytes, flops), cost| {
        (bytes + cost.step_bytes, flops + cost.prefill_flops)
    });
    let floor_tokens_per_s = ceilings.memory_bytes_per_s / bytes_per_step as f64;
    Ok(DecodeReport {
        device: machine.slots[0].name.clone(),
        mode: plan.mode,
        world_size: plan.world_size(),
        numerics: plan.numerics,
        dtype: plan.dtype,
        workload,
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

/// Returns the first task's prefill in milliseconds, and all tasks' tokens a second.
fn run_once(
    engine: &Engine,
    model: &Arc<Model>,
    workload: Workload,
) -> Result<(f64, f64), EngineError> {
    let vocab = model.description().vocab as u64;
    let submit = |task: u32| {
        let spread = |index: u32| ((u64::from(index) * 7919 + u64::from(task)) % vocab) as Token;
        let prompt = (0..workload.prompt_tokens).map(spread).collect();
        engine.submit(model, Job::greedy(prompt, workload.new_tokens as usize))
    };
    let tasks = (0..workload.tasks).map(submit).collect::<Result<Vec<_>, _>>()?;
    let done = tasks.into_iter().map(|task| task.wait()).collect::<Result<Vec<_>, _>>()?;
    let latest = |moment: fn(&Completion) -> Instant| done.iter().map(moment).max();
    let decoding = latest(|task| task.last_token).zip(latest(|task| task.first_token));
    let seconds = decoding.map_or(0.0, |(end, start)| (end - start).as_secs_f64());
    Ok((done[0].prefill_ms(), f64::from(workload.tasks * (workload.new_tokens - 1)) / seconds))
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The least that a rank must do.
struct Cost {
    step_bytes: u64,
    prefill_flops: f64,
}

impl Cost {
    fn of(model: &Description, plan: &Plan, rank: &RankPlan, prompt: usize, new: usize) -> Self {
        let shards = rank.shards(model, plan.numerics);
        let layers: u64 = shards
            .iter()
            .filter(|shard| shard.tensor.id.layer.is_some())
            .map(|shard| shard.elements())
            .sum();
        let head = if rank.samples { rank.vocab.len() * model.hidden } else { 0 } as u64;
        let (mut cache, mut attention) = (0, 0.0);
        for layer in &model.layers[rank.layers.clone()] {
            let window = layer.window.unwrap_or(usize::MAX);
            cache += 2 * rank.kv_heads.len() * model.head_dim * window.min(prompt + new / 2);
            attention += (4 * rank.heads.len() * model.head_dim * prompt) as f64
                * window.min(prompt / 2) as f64;
        }
        Self {
            step_bytes: (layers + head + cache as u64) * plan.dtype.bytes() as u64,
            prefill_flops: 2.0 * (layers as f64 * prompt as f64 + head as f64) + attention,
        }
    }
}

impl fmt::Display for DecodeReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Workload { prompt_tokens, new_tokens, tasks, .. } = self.workload;
        let (ranks, tasks) = (count(self.world_size, "rank"), count(tasks as usize, "task"));
        writeln!(
            f,
            "{}: {ranks}, {}, {}, {tasks} of {prompt_tokens} + {new_tokens} tokens",
            self.device, self.mode, self.dtype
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
        )
    }
}
