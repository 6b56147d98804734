//! Compares what the launcher and the ranks hold with what they held before any fault.

use std::fmt;
use std::time::Duration;

use crynux_launch::util::units::Bytes;
use crynux_tests::{Footprint, Process, holds_within};

use crate::heap;

/// For the small blocks that the allocator keeps.
const RESIDENT_SLACK: u64 = 8 << 20;
/// For queues that have grown, and the last failure's text.
const HEAP_SLACK: u64 = 64 << 10;
/// Threads end a moment after their work is done.
const SETTLING: Duration = Duration::from_secs(20);

/// Each list has the launcher first, and then the ranks.
#[derive(Default)]
pub struct Leaks {
    before: Vec<Footprint>,
    latest: Vec<Footprint>,
    heap_before: u64,
    heap_latest: u64,
}

impl Leaks {
    pub fn new(processes: &[Process]) -> Self {
        std::thread::sleep(Duration::from_millis(200));
        Self { before: measure(processes), heap_before: heap::live_bytes(), ..Self::default() }
    }

    pub fn check(&mut self, processes: &[Process]) {
        let is_flat = holds_within(SETTLING, Duration::from_millis(20), || {
            (self.latest, self.heap_latest) = (measure(processes), heap::live_bytes());
            let is_flat = |(before, now): (&Footprint, &Footprint)| {
                now.descriptors <= before.descriptors
                    && now.threads <= before.threads
                    && now.memory_bytes <= before.memory_bytes + RESIDENT_SLACK
            };
            self.before.iter().zip(&self.latest).all(is_flat)
                && self.heap_latest <= self.heap_before + HEAP_SLACK
        });
        assert!(is_flat, "something leaks:\n{self}");
    }
}

fn measure(processes: &[Process]) -> Vec<Footprint> {
    processes.iter().map(|process| process.footprint()).collect()
}

impl fmt::Display for Leaks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (before, now)) in self.before.iter().zip(&self.latest).enumerate() {
            let name =
                index.checked_sub(1).map_or("launcher".into(), |rank| format!("rank {rank}"));
            writeln!(
                f,
                "  {name:8}  descriptors {} -> {}, threads {} -> {}, memory {} -> {}",
                before.descriptors,
                now.descriptors,
                before.threads,
                now.threads,
                Bytes(before.memory_bytes),
                Bytes(now.memory_bytes),
            )?;
        }
        let (before, now) = (self.heap_before >> 10, self.heap_latest >> 10);
        writeln!(f, "  launcher  live heap {before} KiB -> {now} KiB")
    }
}
