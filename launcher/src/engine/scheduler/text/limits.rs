//! What a plan allows of steps and of the cache.

use crynux_protocol::job::Job;
use crynux_protocol::plan::{Batching, KvCache, Plan};
use crynux_protocol::step::{BATCH_ROWS, PAGE_TOKENS};

/// A single stage keeps its tokens on the device, so a second step can wait behind the first.
const STEPS_AHEAD: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct SchedulerLimits {
    pub kv_cache: KvCache,
    pub batching: Batching,
    /// How many ranks a step passes in turn.
    pub stages: usize,
    pub token_capacity: usize,
    pub row_capacity: Option<usize>,
}

impl From<&Plan> for SchedulerLimits {
    fn from(plan: &Plan) -> Self {
        let stages = if plan.is_pipelined() { plan.world_size() } else { 1 };
        let Plan { token_capacity, row_capacity, .. } = *plan;
        Self {
            kv_cache: plan.kv_cache(),
            batching: plan.batching(),
            stages,
            token_capacity,
            row_capacity,
        }
    }
}

impl SchedulerLimits {
    pub fn is_pipelined(&self) -> bool {
        self.stages > 1
    }

    /// How many steps that compute may be in flight.
    pub fn depth(&self) -> usize {
        match self.batching {
            _ if !self.is_pipelined() => STEPS_AHEAD,
            Batching::PerTask => usize::MAX,
            // Tasks gather into batches while they wait for a place.
            Batching::Continuous => self.stages,
        }
    }

    /// The rows past which a step takes no further task, when this many are running.
    pub fn batch_rows(&self, running_rows: usize) -> usize {
        match self.batching {
            Batching::PerTask => 1,
            Batching::Continuous => running_rows.div_ceil(self.stages).min(BATCH_ROWS),
        }
    }

    /// The cache is handed out this many positions at a time.
    pub fn page_tokens(&self) -> usize {
        self.kv_cache.page_tokens()
    }

    /// The cache's size. The planner budgets whole pages.
    pub fn capacity(&self) -> usize {
        self.kv_cache.allocated(self.token_capacity)
    }

    /// How much of the cache a job holds once it has run this many steps, its prefill included.
    pub fn held(&self, job: &Job, steps: usize) -> usize {
        match self.kv_cache {
            KvCache::Contiguous => job.rows * job.cached_positions(),
            KvCache::Paged => {
                let positions = job.prompt.len() + steps.min(job.max_new_tokens) - 1;
                let shared = job.prompt.len() / PAGE_TOKENS;
                (shared + job.rows * (positions.div_ceil(PAGE_TOKENS) - shared)) * PAGE_TOKENS
            }
        }
    }

    /// The most positions that each row of a job could reach, if it had the cache to itself.
    pub fn room(&self, job: &Job) -> usize {
        let page = self.page_tokens();
        let pages = self.token_capacity / page;
        let shared = match self.kv_cache {
            KvCache::Contiguous => 0,
            KvCache::Paged => pages.min(job.prompt.len() / page),
        };
        (shared + (pages - shared) / job.rows) * page
    }

    /// What a job would need, if it cannot finish even alone.
    pub fn excess(&self, job: &Job) -> Option<usize> {
        let needed = self.held(job, job.max_new_tokens);
        (needed > self.capacity() || job.cached_positions() > self.token_capacity).then_some(needed)
    }
}
