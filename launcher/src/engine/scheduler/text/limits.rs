//! The limits that a plan sets on the text scheduler: tasks, batch size, steps in flight and memory.

use crynux_protocol::draft::{DrafterKind, Speculation};
use crynux_protocol::plan::Plan;
use crynux_protocol::step::{BATCH_ROWS, MAX_RUNNING_TASKS};

use crate::engine::kv_cache::KvCacheBudget;

/// A single stage keeps its tokens on the device, so a second step can queue behind the first.
const SINGLE_STAGE_STEPS_IN_FLIGHT: usize = 2;
/// Tasks that are not batched only take turns, so more of them would gain nothing.
const MAX_UNBATCHED_TASKS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct SchedulerLimits {
    pub kv_cache: KvCacheBudget,
    /// The number of pipeline stages: how many ranks a step passes through in turn.
    pub stages: usize,
    /// See [`Plan::row_capacity`].
    pub row_capacity: Option<usize>,
    pub speculation: Speculation,
    pub drafter: Option<DrafterKind>,
}

impl From<&Plan> for SchedulerLimits {
    fn from(plan: &Plan) -> Self {
        Self {
            kv_cache: plan.into(),
            stages: if plan.is_pipelined() { plan.world_size() } else { 1 },
            row_capacity: plan.row_capacity,
            speculation: plan.speculation,
            drafter: plan.drafter_kind(),
        }
    }
}

impl SchedulerLimits {
    pub fn is_pipelined(&self) -> bool {
        self.stages > 1
    }

    /// Whether tasks share decode steps. Under `reference` a batch would change their results.
    fn is_batched(&self) -> bool {
        matches!(self.kv_cache, KvCacheBudget::Paged(_))
    }

    /// The most tasks that one group runs at once.
    pub fn max_tasks(&self) -> usize {
        if self.is_batched() { MAX_RUNNING_TASKS } else { MAX_UNBATCHED_TASKS }
    }

    /// How many steps that run the model may be in flight.
    pub fn max_steps_in_flight(&self) -> usize {
        match (self.is_pipelined(), self.is_batched()) {
            (false, _) => SINGLE_STAGE_STEPS_IN_FLIGHT,
            // With one step for each stage, tasks gather into batches while they wait.
            (true, true) => self.stages,
            (true, false) => usize::MAX,
        }
    }

    /// The batch size, in rows, past which a decode step takes no further task.
    pub fn batch_rows(&self, running_rows: usize) -> usize {
        if self.is_batched() { running_rows.div_ceil(self.stages).min(BATCH_ROWS) } else { 1 }
    }
}
