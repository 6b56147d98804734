//! The block manager: it admits tasks, gives their spans blocks, and keeps the prefix cache.
//!
//! Ranks run steps in the order in which they are scheduled. So a block can be shared as soon as
//! the span that fills it is scheduled, and reused as soon as the last span that reads it is.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use crynux_protocol::job::Job;
use crynux_protocol::plan::{Paging, PerPool, Pool};
use crynux_protocol::span::{BlockCopy, NewBlocks};
use crynux_protocol::step::{PAGE_TOKENS, TaskId};

use super::budget::peak_blocks;
use super::pool::{BlockPool, Priority};
use super::prefix::{PrefixKey, PrefixKeys, common_pages};
use super::tables::Tables;

/// A chat's next prompt may lack this many of the last tokens, since templates open a reply in
/// other words than they quote it.
const REPLY_OPENING_TOKENS: usize = 16;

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

struct Allocation {
    keys: PrefixKeys,
    prompt_tokens: usize,
    rows: usize,
    /// The first position that has not been scheduled.
    position: usize,
    /// Admission leaves the task `promised_blocks` until it has this many positions.
    promised_positions: usize,
    promised_blocks: PerPool<usize>,
    /// The page boundaries, counted in pages, from which other prompts are likely to continue.
    /// Going on from one needs more than the pages before it: the state there, and the window.
    checkpoints: BTreeSet<usize>,
    tables: PerPool<Tables>,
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

