//! What one task holds in the cache, and what its prompt leaves there for later ones.

use std::collections::BTreeSet;
use std::ops::Range;

use crynux_protocol::plan::{Paging, PerPool, Pool};
use crynux_protocol::span::BlockId;
use crynux_protocol::step::PAGE_TOKENS;

use super::pool::{BlockPool, Priority};
use super::prefix::{PrefixKey, PrefixKeys};
use super::tables::Tables;

/// A chat's next prompt may lack this many of the last tokens, since templates open a reply in
/// other words than they quote it.
const REPLY_OPENING_TOKENS: usize = 16;

/// A *checkpoint* is a page boundary, counted in pages, from which other prompts are likely to go
/// on. That needs more than the pages before it: the state there, and the window.
pub struct Allocation {
    pub keys: PrefixKeys,
    pub prompt_tokens: usize,
    pub rows: usize,
    /// The first position that has not been scheduled.
    pub position: usize,
    /// Admission leaves the task `promised_blocks` until it has this many positions.
    pub promised_positions: usize,
    pub promised_blocks: PerPool<usize>,
    /// The checkpoints where other prompts part from this one. There is also one for a next turn.
    pub branches: BTreeSet<usize>,
    /// The snapshot that the task's state started from.
    pub restored: Option<PrefixKey>,
    pub tables: PerPool<Tables>,
}

impl Allocation {
    /// The first checkpoint that has more than this many pages before it.
    pub fn checkpoint_after(&self, pages: usize) -> Option<usize> {
        let next_turn = Some(self.next_turn()).filter(|&next_turn| next_turn > pages);
        self.branches.range(pages + 1..).next().copied().into_iter().chain(next_turn).min()
    }

    /// Only the prompt's pages have keys. Those of a reply come from other arithmetic than a later
    /// prompt's would.
    pub fn publish_pages(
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
            let is_needed = self.checkpoint_after(page).is_none_or(|checkpoint| {
                paging.first_visible_page(pool, checkpoint * PAGE_TOKENS) <= page
            });
            blocks.publish(block, key, if is_needed { Priority::Normal } else { Priority::Low });
            blocks.hints_mut(block).ends_a_prompt = page + 1 >= self.next_turn();
        }
    }

    /// Caches the state if it stands at a checkpoint. Returns the block to copy, and its target.
    pub fn snapshot(&mut self, states: &mut BlockPool) -> Option<[BlockId; 2]> {
        let (from, key) = self.tables[Pool::States].get(0).zip(self.key_of_state())?;
        let pages = self.position / PAGE_TOKENS;
        let is_branch = self.branches.contains(&pages);
        if !is_branch && pages != self.next_turn() {
            return None;
        }
        // Otherwise each chat would hold the snapshots of two turns.
        let last_turn = self.restored.take().and_then(|key| states.find(&key));
        if let Some(last_turn) = last_turn.filter(|&block| states.hints(block).prompts < 2) {
            states.demote(last_turn);
        }
        let to = states.allocate()?;
        states.publish(to, key, Priority::Normal);
        states.hints_mut(to).prompts = usize::from(is_branch);
        states.release(to);
        Some([from, to])
    }

    /// Frees the blocks. A prompt that was cut short can go on from there if it comes again.
    pub fn release(mut self, paging: &Paging, pools: &mut PerPool<BlockPool>) {
        if let Some(key) = self.key_of_state() {
            self.branches.insert(self.position / PAGE_TOKENS);
            let (pool, window) = (Pool::WindowPages, self.tables[Pool::WindowPages].entries());
            // The last may be unfinished.
            let filled = window.start..self.position / PAGE_TOKENS;
            self.publish_pages(paging, pool, &mut pools[pool], filled);
            let states = &mut pools[Pool::States];
            if let Some(state) =
                self.tables[Pool::States].get(0).filter(|_| states.find(&key).is_none())
            {
                states.publish(state, key, Priority::Normal);
            }
        }
        Pool::ALL.into_iter().for_each(|pool| self.tables[pool].release_all(&mut pools[pool]));
    }

    fn next_turn(&self) -> usize {
        let pages = self.prompt_tokens.saturating_sub(REPLY_OPENING_TOKENS) / PAGE_TOKENS;
        pages.min(self.keys.pages().len())
    }

    /// The key of the row's state, if it stands at a page boundary of its prompt.
    fn key_of_state(&self) -> Option<PrefixKey> {
        let page = (self.position / PAGE_TOKENS).checked_sub(1)?;
        self.keys.pages().get(page).copied().filter(|_| self.position.is_multiple_of(PAGE_TOKENS))
    }
}
