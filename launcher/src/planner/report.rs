//! A plan as text and as JSON.

use std::fmt;
use std::ops::Range;

use crynux_protocol::description::{DType, Description};
use crynux_protocol::diffusion::Pipeline;
use crynux_protocol::plan::{Mode, Numerics, Plan};
use serde::Serialize;

use crate::devices::Machine;
use crate::util::units::{Bytes, count};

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
    pub numerics: Numerics,
    pub context: usize,
    pub token_capacity: usize,
    pub fingerprint: String,
    pub ranks: Vec<RankReport>,
    /// An image pipeline's parts, which its ranks' `layers` count. Its context is in pixels.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub units: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct RankReport {
    pub rank: usize,
    /// A card's UUID, or `cpu`.
    pub device: String,
    pub layers: Range<usize>,
    pub heads: Range<usize>,
    pub kv_heads: Range<usize>,
    pub weight_bytes: u64,
    pub memory_bytes: u64,
    pub free_bytes: u64,
}

impl PlanReport {
    pub fn new(plan: &Plan, model: &Description, machine: &Machine) -> Self {
        let weight_bytes = |rank| plan.weight_bytes(model, rank);
        Self::of(plan, &model.family, model.parameters(), weight_bytes, machine)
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
                heads: rank_plan.heads.clone(),
                kv_heads: rank_plan.kv_heads.clone(),
                weight_bytes: weight_bytes(rank),
                memory_bytes: rank_plan.memory_bytes,
                free_bytes: slot.free_bytes,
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
            numerics: plan.numerics,
            context: plan.context,
            token_capacity: plan.token_capacity,
            fingerprint: plan.fingerprint.clone(),
            ranks: ranks.collect(),
            units: Vec::new(),
        }
    }
}

impl RankReport {
    /// The rank's table cells, each with its column's heading.
    fn cells(&self, units: &[String]) -> Vec<(&'static str, String)> {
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
        cells.extend([
            ("weights", Bytes(self.weight_bytes).to_string()),
            ("budget", Bytes(self.memory_bytes).to_string()),
            ("free", Bytes(self.free_bytes).to_string()),
        ]);
        cells
    }
}

/// Ends without a newline.
impl fmt::Display for PlanReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parameters = match self.parameters as f64 {
            number @ 1e9.. => format!("{:.2} billion", number / 1e9),
            number @ 1e6.. => format!("{:.0} million", number / 1e6),
            number => number.to_string(),
        };
        let numerics = self.numerics;
        writeln!(f, "model        {}, {parameters} parameters, {}", self.family, self.dtype)?;
        writeln!(f, "mode         {} on {}", self.mode, count(self.world_size, "rank"))?;
        writeln!(f, "reason       {}", self.reason)?;
        let Self { context, token_capacity, .. } = self;
        match self.units.is_empty() {
            true => writeln!(f, "context      {context} tokens; the cache holds {token_capacity}")?,
            false => writeln!(f, "images       up to {context} pixels")?,
        }
        writeln!(f, "numerics     {numerics}")?;
        writeln!(f, "fingerprint  {}", self.fingerprint)?;

        let ranks: Vec<_> = self.ranks.iter().map(|rank| rank.cells(&self.units)).collect();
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
}
