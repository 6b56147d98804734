//! The block manager: it admits tasks, gives their spans blocks, and keeps the prefix cache.
//!
//! Ranks run steps in the order in which they are scheduled. So a block can be shared as soon as
//! the span that fills it is scheduled, and reused as soon as the last span that reads it is.

use std::collections::{BTreeMap, VecDeque};

use crynux_protocol::job::Job;
use crynux_protocol::plan::{Paging, PerPool, Pool};
use crynux_protocol::span::{BlockCopy, NewBlocks};
use crynux_protocol::step::{PAGE_TOKENS, TaskId};

use super::allocation::Allocation;
use super::budget::peak_blocks;
use super::pool::BlockPool;
use super::prefix::{PrefixKey, PrefixKeys, common_pages};
use super::tables::Tables;

/// The state of the pool that holds keys and values longest, in tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheUsage {
    pub capacity: usize,
    /// What running tasks hold.
    pub in_use: usize,
    /// What only the prefix cache holds.
    pub evictable: usize,
}

impl CacheUsage {
    pub fn plus(self, other: Self) -> Self {
        Self {
            capacity: self.capacity + other.capacity,
            in_use: self.in_use + other.in_use,
            evictable: self.evictable + other.evictable,
        }
    }
}

pub struct BlockManager {
    paging: Paging,
    pools: PerPool<BlockPool>,
    tasks: BTreeMap<TaskId, Allocation>,
    /// Copies that must run before any span that is scheduled later.
    copies: Vec<BlockCopy>,
}

impl BlockManager {
    pub fn new(paging: Paging) -> Self {
        let pools = PerPool::from_fn(|pool| BlockPool::new(paging.blocks[pool]));
        Self { paging, pools, tasks: BTreeMap::new(), copies: Vec::new() }
    }

    pub fn paging(&self) -> &Paging {
        &self.paging
    }

    pub fn usage(&self) -> CacheUsage {
        let pool = if self.has(Pool::Pages) { Pool::Pages } else { Pool::WindowPages };
        CacheUsage {
            capacity: self.paging.blocks[pool] * PAGE_TOKENS,
            in_use: self.pools[pool].in_use() * PAGE_TOKENS,
            evictable: self.pools[pool].evictable() * PAGE_TOKENS,
        }
    }

    /// Whether no block is in use or cached.
    pub fn is_empty(&self) -> bool {
        self.pools.0.iter().all(|pool| pool.in_use() + pool.evictable() == 0)
    }

    #[cfg(test)]
    pub fn is_unused(&self) -> bool {
        self.tasks.is_empty() && self.pools.0.iter().all(|pool| pool.in_use() == 0)
    }

    /// The first of a task's positions that has not been scheduled.
    pub fn position(&self, id: TaskId) -> usize {
        self.tasks[&id].position
    }

    /// How many of a prompt's tokens [`Self::admit`] would find now.
    pub fn cached_tokens(&self, job: &Job, keys: &PrefixKeys) -> usize {
        self.longest_hit(reusable(job, keys)).1 * PAGE_TOKENS
    }

    /// The task that has yet to compute the longest prefix of this prompt, and that prefix's pages.
    pub fn upcoming_prefix(&self, job: &Job, keys: &PrefixKeys) -> Option<(TaskId, usize)> {
        let prefilling = self.tasks.iter().filter(|(_, task)| task.position < task.prompt_tokens);
        let upcoming = prefilling.filter_map(|(&id, task)| {
            let pages = common_pages(task.keys.pages(), reusable(job, keys));
            (pages * PAGE_TOKENS > task.position).then_some((id, pages))
        });
        upcoming.max_by_key(|&(_, pages)| pages)
    }

    /// Has a task leave a checkpoint after this many pages, where another prompt parts from it.
    pub fn add_branch(&mut self, id: TaskId, pages: usize) {
        self.tasks.entry(id).and_modify(|task| _ = task.branches.insert(pages));
    }

    /// The position of the next such checkpoint, which another task may be waiting for.
    pub fn next_branch(&self, id: TaskId) -> Option<usize> {
        let Allocation { branches, position, .. } = &self.tasks[&id];
        branches.range(position / PAGE_TOKENS + 1..).next().map(|pages| pages * PAGE_TOKENS)
    }

