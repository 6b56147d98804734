//! A plan as text and as JSON.

use std::fmt;
use std::ops::Range;

use crynux_protocol::description::{DType, Description};
use crynux_protocol::diffusion::Pipeline;
use crynux_protocol::plan::{MemoryParts, Mode, Numerics, Paging, Plan, Pool};
use crynux_protocol::step::PAGE_TOKENS;
use serde::Serialize;

use super::{DraftsReport, HostExpertsReport, QuantizationReport};
use crate::devices::Machine;
use crate::util::units::{Bytes, Parameters, count};

#[derive(Clone, Debug, Serialize)]
pub struct PlanReport {
    pub mode: Mode,
    pub world_size: usize,
    /// How many groups run this plan.
    pub replicas: usize,
    pub reason: String,
    pub family: String,
    pub parameters: u64,
    pub dtype: DType,
    #[serde(flatten)]
    pub quantization: QuantizationReport,
    pub numerics: Numerics,
    pub context: usize,
    pub token_capacity: usize,
    /// Only for a text model under `invariant`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paging: Option<PagingReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drafts: Option<DraftsReport>,
    /// Its text is part of `reason`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_experts: Option<HostExpertsReport>,
    pub fingerprint: String,
    pub ranks: Vec<RankReport>,
    /// An image pipeline's parts, which its ranks' `layers` count. Its context is in pixels.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub units: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct PagingReport {
    pub page_tokens: usize,
    pub pages: usize,
    pub window_pages: usize,
    pub states: usize,
    pub window: Option<usize>,
    pub chunk_tokens: usize,
    pub prefix_cache: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct RankReport {
    pub rank: usize,
    /// A card's UUID, or `cpu`.
    pub device: String,
    pub layers: Range<usize>,
    /// Those of the first layer with attention.
    pub heads: Range<usize>,
    pub kv_heads: Range<usize>,
    pub weight_bytes: u64,
    pub memory_bytes: u64,
    pub memory_parts: MemoryParts,
    pub free_bytes: u64,
    /// Its experts in host memory, which are no part of the other sizes.
    pub host_bytes: u64,
}

impl PlanReport {
    pub fn new(plan: &Plan, model: &Description, machine: &Machine) -> Self {
        let weight_bytes = |rank| plan.weight_bytes(model, rank);
        let mut report = Self::of(plan, &model.family, model.parameters(), weight_bytes, machine);
        for (rank, rank_plan) in report.ranks.iter_mut().zip(&plan.ranks) {
            let shard = rank_plan.layer_shards[model.first_attention()].clone();
            (rank.heads, rank.kv_heads) = (shard.heads, shard.kv_heads);
        }
        let host_experts = HostExpertsReport::new(model, plan, machine.links);
        Self { quantization: QuantizationReport::new(model, plan), host_experts, ..report }
    }

    /// `drafter` is the one that the plan was offered.
    pub fn with_drafter(self, plan: &Plan, drafter: Option<&Description>) -> Self {
        Self { drafts: DraftsReport::new(plan, drafter), ..self }
    }

    pub fn of_pipeline(plan: &Plan, pipeline: &Pipeline, machine: &Machine) -> Self {
        let units = pipeline.units(plan.dtype, plan.context);
        let parameters = units.iter().map(|unit| unit.parameters).sum();
        let weight_bytes = |rank| pipeline.weight_bytes(plan, rank);
        let report = Self::of(plan, &pipeline.family, parameters, weight_bytes, machine);
        Self { units: units.into_iter().map(|unit| unit.name).collect(), ..report }
    }

    fn of(
        plan: &Plan,
        family: &str,
        parameters: u64,
        weight_bytes: impl Fn(usize) -> u64,
        machine: &Machine,
    ) -> Self {
        let ranks = plan.ranks.iter().enumerate().map(|(rank, rank_plan)| {
            let slot = &machine.slots[rank_plan.slot];
            RankReport {
                rank,
                device: slot.device.label().into(),
                layers: rank_plan.layers.clone(),
                heads: 0..0,
                kv_heads: 0..0,
                weight_bytes: weight_bytes(rank),
                memory_bytes: rank_plan.memory_bytes,
                memory_parts: rank_plan.memory_parts,
                free_bytes: slot.free_bytes,
                host_bytes: rank_plan.host_bytes,
            }
        });
        Self {
            mode: plan.mode,
            world_size: plan.world_size(),
            replicas: machine.replicas,
            reason: plan.reason.clone(),
            family: family.into(),
            parameters,
            dtype: plan.dtype,
            quantization: QuantizationReport::default(),
            numerics: plan.numerics,
            context: plan.context,
            token_capacity: plan.token_capacity,
            paging: plan.paging.map(PagingReport::new),
            drafts: DraftsReport::new(plan, None),
            host_experts: None,
            fingerprint: plan.fingerprint.clone(),
            ranks: ranks.collect(),
            units: Vec::new(),
        }
    }
}

impl PagingReport {
    fn new(Paging { blocks, window, chunk_tokens, prefix_cache, .. }: Paging) -> Self {
        Self {
            page_tokens: PAGE_TOKENS,
            pages: blocks[Pool::Pages],
            window_pages: blocks[Pool::WindowPages],
            states: blocks[Pool::States],
            window,
            chunk_tokens,
            prefix_cache,
        }
    }

