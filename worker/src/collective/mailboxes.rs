//! Carries bytes between the ranks' processes, through shared memory.
//!
//! There is a mailbox for each ordered pair of ranks, and a rank's mailbox to itself is read by
//! all.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::AbortHandle;
use crate::error::{Error, Result};
use crate::sys::os;
use crate::sys::segment::{CHUNK_BYTES, Counter, Segment, SharedFile};

/// How long a rank with a core of its own polls before it sleeps.
const SPIN: Duration = Duration::from_micros(200);
/// How often a sleeping rank checks whether the generation has ended.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Mailboxes {
    segment: Segment,
    pub rank: usize,
    pub world_size: usize,
    /// With more ranks than cores, polling would only keep the awaited rank from running.
    may_spin: bool,
    abort_handle: Arc<AbortHandle>,
}

impl Mailboxes {
    /// A new segment, which others can open while the file is held.
    pub fn create() -> Result<SharedFile> {
        SharedFile::create(c"crynux-collectives", 0)
    }

    pub fn open(
        id: &str,
        rank: usize,
        world_size: usize,
        may_spin: bool,
        abort_handle: Arc<AbortHandle>,
    ) -> Result<Self> {
        let segment = Segment::map(&SharedFile::open(id)?, world_size * world_size)
            .map_err(|error| Error::collective(format!("cannot map shared memory: {error}")))?;
        Ok(Self { segment, rank, world_size, may_spin, abort_handle })
    }

    fn mailbox(&self, from: usize, to: usize) -> usize {
        from * self.world_size + to
    }

    /// Fills `whole` with every rank's `part`. `label` must be the same on all.
    pub fn gather(&self, label: u64, part: &[u8], whole: &mut [u8]) -> Result<()> {
        for (index, chunk) in part.chunks(CHUNK_BYTES).enumerate() {
            // Every peer has posted the last chunk, and so has read the one that this replaces.
            let number = self.write_chunk(self.mailbox(self.rank, self.rank), label, chunk);
            for (peer, theirs) in whole.chunks_mut(part.len()).enumerate() {
                let target = &mut theirs[index * CHUNK_BYTES..][..chunk.len()];
                self.read_chunk(peer, peer, number, label, target)?;
            }
        }
        Ok(())
    }

    /// Sends at most a chunk. It waits only if `peer` has two chunks unread.
    pub fn send(&self, label: u64, chunk: &[u8], peer: usize) -> Result<()> {
        let mailbox = self.mailbox(self.rank, peer);
        let header = self.segment.header(mailbox);
        self.wait(&header.taken, header.posted.value.load(SeqCst).wrapping_sub(1))?;
        self.write_chunk(mailbox, label, chunk);
        Ok(())
    }

    /// Receives one chunk that `peer` has sent.
    pub fn receive(&self, label: u64, chunk: &mut [u8], peer: usize) -> Result<()> {
        let header = self.segment.header(self.mailbox(peer, self.rank));
        let number = header.taken.value.load(SeqCst).wrapping_add(1);
        self.read_chunk(peer, self.rank, number, label, chunk)?;
        publish(&header.taken, number);
        Ok(())
    }

    fn write_chunk(&self, mailbox: usize, label: u64, chunk: &[u8]) -> u32 {
        let header = self.segment.header(mailbox);
        let number = header.posted.value.load(SeqCst).wrapping_add(1);
        self.segment.write(mailbox, number, chunk);
        header.labels[number as usize % 2].store(label, SeqCst);
        publish(&header.posted, number);
        number
    }

    fn read_chunk(
        &self,
        from: usize,
        to: usize,
        number: u32,
        label: u64,
        into: &mut [u8],
    ) -> Result<()> {
        let mailbox = self.mailbox(from, to);
        let header = self.segment.header(mailbox);
        self.wait(&header.posted, number)?;
        if header.labels[number as usize % 2].load(SeqCst) != label {
            return Err(Error::collective(format!("rank {from} is in another collective")));
        }
        self.segment.read(mailbox, number, into);
        Ok(())
    }

    /// Waits until `counter`, which may wrap, has reached `target`.
    fn wait(&self, counter: &Counter, target: u32) -> Result<()> {
        let mut spin_until = None;
        loop {
            let value = counter.value.load(SeqCst);
            if value.wrapping_sub(target) as i32 >= 0 {
                return Ok(());
            }
            self.abort_handle.check()?;
            let now = Instant::now();
            if self.may_spin && now < *spin_until.get_or_insert(now + SPIN) {
                std::hint::spin_loop();
            } else {
                counter.sleepers.fetch_add(1, SeqCst);
                os::futex_wait(&counter.value, value, POLL_INTERVAL);
                counter.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }
}

fn publish(counter: &Counter, value: u32) {
    counter.value.store(value, SeqCst);
    if counter.sleepers.load(SeqCst) > 0 {
        os::futex_wake_all(&counter.value);
    }
}
