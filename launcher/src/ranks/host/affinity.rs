//! Keeps a process on its card's NUMA node. Linux then takes its memory from that node too.

use std::process::Command;

use crynux_protocol::message::Device;

use crate::devices::{Cpus, numa_node};
use crate::util::os;

/// Pins the command to the CPUs near its card before it starts, so every thread inherits that.
pub fn pin_near(device: &Device, command: &mut Command) {
    if let Some(cpus) = pinning(device) {
        os::set_affinity(command, cpus.to_cpu_set());
    }
}

/// The CPUs for a process on this device, or `None` if it may run anywhere.
pub fn pinning(device: &Device) -> Option<Cpus> {
    let Device::Cuda { uuid } = device else { return None };
    intersect(&allowed_cpus()?, &numa_node(uuid)?.cpus)
}

pub fn allowed_cpus() -> Option<Cpus> {
    os::affinity().map(|mask| Cpus::from_cpu_set(&mask))
}

fn intersect(allowed: &Cpus, node: &Cpus) -> Option<Cpus> {
    Some(Cpus(&allowed.0 & &node.0)).filter(|both| !both.0.is_empty() && both != allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pinning_only_narrows_and_never_to_nothing() {
        let allowed = Cpus((2..6).collect());
        let near = |node: std::ops::Range<usize>| intersect(&allowed, &Cpus(node.collect()));
        assert_eq!(near(4..8), Some(Cpus([4, 5].into())));
        assert_eq!(near(6..8), None);
        assert_eq!(near(0..8), None);
    }
}
