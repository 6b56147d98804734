//! What the launcher and the ranks hold after the load, against what they held before.

use std::time::Duration;

use crynux_launch::util::units::Bytes;
use crynux_tests::{Footprint, Served, holds_within};

/// For what the allocator keeps.
const SLACK: u64 = 8 << 20;
/// The server's spare threads end after ten idle seconds.
const SETTLING: Duration = Duration::from_secs(60);
/// The heap and the cache keep the size of their busiest moment, which may come late in one stretch
/// of load. A leak shows in every stretch.
const STRETCHES: usize = 4;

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

    /// Prints the figures of each stretch. `load_again` repeats the one that has just ended.
    pub fn check(mut self, mut load_again: impl FnMut()) {
        for _ in 1..STRETCHES {
            if self.has_stayed_flat() {
                return;
            }
            self.mark_warm();
            load_again();
        }
        assert!(self.has_stayed_flat(), "memory has grown in each of {STRETCHES} stretches");
    }

    fn has_stayed_flat(&self) -> bool {
        let mut after = self.before;
        let has_settled = holds_within(SETTLING, Duration::from_millis(100), || {
            after = measure(self.served);
            self.before.iter().zip(&after).all(|(before, after)| {
                after.descriptors <= before.descriptors && after.threads <= before.threads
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
        assert!(has_settled, "something leaks:\n{}", rows.join("\n"));
        println!("{}", rows.join("\n"));
        let mut pairs = self.before.iter().zip(&after);
        pairs.all(|(before, after)| after.memory_bytes <= before.memory_bytes + SLACK)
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
