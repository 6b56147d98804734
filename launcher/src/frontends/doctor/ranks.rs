//! Starts a rank in every slot, as a launch does, and has each open its device.

use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use crynux_protocol::failure::FailureKind;
use crynux_protocol::message::{Command, Device, LoadedLibrary, Report};
use crynux_protocol::plan::Numerics;

use super::facts::Kernel;
use crate::devices::Machine;
use crate::ranks::host::{Host, HostEvent, Transport};

/// The libraries that a rank ran its kernel on, or why it ran none.
pub type Outcome = Result<Vec<LoadedLibrary>, Kernel>;

/// By slot. The ranks have been stopped when it returns.
pub fn open_all(machine: &Machine, program: &Path, limit: Duration) -> Vec<Outcome> {
    let (sender, events) = mpsc::channel();
    let notify = move |slot, event| drop(sender.send((slot, event)));
    let mut host = Host::new(machine.clone(), program.into(), notify);
    let mut outcomes = vec![None; machine.slots.len()];
    for (slot, outcome) in outcomes.iter_mut().enumerate() {
        match host.spawn(slot, Numerics::default(), Transport::default()) {
            Ok(()) => host.send(slot, &Command::Open(machine.slots[slot].device.clone())),
            Err(error) => *outcome = Some(Err(Kernel::NotStarted(error.to_string()))),
        }
    }
    let deadline = Instant::now() + limit;
    while outcomes.contains(&None) {
        let left = deadline.saturating_duration_since(Instant::now());
        let Ok((slot, event)) = events.recv_timeout(left) else { break };
        outcomes[slot].get_or_insert_with(|| outcome_of(event, &machine.slots[slot].device));
    }
    outcomes.into_iter().map(|outcome| outcome.unwrap_or(Err(Kernel::Hung(limit)))).collect()
}

fn outcome_of(first: HostEvent, wanted: &Device) -> Outcome {
    Err(match first {
        HostEvent::Report(Report::Opened(runtime)) => match runtime.device {
            opened if opened == *wanted => return Ok(runtime.libraries),
            Device::Cuda { uuid } => Kernel::Failed(format!("it opened another card, {uuid}")),
            Device::Cpu { .. } => Kernel::Failed("it opened another device".into()),
        },
        HostEvent::Report(Report::Failed { failure, .. }) => match failure.kind {
            FailureKind::OutOfMemory => Kernel::OutOfMemory(failure.message),
            _ => Kernel::Failed(failure.message),
        },
        HostEvent::Exited(exit) => Kernel::Died(format!("{exit}{}", exit.last_words())),
        HostEvent::Garbled(why) => Kernel::Failed(format!("its answer is unreadable: {why}")),
        _ => Kernel::Failed("it answered out of turn".into()),
    })
}
