//! One GPU as the driver lists it.

use serde::Serialize;

pub(super) const MIB: u64 = 1 << 20;

/// A GPU as `nvidia-smi` lists it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Card {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    pub total_mib: u64,
    pub free_mib: u64,
    /// Its compute capability, as in `sm_86`.
    #[serde(skip)]
    pub architecture: Option<u32>,
    #[serde(skip)]
    pub(super) state: CardState,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum CardState {
    Usable,
    /// Divided into MIG instances, between which NCCL does not work.
    Partitioned,
    /// NVML counts the card but cannot describe it, so its other fields may be blank.
    Faulty(String),
}

#[cfg(test)]
impl Card {
    /// Idle cards of the given names and sizes, with the UUIDs `GPU-0a`, `GPU-1a` and so on.
    pub(super) fn examples(models: &[(&str, u64)]) -> Vec<Card> {
        let card = |(index, &(name, total_mib)): (u32, &(&str, u64))| Card {
            index,
            uuid: format!("GPU-{index}a"),
            name: name.into(),
            total_mib,
            free_mib: total_mib,
            architecture: None,
            state: CardState::Usable,
        };
        (0..).zip(models).map(card).collect()
    }
}