    /// Whether a task is about to compute a prefix of this prompt, which is then worth waiting for.
    /// That task will leave a checkpoint where the two part.
    pub fn await_prefix(&mut self, job: &Job, keys: &PrefixKeys) -> bool {
        let keys = reusable(job, keys);
        let shares = self.tasks.values_mut().filter(|task| task.position < task.prompt_tokens);
        let shares = shares.map(|task| (common_pages(task.keys.pages(), keys), task));
        let ahead = shares.filter(|(pages, task)| pages * PAGE_TOKENS > task.position);
        let longest = ahead.max_by_key(|(pages, _)| *pages);
        longest.map(|(pages, task)| task.checkpoints.insert(pages)).is_some()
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

        let shared = job.prompt.len() / PAGE_TOKENS;
        let tables = PerPool::from_fn(|pool| match pool {
            _ if !self.has(pool) => Tables::new(0, VecDeque::new(), 0),
            Pool::States => self.restore_state(hit_keys.last()),
            Pool::Pages | Pool::WindowPages => {
                let first = self.paging.first_visible_page(pool, position);
                let pool = &mut self.pools[pool];
                let blocks =
                    VecDeque::from_iter(hit_keys[first..].iter().flat_map(|it| pool.find(it)));
                blocks.iter().for_each(|&block| pool.share(block));
                Tables::new(first, blocks, shared)
            }
        });
        let next_turn = job.prompt.len().saturating_sub(REPLY_OPENING_TOKENS) / PAGE_TOKENS;
        // An earlier prompt parted from this one there. One page is not worth a pass of its own.
        let branch = (matched > hit + 1).then_some(matched);
        let checkpoints = branch.into_iter().chain([next_turn.min(keys.pages().len())]);
        let allocation = Allocation {
            checkpoints: checkpoints.collect(),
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
        let Allocation { checkpoints, position, prompt_tokens, .. } = &self.tasks[&id];
        let next = checkpoints.range(position / PAGE_TOKENS + 1..).next();
        next.filter(|_| self.has(Pool::States)).map_or(*prompt_tokens, |pages| pages * PAGE_TOKENS)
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
            self.copies.extend(copies.into_iter().map(|[from, to]| BlockCopy { pool, from, to }));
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

    /// Records that a task's positions up to `end` are scheduled. What its prompt has filled joins
    /// the prefix cache, and the pages behind its window are released.
    pub fn advance(&mut self, id: TaskId, end: usize) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        let filled = std::mem::replace(&mut task.position, end) / PAGE_TOKENS..end / PAGE_TOKENS;
        for pool in [Pool::Pages, Pool::WindowPages] {
            task.publish_pages(&self.paging, pool, &mut self.pools[pool], filled.clone());
            let first_visible = self.paging.first_visible_page(pool, end);
            task.tables[pool].release_before(&mut self.pools[pool], first_visible);
        }
        let states = &mut self.pools[Pool::States];
        if task.checkpoints.contains(&filled.end)
            && let Some((from, key)) = task.tables[Pool::States].get(0).zip(task.key_of_state())
            && let Some(to) = states.allocate()
        {
            self.copies.push(BlockCopy { pool: Pool::States, from, to });
            states.publish(to, key, Priority::Normal);
            states.release(to);
        }
    }

    pub fn take_copies(&mut self) -> Vec<BlockCopy> {
        std::mem::take(&mut self.copies)
    }

    /// Frees a task's blocks. A prompt that was cut short can go on from there if it comes again.
    pub fn release(&mut self, id: TaskId) {
        let Some(mut task) = self.tasks.remove(&id) else { return };
        if let Some(key) = task.key_of_state() {
            task.checkpoints.insert(task.position / PAGE_TOKENS);
            let (pool, window) = (Pool::WindowPages, task.tables[Pool::WindowPages].entries());
            task.publish_pages(&self.paging, pool, &mut self.pools[pool], window);
            if let Some(state) = task.tables[Pool::States].get(0) {
                self.pools[Pool::States].publish(state, key, Priority::Normal);
            }
        }
        Pool::ALL.into_iter().for_each(|pool| task.tables[pool].release_all(&mut self.pools[pool]));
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
        (if self.has(Pool::Pages) { matched } else { hit }, hit)
    }

    /// A state of the task's own, which starts as a copy of the snapshot under `key`.
    fn restore_state(&mut self, key: Option<&PrefixKey>) -> Tables {
        let states = &mut self.pools[Pool::States];
        let snapshot = key.and_then(|key| states.find(key));
        if let Some(snapshot) = snapshot {
            // Now it is evicted last. With no other block left, the task takes it over.
            states.share(snapshot);
            states.release(snapshot);
        }
        let own = states.allocate();
        let copy = snapshot.zip(own).filter(|(from, to)| from != to);
        self.copies.extend(copy.map(|(from, to)| BlockCopy { pool: Pool::States, from, to }));
        Tables::new(0, own.into_iter().collect(), 0)
    }
}

impl Allocation {
    /// The key of the row's state, if it stands at a page boundary of its prompt.
    fn key_of_state(&self) -> Option<PrefixKey> {
        let page = (self.position / PAGE_TOKENS).checked_sub(1)?;
        self.keys.pages().get(page).copied().filter(|_| self.position.is_multiple_of(PAGE_TOKENS))
    }

    /// Only the prompt's pages have keys. Those of a reply come from other arithmetic than a later
    /// prompt's would.
    fn publish_pages(
        &self,
        paging: &Paging,
        pool: Pool,
        blocks: &mut BlockPool,
        pages: Range<usize>,
    ) {
        for page in pages {
            let both = self.tables[pool].get(page).zip(self.keys.pages().get(page));
            let Some((block, &key)) = both else { return };
            // A long prompt's other windows would push out those that are likely to be used.
            let is_needed = self.checkpoints.range(page + 1..).next().is_none_or(|checkpoint| {
                paging.first_visible_page(pool, checkpoint * PAGE_TOKENS) <= page
            });
            blocks.publish(block, key, if is_needed { Priority::Normal } else { Priority::Low });
        }
    }
}

/// The last token must be computed for its logits, so its page cannot come from the cache.
fn reusable<'a>(job: &Job, keys: &'a PrefixKeys) -> &'a [PrefixKey] {
    &keys.pages()[..keys.pages().len().min((job.prompt.len() - 1) / PAGE_TOKENS)]
}
