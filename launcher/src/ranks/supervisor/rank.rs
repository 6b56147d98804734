//! What the supervisor knows of one slot: a state for each of a rank's three lifetimes.

use std::time::Instant;

use crynux_protocol::message::Device;
use crynux_protocol::plan::Numerics;

use crate::ranks::host::{NcclSettings, Observation};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Process {
    /// There is no process. The next may start at this time, once a plan needs it.
    Down {
        until: Instant,
    },
    /// NVML is being asked whether the card is there and the last process's memory is free.
    Probing,
    Starting,
    Up,
    /// The process has been killed, and has not exited yet.
    Dying,
    /// The slot's machine is lost, and may return.
    Unreachable,
    /// The slot has been given up for good.
    Lost,
}

/// Whether a rank is in its group's current generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    Out,
    Joining,
    Joined,
    Leaving,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shard {
    Empty,
    Loading { load_id: u64 },
    Loaded { load_id: u64, bytes: u64 },
}

#[derive(Clone, Debug)]
pub struct Rank {
    pub device: Device,
    /// The follower that it runs on, or `None` for this machine.
    pub machine: Option<String>,
    /// Why its machine is lost, while it is.
    pub lost_machine: Option<String>,
    pub process: Process,
    /// What set NCCL's variables in its latest process.
    pub started_for: (Numerics, NcclSettings),
    pub has_peer_access: bool,
    pub membership: Membership,
    pub shard: Shard,
    /// The first step of the generation that it has not finished.
    pub next_step: u64,
    pub observed: Observation,
    /// When it last did some work, or was last given some.
    pub last_progress: Instant,
    pub last_heartbeat: Instant,
    /// Whether any process has ever opened the device.
    pub has_opened: bool,
    /// When the last process on the card exited.
    pub exited_at: Option<Instant>,
    /// NVML's error if it could not probe the card, until a process has opened the card again.
    pub nvml_error: Option<String>,
    /// Processes lost since the group last served.
    pub failures: u32,
    /// Processes that crashed outside any client's task, since the slot last finished a task.
    pub crashes: u32,
    /// Processes ever started, except those that only changed NCCL's variables.
    pub spawned: u32,
}

impl Rank {
    pub fn new(device: Device, now: Instant) -> Self {
        Self {
            device,
            machine: None,
            lost_machine: None,
            process: Process::Down { until: now },
            started_for: Default::default(),
            has_peer_access: false,
            membership: Membership::Out,
            shard: Shard::Empty,
            next_step: 0,
            observed: Observation::default(),
            last_progress: now,
            last_heartbeat: now,
            has_opened: false,
            exited_at: None,
            nvml_error: None,
            failures: 0,
            crashes: 0,
            spawned: 0,
        }
    }

    pub fn is_alive(&self) -> bool {
        matches!(self.process, Process::Starting | Process::Up)
    }

    pub fn is_ready_to_join(&self) -> bool {
        self.process == Process::Up && self.membership == Membership::Out
    }

    /// Whether the rank is starting, leaving or exiting, which have timeouts even outside a plan.
    pub fn is_transitioning(&self) -> bool {
        matches!(self.process, Process::Probing | Process::Starting | Process::Dying)
            || self.membership == Membership::Leaving
    }

    pub fn reset_timers(&mut self, now: Instant) {
        (self.last_progress, self.last_heartbeat) = (now, now);
    }

    /// Also resets everything that the previous process held.
    pub fn set_process(&mut self, process: Process, now: Instant) {
        (self.process, self.membership, self.shard) = (process, Membership::Out, Shard::Empty);
        self.observed = Observation::default();
        self.reset_timers(now);
    }

    pub fn observe(&mut self, observed: Observation, now: Instant) {
        if observed.progress.ticks != self.observed.progress.ticks {
            self.last_progress = now;
        }
        if observed.progress.heartbeats != self.observed.progress.heartbeats {
            self.last_heartbeat = now;
        }
        self.observed = observed;
    }

    /// What the rank was doing, for a message.
    pub fn activity(&self) -> &'static str {
        match (self.process, self.membership, self.shard) {
            (Process::Starting, ..) => "while starting",
            (_, _, Shard::Loading { .. }) => "while loading",
            (_, Membership::Joining, _) => "while joining the group",
            (_, Membership::Leaving, _) => "while leaving the group",
            _ => "while idle",
        }
    }
}
