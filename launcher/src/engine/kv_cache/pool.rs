//! One pool of equal blocks, with reference counts and least-recently-used eviction.

use std::collections::{BTreeMap, HashMap};

use crynux_protocol::span::BlockId;

use super::prefix::PrefixKey;

/// Cached blocks of low priority are evicted before all others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Low,
    #[default]
    Normal,
}

/// What is known of a cached block's use, for choosing which snapshots to take and to keep.
#[derive(Clone, Copy, Default)]
pub struct Hints {
    /// For a page: the prompt that filled it ended soon after.
    pub ends_a_prompt: bool,
    /// For a snapshot: how many other prompts are known to go on from it.
    pub prompts: usize,
}

#[derive(Default)]
struct Block {
    hints: Hints,
    users: usize,
    key: Option<PrefixKey>,
    priority: Priority,
    released_at: u64,
}

pub struct BlockPool {
    capacity: usize,
    /// The blocks that have ever been used. Ranks have no memory for the others yet.
    blocks: Vec<Block>,
    /// Blocks with no user and no key.
    free: Vec<BlockId>,
    by_key: HashMap<PrefixKey, BlockId>,
    /// Blocks with a key and no user, in the order of their eviction.
    evictable: BTreeMap<(Priority, u64), BlockId>,
    clock: u64,
}

impl BlockPool {
    pub fn new(capacity: usize) -> Self {
        let (blocks, free, by_key, evictable, clock) = Default::default();
        Self { capacity, blocks, free, by_key, evictable, clock }
    }

    pub fn in_use(&self) -> usize {
        self.blocks.len() - self.free.len() - self.evictable.len()
    }

    /// The blocks that only the prefix cache holds.
    pub fn evictable(&self) -> usize {
        self.evictable.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.in_use()
    }

    /// A block with one user. A cached one is evicted only if there is no other.
    pub fn allocate(&mut self) -> Option<BlockId> {
        let id = match self.free.pop() {
            Some(id) => id,
            None if self.blocks.len() < self.capacity => {
                self.blocks.push(Block::default());
                self.blocks.len() as BlockId - 1
            }
            None => self.evictable.pop_first()?.1,
        };
        let old = std::mem::replace(self.block(id), Block { users: 1, ..Block::default() });
        old.key.map(|key| self.by_key.remove(&key));
        Some(id)
    }

    pub fn find(&self, key: &PrefixKey) -> Option<BlockId> {
        self.by_key.get(key).copied()
    }

    pub fn is_in_use(&self, id: BlockId) -> bool {
        self.blocks[id as usize].users > 0
    }

    pub fn hints(&self, id: BlockId) -> Hints {
        self.blocks[id as usize].hints
    }

    pub fn hints_mut(&mut self, id: BlockId) -> &mut Hints {
        &mut self.block(id).hints
    }

    /// Gives a cached block [`Priority::Low`].
    pub fn demote(&mut self, id: BlockId) {
        self.share(id);
        self.block(id).priority = Priority::Low;
        self.release(id);
    }

    /// Adds a user to a block that is in use or cached.
    pub fn share(&mut self, id: BlockId) {
        let Block { users, priority, released_at, .. } = *self.block(id);
        if users == 0 {
            self.evictable.remove(&(priority, released_at));
        }
        let block = self.block(id);
        (block.users, block.priority) = (users + 1, Priority::Normal);
    }

    pub fn release(&mut self, id: BlockId) {
        self.clock += 1;
        let (now, block) = (self.clock, &mut self.blocks[id as usize]);
        block.users -= 1;
        match block.key {
            _ if block.users > 0 => {}
            Some(_) => {
                block.released_at = now;
                self.evictable.insert((block.priority, now), id);
            }
            None => self.free.push(id),
        }
    }

    /// Caches a block that is in use. An older block with the same contents gives up its key, or
    /// its eviction would leave a gap in a prefix that is in use.
    pub fn publish(&mut self, id: BlockId, key: PrefixKey, mut priority: Priority) {
        if let Some(older) = self.by_key.insert(key, id) {
            priority = priority.max(self.block(older).priority);
            self.share(older);
            self.block(older).key = None;
            self.release(older);
        }
        let block = self.block(id);
        (block.key, block.priority) = (Some(key), priority);
    }

    fn block(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn low_priority_goes_first_and_then_the_least_recently_used() {
        let mut pool = BlockPool::new(5);
        for (key, priority) in (0..).zip([Priority::Normal; 3].into_iter().chain([Priority::Low])) {
            let id = pool.allocate().unwrap();
            pool.publish(id, [key; 32], priority);
            pool.release(id);
        }
        pool.share(0);
        pool.release(0);
        assert_eq!((pool.available(), pool.evictable()), (5, 4));
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| pool.allocate())), [4, 3, 1, 2, 0]);
        assert_eq!(pool.find(&[0; 32]), None);
    }

    #[test]
    fn a_second_block_with_the_same_contents_frees_the_first() {
        let mut pool = BlockPool::new(2);
        for _ in 0..2 {
            let id = pool.allocate().unwrap();
            pool.publish(id, [0; 32], Priority::Normal);
            pool.release(id);
        }
        assert_eq!((pool.find(&[0; 32]), pool.evictable()), (Some(1), 1));
    }
}
