//! Prefill and decode speed, beside the device's matmul rate and memory-bandwidth limit.

use std::fmt;
use std::sync::Arc;

use crynux_protocol::description::DType;
use crynux_protocol::plan::{Mode, Numerics};
use serde::Serialize;

use super::host_reads::HostReadsReport;
use super::workload::Timing;
use super::{BenchError, ShardExchanges, Speculating, SpeculationReport, Workload};
use crate::devices::Machine;
use crate::engine::{Engine, Model, SchedulerLimits};
use crate::planner::{QuantizationReport, RankCost};
use crate::util::units::{Bytes, count};

#[derive(Debug, Serialize)]
pub struct DecodeReport {
    pub device: String,
    pub mode: Mode,
    pub world_size: usize,
    pub numerics: Numerics,
    pub dtype: DType,
    #[serde(flatten)]
    pub quantization: QuantizationReport,
    #[serde(flatten)]
    pub workload: Workload,
    /// Present if only one rank's shard was timed.
    #[serde(flatten)]
    pub shard: Option<ShardExchanges>,
    /// The prefill time of the first task, which has the device to itself.
    pub prefill_ms: f64,
    /// The prefill's FLOP/s, over the measured rate of a large matmul.
    pub prefill_share_of_matrix_rate: f64,
    /// The rate of all tasks together, from when the last has its first token until one ends.
    pub decode_tokens_per_s: f64,
    /// The weights and the KV cache that one step reads, on the ranks that it passes in turn.
    pub bytes_per_step: u64,
    pub memory_bytes_per_s: f64,
    pub matrix_flops_per_s: f64,
    /// The memory-bandwidth limit: the speed if a step took only the time to read its bytes.
    #[serde(rename = "floor_tokens_per_s")]
    pub limit_tokens_per_s: f64,
    #[serde(rename = "share_of_floor")]
    pub share_of_limit: f64,
    /// Present if experts are in host memory, unless it speculates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_reads: Option<HostReadsReport>,
    /// Present with `--digest`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logits_sha256: Option<String>,
    /// Present if the speeds above are those with speculation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speculation: Option<SpeculationReport>,
}

/// `model` must be planned for plain steps.
pub fn decode(
    engine: &Engine,
    machine: &Machine,
    model: &Arc<Model>,
    workload: Workload,
    shard: Option<ShardExchanges>,
    speculating: Option<&Speculating>,
) -> Result<DecodeReport, BenchError> {
    let (description, plan) = (model.description(), model.plan());
    let (prompt, new) = (workload.prompt_tokens as usize, workload.new_tokens as usize);
    workload.check(model)?;
    let mut host_reads = Vec::new();
    let (timing, speculation) = match speculating {
        Some(it) => it.measure(engine, model, workload).map(|(own, report)| (own, Some(report)))?,
        None if plan.ranks.iter().any(|rank| rank.host_bytes > 0) => {
            workload.run(engine, model)?;
            engine.host_reads()?;
            let timing = workload.median_of_warm_runs(engine, model)?;
            host_reads = engine.host_reads()?;
            (timing, None)
        }
        None => (workload.median_run(engine, model)?, None),
    };
    let Timing { prefill_ms, tokens_per_s: decode_tokens_per_s } = timing;
    let limits = engine.measure()?;
    let exchange = engine.status()?.links.first().map(|link| link.transport);
    let shard = shard.map(|shard| ShardExchanges { exchange, ..shard });

    let (scheduler, tasks) = (SchedulerLimits::from(plan), workload.tasks as usize);
    let batch = scheduler.batch_rows(tasks);
    // Each stage may be at work on a batch of its own.
    let concurrent_tasks = tasks.min(batch * scheduler.stages);
    let sequential_ranks =
        if plan.mode == Mode::DeviceMap { &plan.ranks[..] } else { &plan.ranks[..1] };
    let costs = sequential_ranks
        .iter()
        .map(|rank| RankCost::of(description, plan, rank, batch, prompt, new));
    let (bytes_per_step, flops) = costs.fold((0, 0.0), |(bytes, flops), cost| {
        (bytes + cost.step_bytes, flops + cost.prefill_flops)
    });
    host_reads.truncate(sequential_ranks.len());
    let limit_tokens_per_s =
        concurrent_tasks as f64 * limits.memory_bytes_per_s / bytes_per_step as f64;
    Ok(DecodeReport {
        device: machine.slots[0].name.clone(),
        mode: plan.mode,
        world_size: plan.world_size(),
        numerics: plan.numerics,
        dtype: plan.dtype,
        quantization: QuantizationReport::new(description, plan),
        workload,
        shard,
        prefill_ms,
        prefill_share_of_matrix_rate: flops / (prefill_ms / 1e3) / limits.flops_per_s,
        decode_tokens_per_s,
        bytes_per_step,
        memory_bytes_per_s: limits.memory_bytes_per_s,
        matrix_flops_per_s: limits.flops_per_s,
        limit_tokens_per_s,
        share_of_limit: decode_tokens_per_s / limit_tokens_per_s,
        host_reads: HostReadsReport::new(
            &host_reads,
            [batch, concurrent_tasks],
            decode_tokens_per_s,
        ),
        logits_sha256: None,
        speculation,
    })
}

impl fmt::Display for DecodeReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Workload { prompt_tokens, new_tokens, tasks, .. } = self.workload;
        let ranks = match self.shard {
            Some(ShardExchanges { shard_of, .. }) => format!("one rank's shard of {shard_of}"),
            None => count(self.world_size, "rank"),
        };
        let Self { device, mode, dtype, numerics, .. } = self;
        writeln!(
            f,
            "{device}: {ranks}, {mode}, {dtype}, {numerics} numerics, {} of {prompt_tokens} + \
             {new_tokens} tokens",
            count(tasks as usize, "task")
        )?;
        write!(f, "{:9}", self.quantization)?;
        writeln!(
            f,
            "prefill  {:8.1} ms        {:3.0}% of the measured matmul rate, {:.2} TFLOP/s",
            self.prefill_ms,
            self.prefill_share_of_matrix_rate * 100.0,
            self.matrix_flops_per_s / 1e12
        )?;
        writeln!(
            f,
            "decode   {:8.1} tokens/s  {:3.0}% of the memory-bandwidth limit",
            self.decode_tokens_per_s,
            self.share_of_limit * 100.0
        )?;
        write!(
            f,
            "limit    {:8.1} tokens/s  {} a step at the measured {:.1} GB/s",
            self.limit_tokens_per_s,
            Bytes(self.bytes_per_step),
            self.memory_bytes_per_s / 1e9
        )?;
        self.host_reads.iter().try_for_each(|reads| write!(f, "\n{reads}"))?;
        self.logits_sha256.iter().try_for_each(|digest| write!(f, "\ndigest   {digest}"))?;
        self.speculation.iter().try_for_each(|speculation| write!(f, "\n{speculation}"))?;
        self.shard.map_or(Ok(()), |shard| write!(f, "\n{shard}"))
    }
}
