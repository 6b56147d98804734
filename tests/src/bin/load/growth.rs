//! What the launcher and the ranks hold after the load, against what they held before.

use std::time::Duration;

use crynux_launch::units::Bytes;
use crynux_tests::{Footprint, Served, holds_within};

/// For what the allocator keeps.
const SLACK: u64 = 8 << 20;
/// The server's spare threads end after ten idle seconds.
const SETTLING: Duration = Duration::from_secs(60);

pub struct Growth<'a> {
    served: &'a Served,
    before: [Footprint; 2],
}

impl<'a> Growth<'a> {
    pub fn from_now(served: &'a Served) -> Self {
        Self { served, before: measure(served) }
    }

    /// A crowd needs more memory than one client does. Threads and descriptors must all go again.
    pub fn mark_warm(&mut self) {
        for (before, now) in self.before.iter_mut().zip(measure(self.served)) {
            before.memory_bytes = now.memory_bytes;
        }
    }

    /// Returns the figures.
    pub fn check(self) -> String {
        let mut after = self.before;
        let is_flat = holds_within(SETTLING, Duration::from_millis(100), || {
            after = measure(self.served);
            self.before.iter().zip(&after).all(|(before, after)| {
                after.descriptors <= before.descriptors
                    && after.threads <= before.threads
                    && after.memory_bytes <= before.memory_bytes + SLACK
            })
        });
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
        assert!(is_flat, "something leaks:\n{}", rows.join("\n"));
        rows.join("\n")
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
