//! A snapshot of the engine's state, for the status page, metrics and reports.

use std::sync::Arc;

use crynux_protocol::links::LinkCheck;
use crynux_protocol::message::Device;
use crynux_protocol::plan::RankPlan;
use serde::Serialize;

use super::{CacheUsage, DraftCounts};
use crate::ranks::host::NcclSettings;
use crate::ranks::supervisor::{Deployment, Fault, GroupState, Phase, RankState};

/// The status of one group, or of the whole engine as its readiest group has it.
#[derive(Clone, Debug)]
pub struct Status {
    pub replica: usize,
    pub phase: Phase,
    pub state: GroupState,
    /// The group's own. For the whole engine's, look through [`Self::groups`].
    pub last_fault: Option<Fault>,
    /// The active model and its plan.
    pub deployment: Option<Arc<Deployment>>,
    /// By rank. The whole engine's status lists the ranks of every group that holds this model.
    pub ranks: Vec<RankStatus>,
    /// Each replica's own status, whichever model it holds. Only the whole engine's has them.
    pub groups: Vec<Status>,
    pub restarts: u32,
    /// `None` unless a model with a paged cache is loaded. The whole engine's is the groups' sum.
    pub cache: Option<CacheUsage>,
    /// How often a task has given up its part of a full cache.
    pub preemptions: u64,
    /// Over all tasks since the engine started.
    pub drafts: DraftCounts,
    pub replay: Option<ReplayProgress>,
    /// Differs from the default once a link check has had to fall back.
    pub nccl: NcclSettings,
    /// What the group found of each transport between its cards.
    pub links: Vec<LinkCheck>,
    pub has_peer_access: bool,
}

#[derive(Clone, Debug)]
pub struct RankStatus {
    /// The rank's number among the ranks of all groups.
    pub number: usize,
    pub replica: usize,
    /// The follower that it runs on, or `None` for this machine.
    pub machine: Option<String>,
    pub device: Device,
    pub plan: RankPlan,
    pub state: RankState,
    /// How often its slot's process has been replaced.
    pub restarts: u32,
    /// `None` between two processes.
    pub pid: Option<u32>,
    pub planned_bytes: u64,
    /// The bytes of weights that the rank has loaded.
    pub weight_bytes: u64,
    pub peak_rss_bytes: Option<u64>,
}

/// How far tasks have come in computing their tokens again, after a fault or a preemption.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ReplayProgress {
    pub tasks: usize,
    pub replayed_tokens: usize,
    /// How many they had generated.
    pub tokens: usize,
}

impl ReplayProgress {
    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            tasks: self.tasks + other.tasks,
            replayed_tokens: self.replayed_tokens + other.replayed_tokens,
            tokens: self.tokens + other.tokens,
        }
    }
}

impl Status {
    /// The engine is as ready as its readiest group.
    pub(super) fn merge(groups: Vec<Self>) -> Self {
        use GroupState::{Halted, Recovering, Serving, Starting, Swapping, Unused, Vacant};
        const BEST_FIRST: [GroupState; 7] =
            [Serving, Swapping, Vacant, Recovering, Starting, Unused, Halted];
        let readiness_order =
            |group: &&Self| BEST_FIRST.iter().position(|&state| state == group.state);
        let best = groups.iter().min_by_key(readiness_order).expect("an engine has a group");
        let best = best.clone();
        let with_same_model = groups.iter().filter(|group| group.has_model_of(&best));
        Self {
            ranks: with_same_model.flat_map(|group| group.ranks.clone()).collect(),
            restarts: groups.iter().map(|group| group.restarts).sum(),
            cache: groups.iter().filter_map(|group| group.cache).reduce(CacheUsage::plus),
            preemptions: groups.iter().map(|group| group.preemptions).sum(),
            drafts: groups.iter().fold(DraftCounts::default(), |sum, it| sum.plus(it.drafts)),
            replay: groups.iter().filter_map(|group| group.replay).reduce(ReplayProgress::plus),
            groups,
            ..best
        }
    }

    /// For each model besides this status's own, the merged status of the groups that hold it.
    pub fn other_models(&self) -> Vec<Self> {
        let mut models: Vec<Vec<Self>> = Vec::new();
        let others = self.groups.iter().filter(|it| !it.has_model_of(self));
        for group in others.filter(|group| group.deployment.is_some()).cloned() {
            match models.iter_mut().find(|groups| groups[0].has_model_of(&group)) {
                Some(groups) => groups.push(group),
                None => models.push(vec![group]),
            }
        }
        models.into_iter().map(Self::merge).collect()
    }

    fn has_model_of(&self, other: &Self) -> bool {
        match (&self.deployment, &other.deployment) {
            (Some(own), Some(other)) => Arc::ptr_eq(own, other) || own.weights == other.weights,
            _ => false,
        }
    }
}