    /// Admits a task if there is room for `positions` of each row, beside what other tasks were
    /// promised. Returns how many of its prompt's tokens are cached.
    pub fn admit(
        &mut self,
        id: TaskId,
        job: &Job,
        keys: PrefixKeys,
        positions: usize,
    ) -> Option<usize> {
        let candidates = reusable(job, &keys);
        let (matched, hit) = self.longest_hit(candidates);
        let (hit_keys, position) = (&candidates[..hit], hit * PAGE_TOKENS);
        let promised_blocks = peak_blocks(&self.paging, job, positions);
        let mut needed = promised_blocks;
        let pages = &self.pools[Pool::Pages];
        let hit_pages = hit_keys.iter().filter_map(|key| pages.find(key));
        needed[Pool::Pages] -= hit_pages.filter(|&page| pages.is_in_use(page)).count();
        if Pool::ALL.into_iter().any(|pool| needed[pool] > self.unpromised(pool)) {
            return None;
        }

        // Where an earlier prompt only ended, this is its chat's next turn. And one page is not
        // worth a pass of its own.
        let last_match = candidates[..matched].last().and_then(|key| pages.find(key));
        let has_parted = last_match.is_some_and(|page| !pages.hints(page).ends_a_prompt);
        let branch = (has_parted && matched > hit + 1).then_some(matched);
        let (shared, restored) = (job.prompt.len() / PAGE_TOKENS, hit_keys.last().copied());
        let tables = PerPool::from_fn(|pool| match pool {
            _ if !self.has(pool) => Tables::new(0, VecDeque::new(), 0),
            Pool::States => self.restore_state(id, restored),
            Pool::Pages | Pool::WindowPages => {
                let first = self.paging.first_visible_page(pool, position);
                let pool = &mut self.pools[pool];
                let blocks =
                    VecDeque::from_iter(hit_keys[first..].iter().flat_map(|it| pool.find(it)));
                blocks.iter().for_each(|&block| pool.share(block));
                Tables::new(first, blocks, shared)
            }
        });
        let allocation = Allocation {
            branches: branch.into_iter().collect(),
            restored,
            keys,
            prompt_tokens: job.prompt.len(),
            rows: job.rows,
            position,
            promised_positions: positions,
            promised_blocks,
            tables,
        };
        self.tasks.insert(id, allocation);
        Some(position)
    }

    /// Where the next chunk of a prompt must end at the latest, for a snapshot of the state there.
    pub fn chunk_limit(&self, id: TaskId) -> usize {
        let task = &self.tasks[&id];
        let next =
            task.checkpoint_after(task.position / PAGE_TOKENS).filter(|_| self.has(Pool::States));
        next.map_or(task.prompt_tokens, |pages| pages * PAGE_TOKENS)
    }

    /// Whether drafts may run on into a new page, without taking one that another task needs next.
    pub fn has_a_page_for_every_row(&self) -> bool {
        let rows = self.tasks.values().map(|task| task.rows).sum();
        let mut pools = [Pool::Pages, Pool::WindowPages].into_iter();
        pools.all(|pool| !self.has(pool) || self.unpromised(pool) >= rows)
    }

    /// Gives a task the blocks for its positions up to `end`, or nothing if there are too few.
    /// [`Self::take_copies`] must run before its span, and [`Self::advance`] follow the whole step.
    pub fn extend(&mut self, id: TaskId, end: usize) -> Option<Vec<NewBlocks>> {
        let (paging, task) = (&self.paging, self.tasks.get_mut(&id)?);
        let rows = if end > task.prompt_tokens { task.rows } else { 1 };
        let entries = |pool| if pool == Pool::States { 1 } else { end.div_ceil(PAGE_TOKENS) };
        let pools = Pool::ALL.into_iter().filter(|&pool| paging.blocks[pool] > 0);
        let lacks =
            |pool| task.tables[pool].missing(rows, entries(pool)) > self.pools[pool].available();
        if pools.clone().any(lacks) {
            return None;
        }
        let mut new_blocks = Vec::new();
        for pool in pools {
            let tables = &mut task.tables[pool];
            let copies = tables.grow(&mut self.pools[pool], rows, entries(pool));
            self.copies.extend(copies.into_iter().map(|[from, to]| BlockCopy {
                task: id,
                pool,
                from,
                to,
            }));
            let unsent = tables.take_unsent();
            new_blocks.extend(unsent.map(|(row, first, blocks)| NewBlocks {
                row,
                pool,
                first,
                blocks,
            }));
        }
        Some(new_blocks)
    }

