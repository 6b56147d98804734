//! The server's status at one moment, which `/status` serves as JSON.

use std::ops::Range;

use crynux_protocol::description::DType;
use crynux_protocol::plan::{Mode, Numerics};
use serde::Serialize;

use super::Routing;
use super::fault::FaultView;
use super::hardware::MachineView;
use super::task_stats::TasksView;
use crate::engine::{CacheUsage, DraftCounts, MonitorError, ReplayProgress, Status};
use crate::ranks::supervisor::{Deployment, GroupState, ModelKind, RankState};

#[derive(Debug, Serialize)]
pub(super) struct Snapshot {
    pub version: &'static str,
    pub uptime_seconds: u64,
    pub state: State,
    pub ready: bool,
    pub restarts: u32,
    pub last_fault: Option<FaultView>,
    /// The models that the chat offers.
    pub models: Vec<String>,
    /// The offered models that generate images.
    pub image_models: Vec<String>,
    pub machine: MachineView,
    /// The model of the readiest replica.
    pub plan: Option<PlanView>,
    /// The other models that replicas hold.
    pub other_plans: Vec<PlanView>,
    /// Each replica's state.
    pub replicas: Vec<State>,
    pub tasks: TasksView,
    #[serde(flatten)]
    pub drafts: DraftCounts,
    pub replay: Option<ReplayProgress>,
    #[serde(skip)]
    pub cache: Option<CacheUsage>,
    #[serde(skip)]
    pub preemptions: u64,
    /// Only a node has it.
    pub routing: Option<Routing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    Idle,
    Starting,
    Serving,
    Swapping,
    Vacant,
    /// No offered model can be loaded.
    Failing,
    Recovering,
    Draining,
    Unresponsive,
    Halted,
}

impl State {
    pub fn of(group: Result<GroupState, MonitorError>, is_draining: bool) -> Self {
        match group {
            Ok(GroupState::Halted) => Self::Halted,
            _ if is_draining => Self::Draining,
            Err(MonitorError::TimedOut) => Self::Unresponsive,
            Err(MonitorError::Stopped) | Ok(GroupState::Unused) => Self::Idle,
            Ok(GroupState::Starting) => Self::Starting,
            Ok(GroupState::Serving) => Self::Serving,
            Ok(GroupState::Swapping) => Self::Swapping,
            Ok(GroupState::Vacant) => Self::Vacant,
            Ok(GroupState::Recovering) => Self::Recovering,
        }
    }

    /// A swap is ordinary work, and one request for another model must not take the server out
    /// of its service. Nor may a swap that failed, while another model can be loaded.
    pub fn is_ready(self) -> bool {
        matches!(self, Self::Serving | Self::Swapping | Self::Vacant)
    }
}

#[derive(Debug, Serialize)]
pub(super) struct PlanView {
    model: Option<String>,
    family: String,
    parameters: u64,
    layers: usize,
    heads: usize,
    /// An image pipeline's parts, which stand in for layers. Its context is in pixels.
    units: Option<Vec<String>>,
    mode: Mode,
    numerics: Numerics,
    dtype: DType,
    context: usize,
    reason: String,
    pub ranks: Vec<RankView>,
}

#[derive(Debug, Serialize)]
pub(super) struct RankView {
    pub rank: usize,
    replica: usize,
    /// `None` for a rank on this machine.
    machine: Option<String>,
    /// A card's UUID, or `cpu`.
    device: String,
    pub state: RankState,
    pid: Option<u32>,
    restarts: u32,
    layers: Range<usize>,
    heads: Range<usize>,
    /// The planned size, not a measured one.
    weight_bytes: u64,
}

impl PlanView {
    pub fn new(status: &Status, deployment: &Deployment, model: Option<String>) -> Self {
        let Deployment { kind, plan, .. } = deployment;
        let (mut names, mut shown_layer) = (None, 0);
        let (family, parameters, layers, heads) = match kind {
            ModelKind::Decoder(it) => {
                shown_layer = it.first_attention();
                let [heads, _] = it.layers[shown_layer].mixer.heads();
                (&it.family, it.parameters(), it.layers.len(), heads)
            }
            ModelKind::Pipeline(pipeline) => {
                let units = pipeline.units(plan.dtype, plan.context);
                names = Some(units.iter().map(|unit| unit.name.clone()).collect());
                (&pipeline.family, units.iter().map(|unit| unit.parameters).sum(), units.len(), 0)
            }
            ModelKind::Nothing => (&String::new(), 0, 0, 0),
        };
        let ranks = status.ranks.iter().map(|status| RankView {
            rank: status.number,
            replica: status.replica,
            machine: status.machine.clone(),
            device: status.device.label().into(),
            state: status.state,
            pid: status.pid,
            restarts: status.restarts,
            layers: status.plan.layers.clone(),
            heads: status.plan.layer_shards.get(shown_layer).map_or(0..0, |it| it.heads.clone()),
            weight_bytes: status.planned_bytes,
        });
        Self {
            model,
            family: family.clone(),
            parameters,
            layers,
            heads,
            units: names,
            mode: plan.mode,
            numerics: plan.numerics,
            dtype: plan.dtype,
            context: plan.context,
            reason: plan.reason.clone(),
            ranks: ranks.collect(),
        }
    }
}
