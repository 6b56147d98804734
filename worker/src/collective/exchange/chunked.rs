//! Large messages, which copy engines move through a ring of chunks in each mailbox.
//!
//! A rank tells its readers how many chunks it has posted, and its writers how many it has taken.
//! Every message starts at the ring's first place, so that a graph's copies have fixed addresses.

use std::collections::VecDeque;
use std::ops::Range;

use super::mailbox::{CHUNK_BYTES, Peers, RING_CHUNKS, chunk_offset, count_word};
use super::{Count, Exchange, Message};
use crate::error::Result;
use crate::sys::cuda::Stream;
use crate::sys::kernel::{Address, Argument};

/// Some bytes of some rows, which fit one place in the ring.
#[derive(Debug, PartialEq)]
pub struct Chunk {
    pub index: usize,
    pub rows: Range<usize>,
    pub bytes: Range<usize>,
}

/// Cuts rows of `width` bytes into whole rows, or else pieces of one.
pub fn chunks(rows: usize, width: usize) -> impl Iterator<Item = Chunk> {
    let cut = |length: usize, step: usize| {
        (0..length).step_by(step).map(move |start| start..length.min(start + step))
    };
    let pieces = cut(rows, (CHUNK_BYTES / width.max(1)).max(1))
        .flat_map(move |rows| cut(width, CHUNK_BYTES).map(move |bytes| (rows.clone(), bytes)));
    pieces.enumerate().map(|(index, (rows, bytes))| Chunk { index, rows, bytes })
}

/// A rank's columns of a matrix in the card's memory.
#[derive(Clone, Copy)]
struct Block {
    start: Address,
    pitch: usize,
    width: usize,
}

impl Block {
    fn of_bytes(start: Address, bytes: usize) -> Self {
        Self { start, pitch: bytes, width: bytes }
    }

    /// Where a chunk starts, and its rows and bytes here. A narrow block may have none of it.
    fn locate(&self, Chunk { rows, bytes, .. }: &Chunk) -> Option<((Address, usize), [usize; 2])> {
        let (start, end) = (rows.start * self.pitch + bytes.start, bytes.end.min(self.width));
        let size = || [rows.len(), end - bytes.start];
        (end > bytes.start).then(|| ((self.start.plus(start), self.pitch), size()))
    }
}

impl Exchange {
    pub(super) fn send_chunks(&self, from: Address, bytes: usize) -> Result<()> {
        let block = Block::of_bytes(from, bytes);
        chunks(1, bytes).try_for_each(|chunk| self.post(self.stream, &chunk, block))
    }

    pub(super) fn receive_chunks(&self, to: Address, bytes: usize) -> Result<()> {
        let blocks = [Block::of_bytes(to, bytes)];
        chunks(1, bytes).try_for_each(|chunk| self.take(self.stream, &chunk, &blocks))
    }

    pub(super) fn gather_chunks(&self, message: &Message) -> Result<()> {
        if message.rows * message.pitch <= CHUNK_BYTES {
            return self.queue_chunks(message, [self.stream; 2]);
        }
        self.start_chunks(message)?;
        self.finish_chunks()
    }

    /// The all-gather runs beside whatever the rank queues next.
    pub(super) fn start_chunks(&self, message: &Message) -> Result<()> {
        self.copy_streams[0].wait_for(self.stream)?;
        self.queue_chunks(message, self.copy_streams)
    }

    /// Each incoming chunk follows the outgoing one, so this waits for both streams.
    pub(super) fn finish_chunks(&self) -> Result<()> {
        self.stream.wait_for(self.copy_streams[1])
    }

    /// The events between the streams leave no order of a graph's nodes in which a rank waits for
    /// a peer that is waiting for it.
    fn queue_chunks(&self, message: &Message, [outgoing, incoming]: [Stream; 2]) -> Result<()> {
        let Message { rows, part, pitch, whole, ref starts } = *message;
        let in_whole = |rank: usize| Block {
            start: whole.plus(starts[rank]),
            pitch: starts[message.ranks()],
            width: message.width(rank),
        };
        let others = (0..message.ranks()).filter(|&rank| rank != self.neighbours().rank);
        let (others, own) =
            (Vec::from_iter(others.map(in_whole)), in_whole(self.neighbours().rank));
        let mut taken = VecDeque::new();
        for chunk in chunks(rows, pitch) {
            if let Some(event) = taken.pop_front_if(|_| chunk.index >= RING_CHUNKS) {
                outgoing.wait_until(&event)?;
            }
            self.post(outgoing, &chunk, Block { start: part, pitch, ..own })?;
            incoming.wait_for(outgoing)?;
            self.take(incoming, &chunk, &others)?;
            taken.push_back(incoming.event()?);
        }
        self.stream.copy_rows((own.start, own.pitch), (part, pitch), [rows, own.width])
    }

    /// Writes a chunk, once the readers have taken what was in its place.
    fn post(&self, stream: Stream, chunk: &Chunk, from: Block) -> Result<()> {
        let unread = chunk.index.min(RING_CHUNKS - 1) as i32;
        self.await_counts(stream, &self.readers, Count::Taken, (Count::Posted, -unread))?;
        if let Some((from, size)) = from.locate(chunk) {
            for outbox in &self.readers.outboxes {
                stream.copy_rows((outbox.plus(chunk_offset(chunk.index)), size[1]), from, size)?;
            }
        }
        self.advance(stream, Count::Posted, &self.readers)
    }

    /// Reads a chunk of each writer into its block.
    fn take(&self, stream: Stream, chunk: &Chunk, blocks: &[Block]) -> Result<()> {
        self.await_counts(stream, &self.writers, Count::Posted, (Count::Taken, 1))?;
        for (inbox, block) in self.writers.inboxes.iter().zip(blocks) {
            if let Some((to, size)) = block.locate(chunk) {
                stream.copy_rows(to, (inbox.plus(chunk_offset(chunk.index)), size[1]), size)?;
            }
        }
        self.advance(stream, Count::Taken, &self.writers)
    }

    /// Waits until each peer's count `theirs` is `lead` past the rank's `own` count.
    fn await_counts(
        &self,
        stream: Stream,
        peers: &Peers,
        theirs: Count,
        (own, lead): (Count, i32),
    ) -> Result<()> {
        let arguments: &[&dyn Argument] =
            &[&self.deadline(), &self.count(own), &lead, &peers.inbox_table(), &count_word(theirs)];
        // A stage has one reader and one writer, and may lack either.
        let threads = self.neighbours().awaited.max(1);
        self.kernels.await_counts.launch(stream, [1; 3], threads, arguments)
    }

    fn advance(&self, stream: Stream, count: Count, told: &Peers) -> Result<()> {
        let (outboxes, how_many) = (told.outbox_table(), told.outboxes.len() as i32);
        let arguments: &[&dyn Argument] =
            &[&self.count(count), &1, &outboxes, &how_many, &count_word(count)];
        self.kernels.advance_count.launch(stream, [1; 3], 1, arguments)
    }
}
