//! The messages between launchers. A rank's commands and reports travel inside them, unchanged.

use std::ops::Range;

use crynux_protocol::message::Command;
use serde::{Deserialize, Serialize};

use super::ClusterConfig;
use crate::devices::{Machine, Platform, Slot};
use crate::ranks::host::{self, HostEvent, RankEnvironment, RankSnapshot};
use crate::util::process::Exit;

/// A follower's first frame. It is JSON, as is the answer, so that any two builds can read them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub build: String,
    pub purpose: Purpose,
    pub machines: usize,
    pub number: usize,
    pub hostname: String,
    /// The kernel's boot id, which is the same for all launchers on one machine.
    pub boot: String,
    pub slots: Vec<Slot>,
    pub may_share_a_card: bool,
    /// The models given with `--model` and `--draft`, a folder by its absolute path.
    pub models: Vec<String>,
}

/// What a cluster runs: the engine's ranks, or a program under `exec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Ranks,
    Program,
}

impl Hello {
    pub fn new(
        purpose: Purpose,
        config: &ClusterConfig,
        machine: &Machine,
        may_share_a_card: bool,
    ) -> Self {
        let (hostname, boot) = host::identity();
        Self {
            build: crate::ranks::install::version().into(),
            purpose,
            machines: config.machines,
            number: config.number,
            hostname,
            boot,
            slots: machine.slots.clone(),
            may_share_a_card,
            models: Vec::new(),
        }
    }

    pub fn name(&self) -> String {
        format!("machine {} ({})", self.number, self.hostname)
    }
}

/// All the machines' slots, in the order of their numbers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterSlots {
    pub slots: Vec<Slot>,
    /// The slots of the machine that holds this value.
    pub own: Range<usize>,
    /// What the leader calls the models.
    pub models: Vec<String>,
    /// Whether ranks must meet over a real network, and not on loopback.
    pub is_networked: bool,
}

impl ClusterSlots {
    pub fn alone(machine: &Machine) -> Self {
        let slots = machine.slots.clone();
        Self { own: 0..slots.len(), slots, models: Vec::new(), is_networked: false }
    }

    pub fn machine(&self) -> Machine {
        Machine::new(self.slots.clone(), Platform::detect())
    }
}

/// From the leader to a follower.
#[derive(Debug, Serialize, Deserialize)]
pub enum LeaderMessage {
    /// The first message, sent once every machine has joined.
    Begin(ClusterSlots),
    /// The leader has had a SIGTERM, and is finishing its tasks.
    Draining,
    /// The last message, with the leader's exit code and error if it has failed.
    Shutdown(Option<(u8, String)>),
    /// Another launcher has joined with the follower's number.
    Replaced,

    Spawn {
        slot: usize,
        environment: RankEnvironment,
    },
    Send {
        slot: usize,
        command: Command,
    },
    /// The leader's digests of the files of a load that has been sent.
    Digests {
        slot: usize,
        load_id: u64,
        digests: Result<Vec<String>, String>,
    },
    Kill {
        slot: usize,
    },
    Probe {
        slot: usize,
    },
    /// Ends every rank, and is answered by [`FollowerMessage::Stopped`].
    Stop,

    /// This message and those after it are for `exec`.
    Start(Attempt),
    TerminateAll,
    KillAll,
    /// The leader has had this signal, and the follower is to end as if it had too.
    Signal(i32),
}

/// One start of all of a program's processes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Attempt {
    /// The same in every attempt.
    pub run_id: String,
    pub restarts: u32,
    pub port: u16,
}

/// From a follower to the leader.
#[derive(Debug, Serialize, Deserialize)]
pub enum FollowerMessage {
    Host(usize, HostEvent),
    /// A snapshot of each of the follower's ranks, sent several times a second.
    Snapshots(Vec<(usize, RankSnapshot)>),
    Stopped,
    Exited {
        rank: usize,
        exit: Exit,
    },
    /// The program could not be started. The reason starts with "cannot".
    CannotRun(String),
}
