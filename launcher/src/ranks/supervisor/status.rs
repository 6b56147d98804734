//! The supervisor's state as the status page reports it. Nothing here controls the ranks.

use std::sync::Arc;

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

#[derive(Default)]
pub(super) struct History {
    /// True from an incident until the group serves again.
    pub is_recovering: bool,
    has_served: bool,
    last_fault: Option<Arc<str>>,
}

impl History {
    pub fn record(&mut self, phase: Phase, actions: &[Action]) {
        self.has_served |= phase == Phase::Serving;
        self.is_recovering &= !matches!(phase, Phase::Serving | Phase::NoModel);
        for action in actions {
            self.last_fault = Some(match action {
                Action::Warn(text) | Action::LoadFailed(text) => text.as_str().into(),
                Action::SlotLost { cause, .. } => cause.as_str().into(),
                Action::Halt(halt) => halt.to_string().into(),
                _ => continue,
            });
        }
    }
}

impl Supervisor {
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

    pub fn last_fault(&self) -> Option<Arc<str>> {
        self.history.last_fault.clone()
    }
}
