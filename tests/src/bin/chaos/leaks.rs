//! Compares what the launcher and the ranks hold with what they held before any fault.

use std::fmt;
use std::time::Duration;

use crynux_launch::units::Bytes;
use crynux_tests::{Footprint, Process, holds_within};

/// For the small blocks that the allocator keeps.
const LAUNCHER_SLACK: u64 = 2 << 20;
const RANK_SLACK: u64 = 8 << 20;
/// Threads end a moment after their work is done.
const SETTLING: Duration = Duration::from_secs(20);

/// Each list has the launcher first, and then the ranks.
#[derive(Default)]
pub struct Leaks {
    before: Vec<Footprint>,
    latest: Vec<Footprint>,
}

impl Leaks {
    pub fn new(processes: &[Process]) -> Self {
        std::thread::sleep(Duration::from_millis(200));
        Self { before: measure(processes), latest: Vec::new() }
    }

    pub fn check(&mut self, processes: &[Process]) {
        let is_flat = holds_within(SETTLING, Duration::from_millis(20), || {
            self.latest = measure(processes);
            self.before.iter().zip(&self.latest).enumerate().all(|(index, (before, now))| {
                let slack = if index == 0 { LAUNCHER_SLACK } else { RANK_SLACK };
                now.descriptors <= before.descriptors
                    && now.threads <= before.threads
                    && now.memory_bytes <= before.memory_bytes + slack
            })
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
        Ok(())
    }
}
