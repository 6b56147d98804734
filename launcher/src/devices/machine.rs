//! A machine's selected devices, as one slot for each rank.

use std::ops::Range;

use crynux_protocol::links::LinkSpeed;
use crynux_protocol::message::Device;
use serde::{Deserialize, Serialize};

use super::HostMemory;

/// What the planner and the engine know of the machine.
#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    /// There is at least one slot, and all are of one kind.
    pub slots: Vec<Slot>,
    pub platform: Platform,
    /// How many equal groups the slots form, in order.
    pub replicas: usize,
    /// The speed of an all-gather between a group's cards, if it is known.
    pub links: Option<LinkSpeed>,
}

/// The device of one rank. Slots may name the same card, and then split its memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    pub device: Device,
    /// The card's or the processor's model name.
    pub name: String,
    pub free_bytes: u64,
    /// A card's compute capability, as in `sm_86`, if it is known.
    pub architecture: Option<u32>,
    /// Where a card keeps the experts that it has no room for.
    pub host: HostMemory,
}

impl Slot {
    pub fn cpu(name: String, threads: usize, free_bytes: u64) -> Self {
        let (device, host) = (Device::Cpu { threads }, HostMemory::UNKNOWN);
        Self { device, name, free_bytes, architecture: None, host }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Platform {
    Linux,
    Docker,
    Windows,
}

/// Lists each card once. Slots that share a card must be adjacent.
pub fn card_uuids(slots: &[Slot]) -> Vec<&str> {
    let mut uuids: Vec<_> = slots.iter().filter_map(|slot| slot.device.uuid()).collect();
    uuids.dedup();
    uuids
}

impl Machine {
    pub fn new(slots: Vec<Slot>, platform: Platform) -> Self {
        Self { slots, platform, replicas: 1, links: None }
    }

    /// The compute capability of its cards, if they are older than the RTX 30 series. They then
    /// have neither the kernels of `invariant` nor libtorch's flash attention.
    pub fn architecture_before_ampere(&self) -> Option<u32> {
        self.slots[0].architecture.filter(|&architecture| architecture < 80)
    }

    pub fn slots_of(&self, replica: usize) -> Range<usize> {
        let size = self.slots.len() / self.replicas;
        replica * size..(replica + 1) * size
    }

    /// The first replica, with each slot's free memory lowered to the least among the replicas.
    pub fn one_replica(&self) -> Self {
        let size = self.slots_of(0).len();
        let least = |index: usize| {
            let alike = || self.slots[index..].iter().step_by(size);
            let free_bytes = alike().map(|slot| slot.free_bytes).min().unwrap_or_default();
            let host = HostMemory {
                available_bytes: alike()
                    .map(|it| it.host.available_bytes)
                    .min()
                    .unwrap_or_default(),
                slots: alike().map(|slot| slot.host.slots).fold(1, Ord::max),
            };
            Slot { free_bytes, host, ..self.slots[index].clone() }
        };
        Self { slots: (0..size).map(least).collect(), replicas: 1, ..*self }
    }

    pub fn is_cuda(&self) -> bool {
        self.slots.iter().any(|slot| matches!(slot.device, Device::Cuda { .. }))
    }

    /// Whether several ranks take turns on one card.
    pub fn shares_a_card(&self) -> bool {
        self.is_cuda() && self.slots.windows(2).any(|pair| pair[0].device == pair[1].device)
    }
}
