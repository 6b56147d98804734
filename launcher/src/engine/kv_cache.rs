//! KV cache accounting: how much of a group's cache a job takes. All sizes are in tokens.

use crynux_protocol::job::Job;
use crynux_protocol::plan::{KvCache, Plan};
use crynux_protocol::step::PAGE_TOKENS;

#[derive(Clone, Copy, Debug)]
pub struct KvCacheBudget {
    pub layout: KvCache,
    pub token_capacity: usize,
}

impl From<&Plan> for KvCacheBudget {
    fn from(plan: &Plan) -> Self {
        Self { layout: plan.kv_cache(), token_capacity: plan.token_capacity }
    }
}

impl KvCacheBudget {
    /// The cache's size, rounded up to whole pages as the planner budgets it.
    pub fn total_tokens(&self) -> usize {
        self.layout.allocated(self.token_capacity)
    }

    /// How much of the cache a job holds once it has run this many steps, its prefill included.
    pub fn used_tokens(&self, job: &Job, steps: usize) -> usize {
        match self.layout {
            KvCache::Contiguous => job.rows * job.cached_positions(),
            KvCache::Paged => {
                let positions = job.prompt.len() + steps.min(job.max_new_tokens) - 1;
                let shared_pages = job.prompt.len() / PAGE_TOKENS;
                let pages_per_row = positions.div_ceil(PAGE_TOKENS) - shared_pages;
                (shared_pages + job.rows * pages_per_row) * PAGE_TOKENS
            }
        }
    }

    /// The most positions that each row of a job could reach, if it had the cache to itself.
    pub fn max_sequence_length(&self, job: &Job) -> usize {
        let page_tokens = self.layout.page_tokens();
        let pages = self.token_capacity / page_tokens;
        let shared_pages = match self.layout {
            KvCache::Contiguous => 0,
            KvCache::Paged => pages.min(job.prompt.len() / page_tokens),
        };
        (shared_pages + (pages - shared_pages) / job.rows) * page_tokens
    }

    /// The tokens that a job needs, if it cannot finish even with the cache to itself.
    pub fn over_capacity(&self, job: &Job) -> Option<usize> {
        let needed = self.used_tokens(job, job.max_new_tokens);
        (needed > self.total_tokens() || job.cached_positions() > self.token_capacity)
            .then_some(needed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_max_sequence_length_fits_and_one_more_token_does_not() {
        for layout in [KvCache::Contiguous, KvCache::Paged] {
            let budget = KvCacheBudget { layout, token_capacity: 64 * PAGE_TOKENS };
            for (rows, prompt) in [(1, 1), (3, 100), (8, 500)] {
                let mut job = Job { rows, ..Job::greedy(vec![0; prompt], 1) };
                job.max_new_tokens = budget.max_sequence_length(&job) - prompt + 1;
                assert_eq!(budget.over_capacity(&job), None);
                job.max_new_tokens += 1;
                assert!(budget.over_capacity(&job).is_some());
            }
        }
    }
}