    /// Records that a task's positions up to `end` are scheduled, which must not include a draft's.
    /// What its prompt has filled joins the prefix cache, and the pages behind its window are released.
    pub fn advance(&mut self, id: TaskId, end: usize) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        // A chunk starts on a page, so the next repeats a page that this one leaves unfinished.
        let end = if end < task.prompt_tokens { end / PAGE_TOKENS * PAGE_TOKENS } else { end };
        let filled = std::mem::replace(&mut task.position, end) / PAGE_TOKENS..end / PAGE_TOKENS;
        for pool in [Pool::Pages, Pool::WindowPages] {
            task.publish_pages(&self.paging, pool, &mut self.pools[pool], filled.clone());
            let first_visible = self.paging.first_visible_page(pool, end);
            task.tables[pool].release_before(&mut self.pools[pool], first_visible);
        }
        let (pool, copy) = (Pool::States, task.snapshot(&mut self.pools[Pool::States]));
        self.copies.extend(copy.map(|[from, to]| BlockCopy { task: id, pool, from, to }));
    }

    pub fn take_copies(&mut self) -> Vec<BlockCopy> {
        std::mem::take(&mut self.copies)
    }

    pub fn release(&mut self, id: TaskId) {
        if let Some(task) = self.tasks.remove(&id) {
            task.release(&self.paging, &mut self.pools);
        }
    }

    fn has(&self, pool: Pool) -> bool {
        self.paging.blocks[pool] > 0
    }

    fn unpromised(&self, pool: Pool) -> usize {
        let behind = self.tasks.values().filter(|task| task.position < task.promised_positions);
        let owed =
            |task: &Allocation| task.promised_blocks[pool].saturating_sub(task.tables[pool].held());
        self.pools[pool].available().saturating_sub(behind.map(owed).sum())
    }

    /// How many leading pages are in [`Pool::Pages`], and the most of those after which the other
    /// pools also have what a prefill needs to go on.
    fn longest_hit(&self, keys: &[PrefixKey]) -> (usize, usize) {
        let holds = |pool, key| !self.has(pool) || self.pools[pool].find(key).is_some();
        let matched = keys.iter().take_while(|key| holds(Pool::Pages, key)).count();
        let (mut hit, mut window_start) = (0, 0);
        for (pages, key) in (1..).zip(&keys[..matched]) {
            if !holds(Pool::WindowPages, key) {
                window_start = pages;
            }
            let first_visible =
                self.paging.first_visible_page(Pool::WindowPages, pages * PAGE_TOKENS);
            if window_start <= first_visible && holds(Pool::States, key) {
                hit = pages;
            }
        }
        (matched, hit)
    }

    /// A state of the task's own, which starts as a copy of the snapshot under `key`.
    fn restore_state(&mut self, task: TaskId, key: Option<PrefixKey>) -> Tables {
        let states = &mut self.pools[Pool::States];
        let snapshot = key.and_then(|key| states.find(&key));
        if let Some(snapshot) = snapshot {
            // Now it is evicted last. With no other block left, the task takes it over.
            states.hints_mut(snapshot).prompts += 1;
            states.share(snapshot);
            states.release(snapshot);
        }
        let own = states.allocate();
        let copy = snapshot.zip(own).filter(|(from, to)| from != to);
        self.copies.extend(copy.map(|(from, to)| BlockCopy { task, pool: Pool::States, from, to }));
        Tables::new(0, own.into_iter().collect(), 0)
    }
}

/// The last token must be computed for its logits, so its page cannot come from the cache.
fn reusable<'a>(job: &Job, keys: &'a PrefixKeys) -> &'a [PrefixKey] {
    &keys.pages()[..keys.pages().len().min((job.prompt.len() - 1) / PAGE_TOKENS)]
}
