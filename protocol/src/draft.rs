//! Speculative decoding: the models that draft tokens on the ranks, and the step that runs them.
//!
//! Drafts return to the launcher, which has them checked in a [`crate::span::SpanKind::Verify`]
//! span. So nothing here changes an answer.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};

use crate::description::Description;
use crate::job::Token;
use crate::message::LoadRequest;
use crate::plan::{Mode, Paging, Plan, RankPlan};
use crate::span::NewBlocks;
use crate::step::{BATCH_ROWS, TaskId};
use crate::weights::Weights;

/// The most drafts that one span checks.
pub const MAX_DRAFTS: usize = 15;
/// The most tasks for which one step drafts tokens.
pub const MAX_DRAFTING_TASKS: usize = 16;
/// With linear attention, a rank keeps a span with drafts until its task's next span. Over all tasks
/// these have at most this many positions.
pub const MAX_UNCONFIRMED_POSITIONS: usize = BATCH_ROWS;
/// A rank keeps the hidden states of this many of a task's positions for a prediction head.
pub const KEPT_HIDDEN_STATES: usize = BATCH_ROWS;

/// How many drafts a task's pass checks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Speculation {
    #[default]
    Off,
    /// As many as are expected to save time.
    Auto,
    /// This many wherever there are that many, whatever it costs.
    Fixed(usize),
}

impl Speculation {
    /// For reports.
    pub fn serialize_as_text<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// As `--speculate` spells it.
impl fmt::Display for Speculation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => f.write_str("off"),
            Self::Auto => f.write_str("auto"),
            Self::Fixed(drafts) => drafts.fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DrafterKind {
    /// Another model with the same tokens. Its vocabulary may be padded to another size.
    Model,
    /// See [`Description::is_prediction_head`].
    PredictionHead,
}

/// A model that drafts for another. It runs in that one's dtype.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drafter {
    pub description: Description,
    pub weights: Weights,
}

/// A rank's part of the drafter. Every rank that samples has one, with all the layers: either the
/// whole drafter, or a tensor-parallel shard. A prediction head is split as its model is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DrafterShard {
    pub kind: DrafterKind,
    pub plan: RankPlan,
}

/// Has the drafter catch up with a task of one row, and then draft.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DraftRequest {
    pub task: TaskId,
    /// The position of the first of `tokens`.
    pub first: usize,
    /// The generated tokens that the drafter has not had. It runs a prompt with the model.
    pub tokens: Vec<Token>,
    /// How many tokens to draft. Unless it is 0, the task gets one output, which has at most these.
    pub count: usize,
    /// As in a span, which does not name them again.
    pub new_blocks: Vec<NewBlocks>,
}

impl Paging {
    /// A drafter has memory of its own under the model's block ids, and so shares the prefix cache.
    /// It may lag behind a sliding window, so all its keys and values are in `Pool::Pages`.
    pub fn of_drafter(self) -> Self {
        Self { window: None, ..self }
    }
}

impl Plan {
    pub fn drafter_kind(&self) -> Option<DrafterKind> {
        self.ranks.iter().find_map(|rank| Some(rank.drafter.as_ref()?.kind))
    }
}

impl LoadRequest {
    /// What loads this rank's part of the drafter as a model of its own, if it has one.
    pub fn of_drafter(&self) -> Option<Self> {
        let Drafter { description, weights } = self.drafter.clone()?;
        let own = &self.plan.ranks[self.rank].drafter.as_ref()?.plan;
        let shards = self.plan.ranks.iter().filter_map(|rank| Some(rank.drafter.clone()?.plan));
        let (ranks, rank) = match own.layer_shards == RankPlan::whole(&description).layer_shards {
            true => (vec![own.clone()], 0),
            false => (shards.collect(), self.rank),
        };
        let (mode, paging) = (Mode::TensorParallel, self.plan.paging.map(Paging::of_drafter));
        let plan = Plan { mode, ranks, paging, ..self.plan.clone() };
        Some(Self { load_id: self.load_id, description, weights, plan, rank, drafter: None })
    }
}
