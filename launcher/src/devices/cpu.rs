//! The cores and memory that this process may really use, divided among CPU ranks.

use std::fs;
use std::thread::available_parallelism;

use super::{DeviceOptions, Slot, host_memory};

pub(super) fn slots(options: &DeviceOptions) -> Vec<Slot> {
    let ranks = options.ranks.unwrap_or(1).max(1);
    // The standard library counts both the affinity mask and the cgroup's quota.
    let cores = available_parallelism().map_or(1, usize::from);
    let threads = options.threads.unwrap_or(cores / ranks).max(1);
    vec![Slot::cpu(model_name(), threads, host_memory::available_bytes() / ranks as u64); ranks]
}

fn model_name() -> String {
    let text = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let line = text.lines().find(|line| line.starts_with("model name"));
    line.and_then(|line| line.split_once(':')).map_or("CPU", |(_, name)| name.trim()).into()
}

#[cfg(test)]
mod tests {
    use crynux_protocol::message::Device;

    use super::*;

    #[test]
    fn every_rank_gets_a_thread() {
        let cores = available_parallelism().unwrap().get();
        let slots = slots(&DeviceOptions { ranks: Some(cores + 1), ..Default::default() });
        assert_eq!(slots.len(), cores + 1);
        assert_eq!(slots[0].device, Device::Cpu { threads: 1 });
    }
}
