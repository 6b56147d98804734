use crynux_protocol::message::Device;

/// What the planner and the engine know of the machine.
#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    /// At least one, and all of one kind.
    pub slots: Vec<Slot>,
    pub platform: Platform,
}

/// A place for one rank. Slots may name the same card, and then split its memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub device: Device,
    /// The card's or the processor's model name.
    pub name: String,
    pub free_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Platform {
    Linux,
    Docker,
    Windows,
}

impl Machine {
    pub fn is_cuda(&self) -> bool {
        self.slots.iter().any(|slot| matches!(slot.device, Device::Cuda { .. }))
    }

    /// Whether several ranks take turns on one card.
    pub fn shares_a_card(&self) -> bool {
        self.is_cuda() && self.slots.windows(2).any(|pair| pair[0].device == pair[1].device)
    }
}
