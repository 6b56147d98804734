//! A rank's progress, in memory that it shares with the launcher, so that it can be read even
//! when the rank is frozen.

use std::fmt;
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use memmap2::MmapRaw;
use serde::{Deserialize, Serialize};

/// The interval of a live process's heartbeats, whatever its compute thread is doing.
pub const HEARTBEAT: Duration = Duration::from_millis(250);

const RECENT_COLLECTIVES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CollectiveKind {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Send,
    Receive,
    SendReceive,
}

impl CollectiveKind {
    const NAMED: [(Self, &str); 9] = [
        (Self::AllReduce, "all-reduce"),
        (Self::Reduce, "reduce"),
        (Self::Broadcast, "broadcast"),
        (Self::AllGather, "all-gather"),
        (Self::ReduceScatter, "reduce-scatter"),
        (Self::AllToAll, "all-to-all"),
        (Self::Send, "send"),
        (Self::Receive, "receive"),
        (Self::SendReceive, "send-receive"),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMED[self as usize].1
    }

    /// The kind and a size in one word, so that the two never tear.
    pub fn label(self, bytes: u64) -> u64 {
        bytes << 8 | self as u64
    }

    pub fn of_label(label: u64) -> Option<(Self, u64)> {
        Some((Self::NAMED.get(label as usize & 0xff)?.0, label >> 8))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collective {
    /// Counts from 1 in each generation.
    pub number: u64,
    pub kind: CollectiveKind,
    pub bytes: u64,
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = self.kind.name();
        write!(f, "collective {} ({kind} of {} bytes)", self.number, self.bytes)
    }
}

/// A copy of a record at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub heartbeats: u64,
    /// Grows with every piece of real work: a block of weights, a layer, a collective.
    pub ticks: u64,
    /// The last collectives that the rank entered, oldest first.
    pub collectives: Vec<Collective>,
    /// The number of the last collective that is known to have finished.
    pub finished: u64,
}

impl Progress {
    pub fn entered(&self) -> u64 {
        self.collectives.last().map_or(0, |last| last.number)
    }

    pub fn is_in_collective(&self) -> bool {
        self.entered() > self.finished
    }
}

#[repr(C)]
struct Counters {
    heartbeats: AtomicU64,
    ticks: AtomicU64,
    entered: AtomicU64,
    finished: AtomicU64,
    /// The labels of the last collectives, as a ring buffer.
    recent: [AtomicU64; RECENT_COLLECTIVES],
}

/// The shared record. The rank writes it and the launcher reads it.
pub struct ProgressRecord(MmapRaw);

impl ProgressRecord {
    /// Maps `file`, giving it the size of a record.
    pub fn map(file: &File) -> io::Result<Self> {
        file.set_len(size_of::<Counters>() as u64)?;
        MmapRaw::map_raw(file).map(Self)
    }

    fn counters(&self) -> &Counters {
        // SAFETY: the mapping is page-aligned, as large as `Counters` and lives as long as `self`.
        // Any bits are valid for its atomics, and both processes touch it only through them.
        unsafe { &*self.0.as_ptr().cast() }
    }

    pub fn beat(&self) {
        self.counters().heartbeats.fetch_add(1, Relaxed);
    }

    pub fn tick(&self) {
        self.counters().ticks.fetch_add(1, Relaxed);
    }

    pub fn start_generation(&self) {
        self.counters().entered.store(0, Relaxed);
        self.counters().finished.store(0, Relaxed);
    }

    /// Notes that the rank has arrived at its next collective, and returns that one's number.
    pub fn enter(&self, kind: CollectiveKind, bytes: u64) -> u64 {
        let counters = self.counters();
        let number = self.entered() + 1;
        counters.recent[number as usize % RECENT_COLLECTIVES].store(kind.label(bytes), Relaxed);
        counters.entered.store(number, Relaxed);
        self.tick();
        number
    }

    pub fn entered(&self) -> u64 {
        self.counters().entered.load(Relaxed)
    }

    pub fn finish(&self, number: u64) {
        self.counters().finished.fetch_max(number, Relaxed);
    }

    pub fn read(&self) -> Progress {
        let counters = self.counters();
        let entered = self.entered();
        let oldest = entered.saturating_sub(RECENT_COLLECTIVES as u64 - 1).max(1);
        let collectives = (oldest..=entered).filter_map(|number| {
            let word = counters.recent[number as usize % RECENT_COLLECTIVES].load(Relaxed);
            let (kind, bytes) = CollectiveKind::of_label(word)?;
            Some(Collective { number, kind, bytes })
        });
        Progress {
            heartbeats: counters.heartbeats.load(Relaxed),
            ticks: counters.ticks.load(Relaxed),
            collectives: collectives.collect(),
            finished: counters.finished.load(Relaxed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_mapping_sees_the_last_collectives() {
        let file = tempfile::tempfile().unwrap();
        let (rank, launcher) =
            (ProgressRecord::map(&file).unwrap(), ProgressRecord::map(&file).unwrap());
        for bytes in 1..=20 {
            let number = rank.enter(CollectiveKind::AllReduce, bytes);
            rank.finish(number);
        }
        rank.enter(CollectiveKind::Receive, 4096);

        let progress = launcher.read();
        assert!(progress.is_in_collective());
        assert_eq!(progress.collectives.len(), RECENT_COLLECTIVES);
        assert_eq!(progress.collectives[0].bytes, 14);
        let last = progress.collectives.last().unwrap();
        assert_eq!(last.to_string(), "collective 21 (receive of 4096 bytes)");
    }
}
