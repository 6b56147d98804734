//! A short hash of everything that moves bits.

use std::collections::BTreeSet;

use crynux_protocol::description::{DType, Description};
use crynux_protocol::message::Device;
use crynux_protocol::plan::{Mode, Numerics, RankPlan};
use sha2::{Digest, Sha256};

use crate::devices::Machine;

pub fn fingerprint(
    model: &Description,
    dtype: DType,
    numerics: Numerics,
    mode: Mode,
    ranks: &[RankPlan],
    machine: &Machine,
) -> String {
    let arithmetic = Description { family: String::new(), ..model.clone() };
    let split_matters = numerics == Numerics::Reference;
    // A device map of any size computes what one rank does.
    let summed_over = if split_matters && mode == Mode::TensorParallel { ranks.len() } else { 1 };
    let devices: BTreeSet<_> = ranks
        .iter()
        .map(|rank| &machine.slots[rank.slot])
        .map(|slot| match slot.device {
            Device::Cpu { threads } => (&slot.name, split_matters.then_some(threads)),
            Device::Cuda { .. } => (&slot.name, None),
        })
        .collect();
    let inputs = (env!("CARGO_PKG_VERSION"), arithmetic, dtype, numerics, summed_over, devices);
    let encoded = serde_json::to_vec(&inputs).expect("plain data serialises");
    Sha256::digest(encoded)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}
