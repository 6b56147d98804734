//! The supervisor's state as the status page reports it. Nothing here controls the ranks.

use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;

use super::rank::{Membership, Process, Shard};
use super::{Action, Phase, Supervisor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupState {
    /// There is no model, and none has ever served.
    Unused,
    /// On the way to serving for the first time.
    Starting,
    Serving,
    /// Changing to another model.
    Swapping,
    /// The ranks have served, but could not load the latest model, and wait for another.
    Vacant,
    Recovering,
    Halted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RankState {
    Down,
    Starting,
    Joining,
    Loading,
    /// Waiting for its peers.
    Waiting,
    Serving,
    Lost,
}

/// Something that a group warned of or halted for, and what became of it.
#[derive(Clone, Debug)]
pub struct Fault {
    pub cause: Arc<str>,
    /// What the supervisor set out to do about it, such as "replacing it, restart 1 of 10".
    pub response: Option<Arc<str>>,
    pub at: Instant,
    /// When the group next served. It equals `at` if the group never stopped serving.
    pub served_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct History {
    /// True from an incident until the group serves again.
    pub is_recovering: bool,
    has_served: bool,
    last_fault: Option<Fault>,
}

impl History {
    pub fn record(&mut self, phase: Phase, actions: &[Action], now: Instant) {
        self.has_served |= phase == Phase::Serving;
        self.is_recovering &= !matches!(phase, Phase::Serving | Phase::NoModel);
        for action in actions {
            match action {
                Action::LoadFailed(cause) | Action::SlotLost { cause, .. } => {
                    self.record_fault(cause, None, now)
                }
                Action::Halt(halt) => self.record_fault(&halt.to_string(), None, now),
                _ => {}
            }
        }
        if let (Phase::Serving, Some(fault)) = (phase, &mut self.last_fault) {
            fault.served_at.get_or_insert(now);
        }
    }

    fn record_fault(&mut self, cause: &str, response: Option<&str>, at: Instant) {
        let (cause, response) = (cause.into(), response.map(Into::into));
        self.last_fault = Some(Fault { cause, response, at, served_at: None });
    }
}

impl Supervisor {
    /// Tells the operator of a fault, in the log and on the status page.
    pub(super) fn warn(&mut self, cause: &str, response: Option<&str>) {
        self.history.record_fault(cause, response, self.now);
        let text = response.map_or_else(|| cause.into(), |response| format!("{cause}; {response}"));
        self.actions.push(Action::Warn(text));
    }

    pub fn state(&self) -> GroupState {
        match self.phase {
            Phase::Halted => GroupState::Halted,
            Phase::Serving => GroupState::Serving,
            _ if self.ranks.iter().any(|rank| rank.lost_machine.is_some()) => {
                GroupState::Recovering
            }
            Phase::NoModel if self.history.has_served => GroupState::Vacant,
            Phase::NoModel => GroupState::Unused,
            _ if self.history.is_recovering => GroupState::Recovering,
            _ if self.history.has_served => GroupState::Swapping,
            _ => GroupState::Starting,
        }
    }

    /// The state of a slot that the plan uses.
    pub fn rank_state(&self, slot: usize) -> RankState {
        let rank = &self.ranks[slot];
        match (rank.process, rank.membership, rank.shard) {
            (Process::Lost, ..) => RankState::Lost,
            _ if self.phase == Phase::Halted => RankState::Down,
            (
                Process::Down { .. } | Process::Probing | Process::Dying | Process::Unreachable,
                ..,
            ) => RankState::Down,
            (Process::Starting, ..) => RankState::Starting,
            (_, _, Shard::Loading { .. }) => RankState::Loading,
            (_, Membership::Joining, _) => RankState::Joining,
            _ if self.phase == Phase::Serving => RankState::Serving,
            _ => RankState::Waiting,
        }
    }

    pub fn rank_restarts(&self, slot: usize) -> u32 {
        self.ranks[slot].spawned.saturating_sub(1)
    }

    pub fn last_fault(&self) -> Option<Fault> {
        self.history.last_fault.clone()
    }
}
