//! The host memory that this process may really use.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// What a rank's own process takes, and what a load reads through.
const PROCESS_BYTES: u64 = 2 << 30;

/// The memory of the machine that a card is in, which its slots share equally.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostMemory {
    /// 0 if it is not known.
    pub available_bytes: u64,
    pub slots: usize,
}

impl HostMemory {
    pub const UNKNOWN: Self = Self { available_bytes: 0, slots: 1 };

    /// How much all the slots may pin, if no `limit` is given. Pinned memory is never reclaimed, so
    /// an eighth is left to the system.
    pub fn limit(self, limit: Option<u64>) -> u64 {
        let processes = self.slots as u64 * PROCESS_BYTES;
        limit.unwrap_or((self.available_bytes / 8 * 7).saturating_sub(processes))
    }

    /// One slot's part of [`Self::limit`].
    pub fn share(self, limit: Option<u64>) -> u64 {
        self.limit(limit) / self.slots as u64
    }
}

pub(super) fn available_bytes() -> u64 {
    available_memory(Path::new("/"))
}

/// Where one version of cgroups keeps its memory figures.
struct Controller {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The page cache, which counts as used but can be reclaimed.
    reclaimable: [&'static str; 2],
}

const V1: Controller = Controller {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    reclaimable: ["total_active_file", "total_inactive_file"],
};
const V2: Controller = Controller {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    reclaimable: ["active_file", "inactive_file"],
};

impl Controller {
    fn headroom(&self, group: &Path) -> Option<u64> {
        let number = |file| read(&group.join(file)).trim().parse::<u64>().ok();
        let stat = read(&group.join("memory.stat"));
        let cache = self.reclaimable.iter().filter_map(|key| field(&stat, key)).sum();
        Some(number(self.limit)?.saturating_sub(number(self.usage)?.saturating_sub(cache)))
    }
}

/// The least of the system's available memory and the room in each cgroup around this process.
fn available_memory(root: &Path) -> u64 {
    let system = field(&read(&root.join("proc/meminfo")), "MemAvailable:");
    let mut available = system.map_or(u64::MAX, |kib| kib * 1024);
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let (controller, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (V2, group),
            [_, "memory", group] => (V1, group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let headroom = controller.headroom(&root.join(controller.mount).join(group));
            available = available.min(headroom.unwrap_or(u64::MAX));
        }
    }
    available
}

fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|word| *word == key).and(words.next())?.parse().ok()
    })
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in
            [("proc/meminfo", "MemFree: 1 kB\nMemAvailable: 8 kB")].iter().chain(files)
        {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available_memory(root.path())
    }

    #[test]
    fn the_tightest_limit_counts_and_page_cache_does_not() {
        assert_eq!(available_with(&[]), 8192);
        let nested = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/step/memory.current", "10\n"),
            ("sys/fs/cgroup/job/memory.max", "1000\n"),
            ("sys/fs/cgroup/job/memory.current", "900\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 400\ninactive_file 300\nactive_file 200\n"),
        ];
        assert_eq!(available_with(&nested), 600);
        let old_container = [
            ("proc/self/cgroup", "5:cpu:/docker/1\n4:memory:/docker/1\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "200\n"),
        ];
        assert_eq!(available_with(&old_container), 500);
    }
}