    /// What each pool holds, in words.
    fn pools(&self) -> String {
        let window = self.window.unwrap_or_default();
        let (tokens, in_windows) = (self.pages * PAGE_TOKENS, self.window_pages * PAGE_TOKENS);
        let pools = [
            (tokens, "tokens".into()),
            (in_windows, format!("tokens in layers with a sliding window of {window}")),
            (self.states, "linear-attention states".into()),
        ];
        let pools = pools.iter().filter(|(size, _)| *size > 0);
        pools.map(|(size, unit)| format!("{size} {unit}")).collect::<Vec<_>>().join(", and ")
    }
}

/// A table's row: its cells, each with its column's heading.
type Row = Vec<(&'static str, String)>;

impl RankReport {
    fn shard_row(&self, units: &[String]) -> Row {
        let span = |range: &Range<usize>| match range.len() {
            1 => range.start.to_string(),
            _ => format!("{}-{}", range.start, range.end - 1),
        };
        // `GPU-` and a UUID's first group tell cards apart.
        let device = self.device.chars().take(12).collect();
        let mut cells = vec![("rank", self.rank.to_string()), ("device", device)];
        match units.get(self.layers.clone()) {
            Some([only]) => cells.push(("parts", only.clone())),
            Some([first, .., last]) => cells.push(("parts", format!("{first} to {last}"))),
            _ => cells.extend([
                ("layers", span(&self.layers)),
                ("heads", span(&self.heads)),
                ("KV heads", span(&self.kv_heads)),
            ]),
        }
        cells
    }

    /// A part that none of `all` ranks has gets no column.
    fn memory_row(&self, all: &[Self]) -> Row {
        let is_used = |part: usize| all.iter().any(|rank| rank.memory_parts.named()[part].1 > 0);
        let parts = self.memory_parts.named().into_iter().enumerate();
        let parts = parts.filter_map(|(index, part)| is_used(index).then_some(part));
        let sizes = parts.chain([("budget", self.memory_bytes), ("free", self.free_bytes)]);
        let has_host = all.iter().any(|rank| rank.host_bytes > 0);
        let cells =
            sizes.chain(has_host.then_some(("host", self.host_bytes))).map(|(heading, bytes)| {
                match bytes {
                    0 => (heading, "-".into()),
                    _ => (heading, Bytes(bytes).to_string()),
                }
            });
        [("rank", self.rank.to_string())].into_iter().chain(cells).collect()
    }
}

/// Ends without a newline.
impl fmt::Display for PlanReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (parameters, numerics) = (Parameters(self.parameters), self.numerics);
        writeln!(f, "model        {}, {parameters}, {}", self.family, self.dtype)?;
        write!(f, "{:12}", self.quantization)?;
        writeln!(f, "mode         {} on {}", self.mode, count(self.world_size, "rank"))?;
        writeln!(f, "reason       {}", self.reason)?;
        match (&self.paging, self.units.is_empty()) {
            (_, false) => writeln!(f, "images       up to {} pixels", self.context)?,
            (None, true) => {
                writeln!(f, "context      {} tokens", self.context)?;
                writeln!(f, "cache        {} tokens", self.token_capacity)?;
            }
            (Some(paging), true) => {
                let reuse = if paging.prefix_cache { "on" } else { "off" };
                let chunk = paging.chunk_tokens;
                writeln!(f, "context      {} tokens", self.context)?;
                writeln!(f, "cache        {}", paging.pools())?;
                writeln!(f, "prefill      chunks of {chunk} tokens; the prefix cache is {reuse}")?;
            }
        }
        if let Some(drafts) = &self.drafts {
            writeln!(f, "drafts       {drafts}")?;
        }
        writeln!(f, "numerics     {numerics}")?;
        writeln!(f, "fingerprint  {}", self.fingerprint)?;

        write_table(f, self.ranks.iter().map(|rank| rank.shard_row(&self.units)).collect())?;
        writeln!(f)?;
        write_table(f, self.ranks.iter().map(|rank| rank.memory_row(&self.ranks)).collect())
    }
}

/// Starts each line with a newline.
fn write_table(f: &mut fmt::Formatter<'_>, ranks: Vec<Row>) -> fmt::Result {
    let mut rows: Vec<Vec<&str>> = vec![ranks[0].iter().map(|cell| cell.0).collect()];
    rows.extend(ranks.iter().map(|cells| cells.iter().map(|cell| &*cell.1).collect()));
    let width = |column: usize| rows.iter().map(|row| row[column].len()).fold(0, Ord::max);
    for row in &rows {
        let cell = |(column, cell): (usize, &&str)| format!("{cell:>0$}", width(column));
        let cells: Vec<_> = row.iter().enumerate().map(cell).collect();
        write!(f, "\n{}", cells.join("  "))?;
    }
    Ok(())
}
