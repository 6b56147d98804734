//! The limits that a plan sets on the text scheduler: batch size, steps in flight and memory.

use crynux_protocol::plan::{Batching, Plan};
use crynux_protocol::step::BATCH_ROWS;

use crate::engine::kv_cache::KvCacheBudget;

/// A single stage keeps its tokens on the device, so a second step can queue behind the first.
const SINGLE_STAGE_STEPS_IN_FLIGHT: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct SchedulerLimits {
    pub kv_cache: KvCacheBudget,
    pub batching: Batching,
    /// The number of pipeline stages: how many ranks a step passes through in turn.
    pub stages: usize,
    /// How many rows have memory for their linear-attention state, in a model that has any.
    pub row_capacity: Option<usize>,
}

impl From<&Plan> for SchedulerLimits {
    fn from(plan: &Plan) -> Self {
        Self {
            kv_cache: plan.into(),
            batching: plan.batching(),
            stages: if plan.is_pipelined() { plan.world_size() } else { 1 },
            row_capacity: plan.row_capacity,
        }
    }
}

impl SchedulerLimits {
    pub fn is_pipelined(&self) -> bool {
        self.stages > 1
    }

    /// How many prefill and decode steps may be in flight. Releases do not count.
    pub fn max_steps_in_flight(&self) -> usize {
        match self.batching {
            _ if !self.is_pipelined() => SINGLE_STAGE_STEPS_IN_FLIGHT,
            Batching::PerTask => usize::MAX,
            // With one step for each stage, tasks gather into batches while they wait.
            Batching::Continuous => self.stages,
        }
    }

    /// The batch size, in rows, past which a decode step takes no further task.
    pub fn batch_rows(&self, running_rows: usize) -> usize {
        match self.batching {
            Batching::PerTask => 1,
            Batching::Continuous => running_rows.div_ceil(self.stages).min(BATCH_ROWS),
        }
    }
}
