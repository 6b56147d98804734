//! One task's block tables: which blocks each of its rows has in one pool.

use std::collections::VecDeque;
use std::ops::Range;

use crynux_protocol::span::BlockId;

use super::pool::BlockPool;

const CHECKED: &str = "the manager has counted the available blocks";

/// Consecutive entries of one row. Those before `first` are behind its sliding window.
#[derive(Clone, Default)]
struct Table {
    first: usize,
    blocks: VecDeque<BlockId>,
    /// The ranks know the entries before this one.
    sent: usize,
}

impl Table {
    fn end(&self) -> usize {
        self.first + self.blocks.len()
    }
}

/// A task has one table through its prompt, and then one for each row.
pub struct Tables {
    rows: Vec<Table>,
    /// How many leading entries no row writes after the prompt, and so all rows share.
    shared: usize,
}

impl Tables {
    /// Takes over one use of each of `blocks`, which are the entries from `first` on.
    pub fn new(first: usize, blocks: VecDeque<BlockId>, shared: usize) -> Self {
        Self { rows: vec![Table { first, blocks, sent: 0 }], shared }
    }

    /// The first row's block at `index`, if it has one.
    pub fn get(&self, index: usize) -> Option<BlockId> {
        self.rows[0].blocks.get(index.checked_sub(self.rows[0].first)?).copied()
    }

    /// The first row's entries.
    pub fn entries(&self) -> Range<usize> {
        self.rows[0].first..self.rows[0].end()
    }

    /// How many different blocks the rows hold.
    pub fn held(&self) -> usize {
        let own = |table: &Table| table.end() - table.first.max(self.shared);
        self.rows[0].blocks.len() + self.rows[1..].iter().map(own).sum::<usize>()
    }

    /// How many blocks [`Self::grow`] would allocate.
    pub fn missing(&self, rows: usize, end: usize) -> usize {
        let forks = rows - self.rows.len();
        let growth = self.rows.iter().map(|table| end.saturating_sub(table.end())).sum::<usize>();
        growth + forks * end.saturating_sub(self.shared)
    }

    /// Gives `rows` rows their entries up to `end`. A new row starts as a copy of the first, so
    /// this returns the blocks to copy, each with its target.
    pub fn grow(&mut self, pool: &mut BlockPool, rows: usize, end: usize) -> Vec<[BlockId; 2]> {
        let mut copies = Vec::new();
        while self.rows.len() < rows {
            let mut fork = Table { sent: 0, ..self.rows[0].clone() };
            for (index, block) in (fork.first..).zip(&mut fork.blocks) {
                if index < self.shared {
                    pool.share(*block);
                } else {
                    let source = std::mem::replace(block, pool.allocate().expect(CHECKED));
                    copies.push([source, *block]);
                }
            }
            self.rows.push(fork);
        }
        for table in &mut self.rows {
            let added = (table.end()..end).map(|_| pool.allocate().expect(CHECKED));
            table.blocks.extend(added);
        }
        copies
    }

    /// Each row's entries that the ranks do not know yet: the row, the first index and the blocks.
    pub fn take_unsent(&mut self) -> impl Iterator<Item = (usize, usize, Vec<BlockId>)> {
        self.rows.iter_mut().enumerate().filter_map(|(row, table)| {
            let (first, end) = (table.sent.max(table.first), table.end());
            table.sent = end;
            let blocks = table.blocks.range(first - table.first..).copied();
            (first < end).then(|| (row, first, blocks.collect()))
        })
    }

    pub fn release_before(&mut self, pool: &mut BlockPool, index: usize) {
        for table in &mut self.rows {
            let count = index.saturating_sub(table.first);
            table.blocks.drain(..count).for_each(|block| pool.release(block));
            table.first += count;
        }
    }

    /// The last blocks go first, so that they are evicted before the prefix that they need.
    pub fn release_all(&mut self, pool: &mut BlockPool) {
        for table in &mut self.rows {
            table.blocks.drain(..).rev().for_each(|block| pool.release(block));
        }
    }
}
