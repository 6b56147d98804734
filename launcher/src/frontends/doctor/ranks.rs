//! Starts a rank in every slot, as a launch does, and has each open its device.

use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use crynux_protocol::failure::FailureKind;
use crynux_protocol::message::{Command, Device, LoadedLibrary, Report};

use super::facts::KernelOutcome;
use crate::devices::Machine;
use crate::ranks::host::{Host, HostEvent, RankEnvironment};

/// The libraries that a rank ran its kernel on, or why it ran none.
pub type Outcome = Result<Vec<LoadedLibrary>, KernelOutcome>;

/// Returns an outcome for each slot, after stopping the ranks.
pub fn open_all(machine: &Machine, program: &Path, timeout: Duration) -> Vec<Outcome> {
    let (sender, events) = mpsc::channel();
    let notify = move |slot, event| drop(sender.send((slot, event)));
    let mut host = Host::new(machine.clone(), program.into(), notify);
    let mut outcomes = vec![None; machine.slots.len()];
    for (slot, outcome) in outcomes.iter_mut().enumerate() {
        match host.spawn(slot, &RankEnvironment::default()) {
            Ok(()) => host.send(slot, &Command::Open(machine.slots[slot].device.clone())),
            Err(error) => *outcome = Some(Err(KernelOutcome::NotStarted(error.to_string()))),
        }
    }
    let deadline = Instant::now() + timeout;
    while outcomes.contains(&None) {
        let left = deadline.saturating_duration_since(Instant::now());
        let Ok((slot, event)) = events.recv_timeout(left) else { break };
        outcomes[slot].get_or_insert_with(|| outcome_of(event, &machine.slots[slot].device));
    }
    outcomes
        .into_iter()
        .map(|outcome| outcome.unwrap_or(Err(KernelOutcome::Hung(timeout))))
        .collect()
}

fn outcome_of(first: HostEvent, wanted: &Device) -> Outcome {
    Err(match first {
        HostEvent::Report(Report::Opened(runtime)) => match runtime.device {
            opened if opened == *wanted => return Ok(runtime.libraries),
            Device::Cuda { uuid } => {
                KernelOutcome::Failed(format!("it opened another card, {uuid}"))
            }
            Device::Cpu { .. } => KernelOutcome::Failed("it opened another device".into()),
        },
        HostEvent::Report(Report::Failed { failure, .. }) => match failure.kind {
            FailureKind::OutOfMemory => KernelOutcome::OutOfMemory(failure.message),
            _ => KernelOutcome::Failed(failure.message),
        },
        HostEvent::Exited(exit) => KernelOutcome::Died(format!("{exit}{}", exit.last_output())),
        HostEvent::ProtocolError(why) => {
            KernelOutcome::Failed(format!("its answer is unreadable: {why}"))
        }
        _ => KernelOutcome::Failed("it sent an unexpected message".into()),
    })
}
