//! Checks that a machine is compatible with the others before it joins.

use crynux_protocol::message::Device;

use super::{Hello, Purpose};
use crate::devices::{Slot, card_uuids};
use crate::util::units::count;

/// Checks the build first, since another build's hello may have different fields.
pub fn read_hello(frame: &[u8], leader: &Hello) -> Result<Hello, String> {
    let unreadable = |error| format!("a machine's first message is unreadable: {error}");
    let hello: serde_json::Value = serde_json::from_slice(frame).map_err(unreadable)?;
    if hello["build"] != leader.build {
        let [hostname, build] = ["hostname", "build"].map(|key| hello[key].as_str().unwrap_or("?"));
        return Err(format!(
            "machine {} ({hostname}) runs crynux-launch {build}, and {} runs {}; install one \
             build on all",
            hello["number"],
            leader.name(),
            leader.build
        ));
    }
    serde_json::from_value(hello).map_err(unreadable)
}

/// `others` are the machines known so far, the leader first. `new` replaces any that has its
/// number. `is_formed` says whether a plan may already depend on that machine's slots.
pub fn check(new: &Hello, others: &[&Hello], is_formed: bool) -> Result<(), String> {
    let (leader, name, leader_name) = (others[0], new.name(), others[0].name());
    if new.machines != leader.machines || !(1..leader.machines).contains(&new.number) {
        let (theirs, ours) = (new.machines, leader.machines);
        return Err(format!("{name} has --nnodes {theirs}, and {leader_name} has {ours}"));
    }
    if new.purpose != leader.purpose {
        return Err(format!("only one of {name} and {leader_name} runs `exec`"));
    }
    let wanted = kind(&leader.slots[0], new.purpose);
    let mut kinds = new.slots.iter().map(|slot| kind(slot, new.purpose));
    if let Some(other) = kinds.find(|kind| *kind != wanted) {
        return Err(format!("{name} has {other}, and {leader_name} has {wanted}"));
    }
    let is_cpu = matches!(leader.slots[0].device, Device::Cpu { .. });
    if is_cpu && new.purpose == Purpose::Ranks && new.boot != leader.boot {
        return Err(format!(
            "{name} and {leader_name} have no GPUs, and CPU ranks can only meet on one machine"
        ));
    }
    for other in others {
        let has_its_card = |slot: &Slot| other.slots.iter().any(|it| it.device == slot.device);
        if other.number == new.number {
            if is_formed && other.slots.len() != new.slots.len() {
                let now = count(new.slots.len(), "device");
                return Err(format!("{name} is back with {now}, and had {}", other.slots.len()));
            }
        } else if !is_cpu && !new.may_share_a_card && new.slots.iter().any(has_its_card) {
            return Err(format!(
                "{name} and {} use the same card; start one launcher a machine, not one a GPU",
                other.name()
            ));
        }
    }
    Ok(())
}

/// Checks that a returning machine has the same cards, for a plan whose results depend on them.
pub fn check_cards(new: &Hello, others: &[&Hello]) -> Result<(), String> {
    let cards = |hello: &Hello| card_uuids(&hello.slots).join(", ");
    match others.iter().find(|old| old.number == new.number && cards(old) != cards(new)) {
        None => Ok(()),
        Some(old) => Err(format!(
            "{} is back with {}, and had {}; under reference numerics other cards would give \
             different results, so give it those or start all machines again",
            new.name(),
            cards(new),
            cards(old)
        )),
    }
}

/// Describes everything about a device that affects results.
fn kind(slot: &Slot, purpose: Purpose) -> String {
    match (&slot.device, purpose) {
        (Device::Cuda { .. }, _) => slot.name.clone(),
        (Device::Cpu { threads }, Purpose::Ranks) => {
            format!("CPU ranks of {}", count(*threads, "thread"))
        }
        (Device::Cpu { .. }, Purpose::Program) => "CPU ranks".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(number: usize, card: &str, uuids: &[&str]) -> Hello {
        let slot = |uuid: &&str| Slot {
            device: Device::Cuda { uuid: uuid.to_string() },
            name: card.into(),
            free_bytes: 1,
            host: crate::devices::HostMemory::UNKNOWN,
            architecture: None,
        };
        Hello {
            build: "0.1 (build a)".into(),
            purpose: Purpose::Ranks,
            machines: 2,
            number,
            hostname: format!("gpu{number}"),
            boot: number.to_string(),
            slots: uuids.iter().map(slot).collect(),
            may_share_a_card: false,
            models: Vec::new(),
        }
    }

    #[test]
    fn a_machine_that_differs_is_refused_by_name() {
        let (leader, second) = (machine(0, "RTX 4090", &["a"]), machine(1, "RTX 4090", &["b"]));
        let result = |new: Hello, is_formed| check(&new, &[&leader, &second], is_formed);
        assert_eq!(result(machine(1, "RTX 4090", &["c", "d"]), false), Ok(()));
        assert_eq!(result(machine(1, "RTX 4090", &["c"]), true), Ok(()));
        for (new, wanted) in [
            (machine(1, "RTX 3090", &["b"]), "has RTX 3090, and machine 0 (gpu0) has RTX 4090"),
            (machine(1, "RTX 4090", &["a"]), "use the same card"),
            (machine(1, "RTX 4090", &["b", "c"]), "is back with 2 devices, and had 1"),
            (Hello { machines: 3, ..second.clone() }, "has --nnodes 3"),
            (Hello { purpose: Purpose::Program, ..second.clone() }, "runs `exec`"),
        ] {
            let rejection = result(new, true).unwrap_err();
            assert!(
                rejection.contains("machine 1 (gpu1)") && rejection.contains(wanted),
                "{rejection}"
            );
        }
    }

    #[test]
    fn another_build_is_named_whatever_else_it_says() {
        let frame = br#"{"build": "9.0 (build b)", "number": 1, "hostname": "gpu1", "slots": 7}"#;
        let rejection = read_hello(frame, &machine(0, "A", &["a"])).unwrap_err();
        assert!(rejection.starts_with("machine 1 (gpu1) runs crynux-launch 9.0 (build b), and"));
    }
}
