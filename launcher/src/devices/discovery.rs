//! Finds the devices for the ranks, from the options, the environment and the driver.

use std::env;

use crynux_protocol::message::Device;

use super::card::{Card, CardState, MIB};
use super::host_memory::{self, HostMemory};
use super::selection::{Selection, select};
use super::visibility::{self, Visible};
use super::{DeviceError, DeviceKind, DeviceOptions, Machine, OtherMachine, Platform, Slot};
use super::{cpu, cuda_order, nvml, smi_csv};

pub(super) enum Discovered {
    Cpu { reason: &'static str },
    Cuda(Selection),
}

impl Machine {
    /// Finds this machine's devices.
    pub fn discover(options: &DeviceOptions) -> Result<Machine, DeviceError> {
        Machine::describe(options, &OtherMachine::default())
    }

    /// Like [`Self::discover`], but `other` may override the list of GPUs and the platform.
    pub fn describe(options: &DeviceOptions, other: &OtherMachine) -> Result<Machine, DeviceError> {
        let slots = match discover_devices(options, other)? {
            Discovered::Cpu { .. } => cpu::slots(options),
            Discovered::Cuda(selection) => {
                let available = other.gpus_from.is_none().then(host_memory::available_bytes);
                cuda_slots(&selection.selected, options, available.unwrap_or(0))
            }
        };
        Ok(Machine::new(slots, other.platform.unwrap_or_else(Platform::detect)))
    }
}

fn cuda_slots(cards: &[Card], options: &DeviceOptions, available_bytes: u64) -> Vec<Slot> {
    let ranks_per_card = options.ranks.filter(|_| options.share_gpu).unwrap_or(1);
    let slot = |card: &Card| Slot {
        device: Device::Cuda { uuid: card.uuid.clone() },
        name: card.name.clone(),
        free_bytes: card.free_mib * MIB / ranks_per_card as u64,
        architecture: card.architecture,
        host: HostMemory { available_bytes, slots: cards.len() * ranks_per_card },
    };
    cards.iter().flat_map(|card| vec![slot(card); ranks_per_card]).collect()
}

pub(super) fn discover_devices(
    options: &DeviceOptions,
    other: &OtherMachine,
) -> Result<Discovered, DeviceError> {
    let wanted_by = option_that_wants_gpus(options, other);
    if options.device == DeviceKind::Cpu {
        return match wanted_by {
            Some(option) => Err(DeviceError::NotForCpu(option)),
            None => Ok(Discovered::Cpu { reason: "--device cpu was given" }),
        };
    }
    let variable = env::var_os("CUDA_VISIBLE_DEVICES");
    let variable = variable.as_ref().map(|value| value.to_string_lossy());
    if wanted_by.is_none() && variable.as_deref().is_some_and(visibility::hides_all) {
        return Ok(Discovered::Cpu { reason: "CUDA_VISIBLE_DEVICES hides every GPU" });
    }

    let all = match &other.gpus_from {
        Some(path) => smi_csv::read(path)
            .map_err(|problem| DeviceError::File { path: path.clone(), problem })?,
        None => match (nvml::list_cards().map_err(DeviceError::Driver)?, wanted_by) {
            (Some(cards), _) => cards,
            (None, Some(wanted_by)) => return Err(DeviceError::NoDriver { wanted_by }),
            (None, None) => return Ok(Discovered::Cpu { reason: "there is no NVIDIA driver" }),
        },
    };
    let Some(value) = variable else {
        return select(&all, all.iter().collect(), options).map(Discovered::Cuda);
    };

    let mut visible =
        visibility::visible_devices(&value, &all).map_err(DeviceError::VisibleDevices)?;
    let in_bus_order = env::var_os("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID");
    if visible.by_number && !visible.cards.is_empty() && !in_bus_order && is_mixed(&all) {
        let uuids = other.gpus_from.is_none().then(cuda_order::visible_uuids).flatten();
        renumber(&mut visible, uuids, &all);
    }
    for warning in &visible.warnings {
        tracing::warn!("{warning}");
    }
    select(&all, visible.cards, options).map(Discovered::Cuda)
}

fn option_that_wants_gpus(options: &DeviceOptions, other: &OtherMachine) -> Option<&'static str> {
    [
        (options.device == DeviceKind::Cuda, "--device cuda"),
        (options.gpus.is_some(), "--gpus"),
        (options.share_gpu, "--share-gpu"),
        (other.gpus_from.is_some(), "--gpus-from"),
    ]
    .into_iter()
    .find_map(|(given, option)| given.then_some(option))
}

/// CUDA numbers cards as NVML does only if they are alike and it can open them all.
fn is_mixed(all: &[Card]) -> bool {
    all.iter().any(|card| card.name != all[0].name || card.state != CardState::Usable)
}

/// Puts the cards that CUDA says it shows in place of those that have the same numbers in NVML.
fn renumber<'a>(visible: &mut Visible<'a>, cuda_uuids: Option<Vec<String>>, all: &'a [Card]) {
    let find = |uuid: &String| all.iter().find(|card| card.uuid == *uuid);
    match cuda_uuids.and_then(|uuids| uuids.iter().map(find).collect()) {
        Some(cards) => visible.cards = cards,
        None => visible.warnings.push(
            "reading CUDA_VISIBLE_DEVICES in nvidia-smi's order, but CUDA may number mixed cards \
             differently; use UUIDs or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
                .into(),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_share_a_card_divide_its_memory() {
        let cards = Card::examples(&[("A", 900)]);
        let options = DeviceOptions { ranks: Some(3), share_gpu: true, ..Default::default() };
        let slot = Slot {
            device: Device::Cuda { uuid: "GPU-0a".into() },
            name: "A".into(),
            free_bytes: 300 * MIB,
            architecture: None,
            host: HostMemory { available_bytes: 7, slots: 3 },
        };
        assert_eq!(cuda_slots(&cards, &options, 7), vec![slot; 3]);
    }

    #[test]
    fn cuda_decides_what_integers_mean_among_mixed_cards() {
        let all = Card::examples(&[("slow", 8), ("fast", 24)]);
        let mut visible = visibility::visible_devices("0", &all).unwrap();
        renumber(&mut visible, None, &all);
        assert_eq!((&visible.cards[..], visible.warnings.len()), (&[&all[0]][..], 1));
        renumber(&mut visible, Some(vec!["GPU-1a".into()]), &all);
        assert_eq!(visible.cards, [&all[1]]);
    }
}
