//! Where a plan's drafts come from, as text and as JSON.

use std::fmt;

use crynux_protocol::description::Description;
use crynux_protocol::draft::{DrafterKind, Speculation};
use crynux_protocol::plan::Plan;
use serde::Serialize;

use crate::util::units::{Bytes, Parameters};

#[derive(Clone, Debug, Serialize)]
pub struct DraftsReport {
    #[serde(serialize_with = "Speculation::serialize_as_text")]
    pub speculate: Speculation,
    /// Besides look-up in a task's own text.
    pub drafter: Option<DrafterReport>,
}

/// Its bytes are over all ranks, whose own figures include them.
#[derive(Clone, Debug, Serialize)]
pub struct DrafterReport {
    pub kind: DrafterKind,
    pub family: String,
    pub parameters: u64,
    /// Whether ranks hold shards of it, or each that samples holds all of it.
    pub is_split: bool,
    pub weight_bytes: u64,
    pub memory_bytes: u64,
}

impl DraftsReport {
    /// `None` for a plan that could not speculate. `drafter` is the one that it was offered.
    pub fn new(plan: &Plan, drafter: Option<&Description>) -> Option<Self> {
        let shards = || plan.ranks.iter().filter_map(|rank| Some(&rank.drafter.as_ref()?.plan));
        let drafter = plan.drafter_kind().zip(drafter).map(|(kind, drafter)| DrafterReport {
            kind,
            family: drafter.family.clone(),
            parameters: drafter.parameters(),
            is_split: shards().any(|shard| shard.hidden.len() < drafter.hidden),
            weight_bytes: shards().map(|shard| shard.memory_parts.weights).sum(),
            memory_bytes: shards().map(|shard| shard.memory_bytes).sum(),
        });
        plan.paging.map(|_| Self { speculate: plan.speculation, drafter })
    }
}

/// What follows the word `drafts`.
impl fmt::Display for DraftsReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.speculate {
            Speculation::Off => return f.write_str("off"),
            Speculation::Auto if self.drafter.is_some() => f.write_str("from look-up and ")?,
            Speculation::Auto => f.write_str("from ")?,
            Speculation::Fixed(drafts) => write!(f, "{drafts} a pass, from ")?,
        }
        let Some(drafter) = &self.drafter else { return f.write_str("look-up") };
        match drafter.kind {
            DrafterKind::PredictionHead => f.write_str("the prediction head")?,
            DrafterKind::Model => write!(f, "the {} draft model", drafter.family)?,
        }
        let (weights, memory) = (Bytes(drafter.weight_bytes), Bytes(drafter.memory_bytes));
        write!(f, " ({}, {weights} of weights, {memory} in all)", Parameters(drafter.parameters))
    }
}
