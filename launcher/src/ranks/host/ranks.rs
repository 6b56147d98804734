//! The rank processes of one machine, by slot.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crynux_protocol::message::{
    BUILD_VARIABLE, Command, Device, PROGRESS_VARIABLE, Report, SOCKET_VARIABLE,
};
use crynux_protocol::progress::{Progress, ProgressRecord};
use serde::{Deserialize, Serialize};

use super::RankEnvironment;
use super::link::{self, Link};
use crate::devices::{self, CardHealth, Machine};
use crate::ranks::install;
use crate::util::os;
use crate::util::process::{Child, Exit};

/// A rank on a card that has left the bus may never die.
const FINAL_WAIT: Duration = Duration::from_secs(4);

/// Something that happened to a slot. `Exited` is the last event of each process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum HostEvent {
    Report(Report),
    /// A frame could not be encoded or decoded.
    ProtocolError(String),
    Exited(Exit),
    Probed(CardHealth),
    /// The slot's machine is lost, with whatever ran there.
    MachineLost(String),
    MachineReturned {
        device: Device,
        machine: String,
    },
}

/// What can be seen of a rank without its help.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observation {
    pub progress: Progress,
    pub stopped: bool,
}

/// An observation, with the figures that only the status page shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankSnapshot {
    pub observation: Observation,
    pub pid: u32,
    pub peak_resident_bytes: Option<u64>,
}

pub struct Host {
    machine: Machine,
    program: PathBuf,
    is_networked: bool,
    processes: BTreeMap<usize, RankProcess>,
    notify: Arc<dyn Fn(usize, HostEvent) + Send + Sync>,
}

struct RankProcess {
    child: Child,
    link: Link,
    record: ProgressRecord,
    /// Disconnects once the process is reaped.
    gone: mpsc::Receiver<()>,
}

impl RankProcess {
    fn observe(&self) -> Observation {
        Observation { progress: self.record.read(), stopped: self.child.is_stopped() }
    }
}

impl Host {
    pub fn new(
        machine: Machine,
        program: PathBuf,
        notify: impl Fn(usize, HostEvent) + Send + Sync + 'static,
    ) -> Self {
        let (is_networked, processes, notify) = (false, BTreeMap::new(), Arc::new(notify));
        Self { machine, program, is_networked, processes, notify }
    }

    /// Whether its ranks must meet those of other machines.
    pub fn networked(mut self, is_networked: bool) -> Self {
        self.is_networked = is_networked;
        self
    }

    pub fn spawn(&mut self, slot: usize, environment: &RankEnvironment) -> io::Result<()> {
        let record_file = os::memfd(c"crynux-progress")?;
        let record = ProgressRecord::map(&record_file)?;
        let notify = self.notify.clone();
        let (link, listener) = link::open(move |report| {
            notify(
                slot,
                report.map_or_else(
                    |bad| HostEvent::ProtocolError(bad.to_string()),
                    HostEvent::Report,
                ),
            );
        })?;

        let mut command = std::process::Command::new(&self.program);
        // The argument is only for people who read a process list.
        command.arg(format!("--slot={slot}")).env(SOCKET_VARIABLE, &listener.address.path);
        let keep: Vec<_> =
            listener.address.descriptor().into_iter().chain([record_file.as_raw_fd()]).collect();
        command.env(PROGRESS_VARIABLE, record_file.as_raw_fd().to_string());
        command.env(BUILD_VARIABLE, install::Build::current().id);
        environment.apply(&mut command, &self.machine, slot, self.is_networked);
        super::pin_near(&self.machine.slots[slot].device, &mut command);

        let (notify, (alive, gone)) = (self.notify.clone(), mpsc::channel());
        let on_exit = move |exit: Option<Exit>| {
            drop(listener);
            exit.into_iter().for_each(|exit| notify(slot, HostEvent::Exited(with_remedy(exit))));
            drop(alive);
        };
        let on_line = move |_, line: &[u8]| log(slot, String::from_utf8_lossy(line).trim_end());
        let child = Child::spawn(command, &keep, on_line, on_exit).map_err(|error| {
            let mut text = format!("{}: {error}", self.program.display());
            if error.kind() == io::ErrorKind::NotFound {
                text = format!("{text}; {}", install::REMEDY);
            }
            io::Error::new(error.kind(), text)
        })?;
        tracing::debug!(rank = slot, pid = child.pid(), "started");
        self.processes.insert(slot, RankProcess { child, link, record, gone });
        Ok(())
    }

    pub fn send(&self, slot: usize, command: &Command) {
        if let Some(Err(error)) = self.processes.get(&slot).map(|rank| rank.link.send(command)) {
            (self.notify)(slot, HostEvent::ProtocolError(error.to_string()));
        }
    }

    /// Sends SIGKILL at once, since a rank has nothing to save.
    pub fn kill(&self, slot: usize) {
        self.processes.get(&slot).inspect(|rank| rank.child.kill());
    }

    /// Drops the record of a process whose exit has been reported.
    pub fn forget(&mut self, slot: usize) {
        self.processes.remove(&slot);
    }

    /// Asks NVML about the slot's card, on another thread.
    pub fn probe(&self, slot: usize) {
        if let Device::Cuda { uuid } = self.machine.slots[slot].device.clone() {
            let notify = self.notify.clone();
            std::thread::spawn(move || notify(slot, HostEvent::Probed(devices::probe_card(&uuid))));
        }
    }

    pub fn observe(&self) -> Vec<(usize, Observation)> {
        self.processes.iter().map(|(&slot, rank)| (slot, rank.observe())).collect()
    }

    pub fn snapshot(&self, slot: usize) -> Option<RankSnapshot> {
        self.processes.get(&slot).map(|rank| RankSnapshot {
            observation: rank.observe(),
            pid: rank.child.pid(),
            peak_resident_bytes: rank.child.peak_resident_bytes(),
        })
    }

    /// Kills every rank and waits, for a while, until they are gone.
    pub fn stop(&mut self) {
        self.processes.values().for_each(|rank| rank.child.kill());
        let deadline = std::time::Instant::now() + FINAL_WAIT;
        for rank in std::mem::take(&mut self.processes).into_values() {
            let _ = rank
                .gone
                .recv_timeout(deadline.saturating_duration_since(std::time::Instant::now()));
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The loader names a library that it cannot find, but not how to get it.
fn with_remedy(mut exit: Exit) -> Exit {
    let is_loaders = |line: &&mut String| line.contains("error while loading shared libraries");
    if let Some(line) = exit.last_lines.last_mut().filter(is_loaders) {
        *line = format!("{line}; {}", install::REMEDY);
    }
    exit
}

/// A rank's own lines start with their level. The rest come from its libraries.
fn log(rank: usize, line: &str) {
    match line.trim_start().split_once(' ') {
        Some(("DEBUG", text)) => tracing::debug!(rank, "{text}"),
        Some(("INFO", text)) => tracing::info!(rank, "{text}"),
        Some(("WARN" | "ERROR", text)) => tracing::warn!(rank, "{text}"),
        _ if line.trim().is_empty() => {}
        // libtorch warns of the stock worker's small workspace, on which the results depend.
        _ if line.contains("unified CUBLASLT workspace") => tracing::debug!(rank, "{line}"),
        _ => tracing::info!(rank, "{line}"),
    }
}
