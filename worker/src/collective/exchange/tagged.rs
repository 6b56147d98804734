//! Small all-gathers, whose words carry their exchange's number. `put.cuh` has the protocol.

use crynux_protocol::links::MAX_RANKS;

use super::mailbox::SLOT_WORDS;
use super::{Count, Exchange, Message, Put};
use crate::error::Result;
use crate::kernels::Prefetch;
use crate::sys::kernel::{Address, Argument};

/// What a word carries besides its tag.
const UNIT_BYTES: usize = 2;
const THREADS: usize = 128;
const WORDS_PER_THREAD: usize = 4;

/// Whether a rank's part is sent in tagged words. They double its bytes, and save the fixed cost of
/// the copy engines.
pub fn is_small(bytes: usize) -> bool {
    bytes <= SLOT_WORDS * UNIT_BYTES
}

impl Exchange {
    /// For the next small exchange, of a part with that many columns.
    pub(super) fn next_put(&self, columns: usize) -> Put {
        Put {
            outboxes: self.readers.outbox_table(),
            counted: self.count(Count::Tagged),
            outbox_count: self.readers.outboxes.len() as i32,
            // The slots start as zeros, which no first exchange may take for its own words.
            index: self.uncounted.get() + 1,
            columns: columns as i32,
            first_column: 0,
        }
    }

    pub(super) fn gather_tagged(&self, message: &Message, next: Prefetch) -> Result<()> {
        let Message { rows, part, whole, .. } = *message;
        let [pitch, own] =
            [message.pitch, message.width(self.neighbours().rank)].map(|it| it / UNIT_BYTES);
        let (put, words) = (self.next_put(own), rows * pitch);
        let [rows, own, pitch] = [rows, own, pitch].map(|it| it as i32);
        if self.sent_part.take() != Some(part) {
            let (grid, kernel) = ([words.div_ceil(THREADS), 1, 1], &self.kernels.send_part);
            kernel.launch(self.stream, grid, THREADS, &[&put, &part, &rows, &own, &pitch])?;
        }
        let mut starts = [0; MAX_RANKS + 1];
        for (start, bytes) in starts.iter_mut().zip(&message.starts) {
            *start = (bytes / UNIT_BYTES) as i32;
        }
        let blocks = words.div_ceil(THREADS * WORDS_PER_THREAD);
        let grid = [message.ranks() * blocks + next.parts as usize, 1, 1];
        let [ranks, rank, blocks] =
            [message.ranks(), self.neighbours().rank, blocks].map(|it| it as i32);
        let (deadline, inboxes) = (self.deadline(), self.writers.inbox_table());
        let arguments: &[&dyn Argument] = &[
            &put,
            &deadline,
            &inboxes,
            &starts,
            &ranks,
            &rank,
            &(self.neighbours().awaited as i32),
            &blocks,
            &part,
            &rows,
            &pitch,
            &whole,
            &next,
        ];
        self.kernels.gather_parts.launch(self.stream, grid, THREADS, arguments)?;
        self.uncounted.set(put.index);
        Ok(())
    }

    /// Brings the card's count of exchanges up to date, after which indices start again.
    pub(super) fn count_tagged(&self) -> Result<()> {
        let (count, amount) = (self.count(Count::Tagged), self.uncounted.take());
        if amount == 0 {
            return Ok(());
        }
        let arguments: &[&dyn Argument] = &[&count, &amount, &Address::NULL, &0, &0];
        self.kernels.advance_count.launch(self.stream, [1; 3], 1, arguments)
    }
}
