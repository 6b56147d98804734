//! The NUMA node of each card. It is recorded as the cards are listed, so that starting a rank
//! never waits for the driver.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Mutex, PoisonError};

use nvml_wrapper::Device;
use rustix::thread::CpuSet;
use serde::{Serialize, Serializer};

/// `NVML_AFFINITY_SCOPE_NODE`.
const NODE_SCOPE: u32 = 0;
/// NVML is asked for no more CPUs than a `CpuSet` holds.
const MASK_WORDS: usize = CpuSet::MAX_CPU / 64;

static NODES: Mutex<BTreeMap<String, NumaNode>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct NumaNode {
    pub id: Option<usize>,
    /// The set is never empty. On a machine of one node, these are all of its CPUs.
    pub cpus: Cpus,
}

/// A set of CPUs, which prints as `taskset -c` reads it: `0-7,16`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cpus(pub BTreeSet<usize>);

/// `None` if the driver named no node when the card was listed.
pub fn numa_node(uuid: &str) -> Option<NumaNode> {
    NODES.lock().unwrap_or_else(PoisonError::into_inner).get(uuid).cloned()
}

pub(super) fn record(uuid: &str, device: &Device) {
    let cpus = device.cpu_affinity_within_scope(MASK_WORDS, NODE_SCOPE).unwrap_or_default();
    // `numa_node_id` is for cards whose own memory is a node.
    let nodes = device.memory_affinity(MASK_WORDS, NODE_SCOPE).unwrap_or_default();
    let node = NumaNode { id: set_bits(&nodes).next(), cpus: Cpus(set_bits(&cpus).collect()) };
    if !node.cpus.0.is_empty() {
        NODES.lock().unwrap_or_else(PoisonError::into_inner).insert(uuid.into(), node);
    }
}

fn set_bits(mask: &[u64]) -> impl Iterator<Item = usize> {
    (0..mask.len() * 64).filter(|bit| (mask[bit / 64] >> (bit % 64)) & 1 == 1)
}

impl Cpus {
    pub fn from_cpu_set(set: &CpuSet) -> Self {
        Self((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
    }

    pub fn to_cpu_set(&self) -> CpuSet {
        let mut set = CpuSet::new();
        self.0.iter().for_each(|&cpu| set.set(cpu));
        set
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<_> = self.0.iter().collect();
        let runs = cpus.chunk_by(|a, b| **a + 1 == **b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            alone => alone[0].to_string(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

impl Serialize for Cpus {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_is_read_across_its_words() {
        let mut mask = [0; MASK_WORDS];
        (mask[0], mask[1], mask[15]) = (0b1011 | 1 << 63, 0b11, 1 << 63);
        let cpus = Cpus(set_bits(&mask).collect());
        assert_eq!(cpus.to_string(), "0-1,3,63-65,1023");
        assert_eq!(Cpus::from_cpu_set(&cpus.to_cpu_set()), cpus);
    }
}
