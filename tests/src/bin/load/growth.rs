//! What the launcher and the ranks hold after the load, against what they held before.

use std::time::Duration;

use crynux_launch::util::units::Bytes;
use crynux_tests::{Footprint, Process, Served, holds_within};

use crate::heap::HeapProbe;

/// For what the allocator keeps.
const RESIDENT_SLACK: u64 = 8 << 20;
/// Half of malloc's smallest block, so that any allocation that each request leaks is too much.
const HEAP_SLACK_PER_REQUEST: u64 = 16;
/// The server's spare threads end after ten idle seconds.
const SETTLING: Duration = Duration::from_secs(60);
/// The heap and the cache keep the size of their busiest moment, which may come late in one stretch
/// of load. A leak shows in every stretch: each is longer than all those before it together, so
/// even a list that grows by doubling has to grow in it.
const STRETCHES: usize = 4;

pub struct Growth<'a> {
    served: &'a Served,
    probe: &'a HeapProbe,
    before: [Footprint; 2],
    /// The live heap of the launcher, and then of each rank.
    heaps: Vec<(Process, u64)>,
}

impl<'a> Growth<'a> {
    pub fn from_now(served: &'a Served, probe: &'a HeapProbe) -> Self {
        Self { served, probe, before: measure(served), heaps: Vec::new() }
    }

    /// Many clients need more memory than one does. Threads and descriptors must all go again.
    pub fn mark_warm(&mut self) {
        let settled = self.settle();
        for (before, now) in self.before.iter_mut().zip(settled) {
            before.memory_bytes = now.memory_bytes;
        }
        self.heaps = self.measure_heaps();
    }

    /// Prints the figures of each stretch. One of `requests` has just ended, and `load` runs another.
    pub fn check(mut self, mut requests: u32, mut load: impl FnMut(u32)) {
        for _ in 1..STRETCHES {
            if self.has_stayed_flat(requests) {
                return;
            }
            self.mark_warm();
            requests *= 2;
            load(requests);
        }
        assert!(
            self.has_stayed_flat(requests),
            "memory has grown in each of {STRETCHES} stretches"
        );
    }

    fn has_stayed_flat(&self, requests: u32) -> bool {
        self.is_footprint_flat() & self.are_heaps_flat(requests)
    }

    /// A rank that has replaced a killed one has no earlier figure, and is left out.
    fn are_heaps_flat(&self, requests: u32) -> bool {
        let mut is_flat = true;
        for (index, (process, after)) in self.measure_heaps().into_iter().enumerate() {
            let Some(&(_, before)) = self.heaps.iter().find(|(it, _)| *it == process) else {
                continue;
            };
            let name = if index == 0 { "launcher" } else { "rank" };
            println!("{name:8}  live heap {before} B -> {after} B");
            is_flat &= after <= before + HEAP_SLACK_PER_REQUEST * u64::from(requests);
        }
        is_flat
    }

    fn measure_heaps(&self) -> Vec<(Process, u64)> {
        let processes = [vec![self.served.launch.process()], self.served.ranks()].concat();
        let bytes = self.probe.live_bytes(&processes);
        processes.into_iter().zip(bytes).collect()
    }

    /// Waits for spare threads and connections to end, and panics if they do not.
    fn settle(&self) -> [Footprint; 2] {
        let mut after = self.before;
        let has_settled = holds_within(SETTLING, Duration::from_millis(100), || {
            after = measure(self.served);
            self.before.iter().zip(&after).all(|(before, after)| {
                after.descriptors <= before.descriptors && after.threads <= before.threads
            })
        });
        assert!(has_settled, "something leaks:\n{}", self.describe(after));
        after
    }

    fn describe(&self, after: [Footprint; 2]) -> String {
        let rows = [(0, "launcher"), (1, "ranks")].map(|(index, name)| {
            let (before, after) = (self.before[index], after[index]);
            format!(
                "{name:8}  descriptors {} -> {}, threads {} -> {}, memory {} -> {}",
                before.descriptors,
                after.descriptors,
                before.threads,
                after.threads,
                Bytes(before.memory_bytes),
                Bytes(after.memory_bytes),
            )
        });
        rows.join("\n")
    }

    fn is_footprint_flat(&self) -> bool {
        let after = self.settle();
        println!("{}", self.describe(after));
        let mut pairs = self.before.iter().zip(&after);
        pairs.all(|(before, after)| after.memory_bytes <= before.memory_bytes + RESIDENT_SLACK)
    }
}

/// The launcher's, and the most of any rank: one that is new must not hide a survivor's growth.
fn measure(served: &Served) -> [Footprint; 2] {
    let ranks = served.ranks().into_iter().map(|rank| rank.footprint());
    let most = ranks.reduce(|one, other| Footprint {
        descriptors: one.descriptors.max(other.descriptors),
        threads: one.threads.max(other.threads),
        memory_bytes: one.memory_bytes.max(other.memory_bytes),
    });
    [served.launch.process().footprint(), most.expect("the server has ranks")]
}
