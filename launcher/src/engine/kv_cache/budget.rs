//! How much of a group's cache a job takes.

use crynux_protocol::job::Job;
use crynux_protocol::plan::{Paging, PerPool, Plan, Pool};
use crynux_protocol::step::PAGE_TOKENS;

use crate::engine::EngineError;
use crate::util::search::largest;

#[derive(Clone, Copy, Debug)]
pub enum KvCacheBudget {
    /// A task reserves all the tokens that it may reach.
    Contiguous {
        tokens: usize,
    },
    Paged(Paging),
}

impl From<&Plan> for KvCacheBudget {
    fn from(plan: &Plan) -> Self {
        plan.paging.map_or(Self::Contiguous { tokens: plan.token_capacity }, Self::Paged)
    }
}

impl KvCacheBudget {
    /// Fails unless this many such jobs fit together, with each row this many positions long.
    pub fn check(&self, job: &Job, positions: usize, jobs: usize) -> Result<(), EngineError> {
        let paging = match *self {
            Self::Contiguous { tokens: capacity } => {
                let tokens = jobs.saturating_mul(job.rows).saturating_mul(positions);
                let fits = tokens <= capacity;
                return fits.then_some(()).ok_or(EngineError::OverCapacity { tokens, capacity });
            }
            Self::Paged(paging) => paging,
        };
        let peak = peak_blocks(&paging, job, positions);
        Pool::ALL.into_iter().try_for_each(|pool| {
            match (jobs.saturating_mul(peak[pool]), paging.blocks[pool]) {
                (needed, capacity) if needed <= capacity => Ok(()),
                (rows, capacity) if pool == Pool::States => {
                    Err(EngineError::TooManyStates { rows, capacity })
                }
                (pages, capacity) => Err(EngineError::OverCapacity {
                    tokens: pages.saturating_mul(PAGE_TOKENS),
                    capacity: capacity * PAGE_TOKENS,
                }),
            }
        })
    }

    /// The most positions, up to `limit`, that each row of a job reaches with the cache to itself.
    pub fn max_sequence_length(&self, job: &Job, limit: usize) -> Result<usize, EngineError> {
        self.check(job, job.prompt.len(), 1)?;
        Ok(largest(job.prompt.len(), limit, |positions| self.check(job, positions, 1).is_ok()))
    }
}

/// The most blocks that a job holds at once, until each row has this many positions.
pub(super) fn peak_blocks(paging: &Paging, job: &Job, positions: usize) -> PerPool<usize> {
    let shared = job.prompt.len() / PAGE_TOKENS;
    let own = positions.div_ceil(PAGE_TOKENS) - shared;
    let pages = job.rows.saturating_mul(own).saturating_add(shared);
    let windows = job.rows.saturating_mul(paging.window_pages_per_row());
    let in_prefill = paging.window_pages_in_prefill().min(job.prompt.len().div_ceil(PAGE_TOKENS));
    PerPool::from_fn(|pool| match pool {
        _ if paging.blocks[pool] == 0 => 0,
        Pool::Pages => pages,
        Pool::WindowPages => pages.min(windows.max(in_prefill)),
        Pool::States => job.rows,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paged(blocks: [usize; 3], window: Option<usize>) -> KvCacheBudget {
        let blocks = PerPool(blocks);
        let dtype = Default::default();
        KvCacheBudget::Paged(Paging {
            dtype,
            blocks,
            window,
            chunk_tokens: 128,
            prefix_cache: true,
        })
    }

    fn longest(budget: KvCacheBudget, rows: usize, prompt: usize) -> Result<usize, EngineError> {
        budget.max_sequence_length(&Job { rows, ..Job::greedy(vec![0; prompt], 1) }, 10_000)
    }

    #[test]
    fn rows_share_the_full_pages_of_their_prompt_only_in_a_paged_cache() {
        assert_eq!(longest(KvCacheBudget::Contiguous { tokens: 4096 }, 8, 500), Ok(512));
        assert_eq!(longest(paged([64, 0, 0], None), 8, 500), Ok((7 + 7) * PAGE_TOKENS));
        assert_eq!(
            longest(paged([8, 0, 0], None), 2, 500),
            Err(EngineError::OverCapacity { tokens: 9 * PAGE_TOKENS, capacity: 512 })
        );
    }

    #[test]
    fn a_sliding_window_limits_the_rows_and_not_the_length() {
        assert_eq!(longest(paged([0, 8, 0], Some(100)), 2, 500), Ok(10_000));
        assert_eq!(longest(paged([0, 8, 0], Some(100)), 3, 100), Ok(3 * PAGE_TOKENS));
    }

    #[test]
    fn a_short_prompt_needs_no_window_pages_for_a_whole_chunk() {
        let KvCacheBudget::Paged(paging) = paged([0, 8, 0], Some(100)) else { unreachable!() };
        let budget = KvCacheBudget::Paged(Paging { chunk_tokens: 512, ..paging });
        assert_eq!(longest(budget, 2, 58), Ok(10_000));
    }

    #[test]
    fn every_row_needs_a_state() {
        assert_eq!(longest(paged([999, 0, 4], None), 4, 1), Ok(10_000));
        let error = EngineError::TooManyStates { rows: 5, capacity: 4 };
        assert_eq!(longest(paged([999, 0, 4], None), 5, 1), Err(error));
    }
}
