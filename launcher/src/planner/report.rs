//! A plan for people and for scripts.

use std::fmt;
use std::ops::Range;

use crynux_protocol::description::{DType, Description};
use crynux_protocol::message::Device;
use crynux_protocol::plan::{Mode, Numerics, Plan};
use serde::Serialize;

use crate::devices::Machine;
use crate::units::{Bytes, count};

#[derive(Clone, Debug, Serialize)]
pub struct PlanReport {
    pub mode: Mode,
    pub world_size: usize,
    pub reason: String,
    pub family: String,
    pub parameters: u64,
    pub dtype: DType,
    pub numerics: Numerics,
    pub context: usize,
    pub token_capacity: usize,
    pub fingerprint: String,
    pub ranks: Vec<RankReport>,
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
        let ranks = plan.ranks.iter().enumerate().map(|(rank, share)| {
            let slot = &machine.slots[share.slot];
            RankReport {
                rank,
                device: match &slot.device {
                    Device::Cpu { .. } => "cpu".into(),
                    Device::Cuda { uuid } => uuid.clone(),
                },
                layers: share.layers.clone(),
                heads: share.heads.clone(),
                kv_heads: share.kv_heads.clone(),
                weight_bytes: plan.weight_bytes(model, rank),
                memory_bytes: share.memory_bytes,
                free_bytes: slot.free_bytes,
            }
        });
        Self {
            mode: plan.mode,
            world_size: plan.world_size(),
            reason: plan.reason.clone(),
            family: model.family.clone(),
            parameters: model.parameters(),
            dtype: plan.dtype,
            numerics: plan.numerics,
            context: plan.context,
            token_capacity: plan.token_capacity,
            fingerprint: plan.fingerprint.clone(),
            ranks: ranks.collect(),
        }
    }
}

const HEADINGS: [&str; 8] =
    ["rank", "device", "layers", "heads", "KV heads", "weights", "budget", "free"];

impl RankReport {
    fn cells(&self) -> [String; HEADINGS.len()] {
        let span = |range: &Range<usize>| match range.len() {
            1 => range.start.to_string(),
            _ => format!("{}-{}", range.start, range.end - 1),
        };
        [
            self.rank.to_string(),
            // `GPU-` and a UUID's first group tell cards apart.
            self.device.chars().take(12).collect(),
            span(&self.layers),
            span(&self.heads),
            span(&self.kv_heads),
            Bytes(self.weight_bytes).to_string(),
            Bytes(self.memory_bytes).to_string(),
            Bytes(self.free_bytes).to_string(),
        ]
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
        writeln!(
            f,
            "context      {} tokens; the cache holds {}",
            self.context, self.token_capacity
        )?;
        writeln!(f, "numerics     {numerics}")?;
        writeln!(f, "fingerprint  {}", self.fingerprint)?;

        let mut rows = vec![HEADINGS.map(String::from)];
        rows.extend(self.ranks.iter().map(RankReport::cells));
        let widths: [usize; HEADINGS.len()] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].len()).fold(0, Ord::max)
        });
        for row in &rows {
            let cells: Vec<_> =
                row.iter().zip(widths).map(|(cell, width)| format!("{cell:>width$}")).collect();
            write!(f, "\n{}", cells.join("  "))?;
        }
        Ok(())
    }
}
