//! The supervisor's state and its public methods.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crynux_protocol::links::LinkCheck;
use crynux_protocol::measure::{MeasureRequest, Measurement, StepKind};
use crynux_protocol::message::{Command, Device, Generation};
use crynux_protocol::step::{Step, TaskId, TaskOutput, Work};

use super::faults::Incident;
use super::ladder::{ExchangeChoice, Ladder};
use super::rank::{Process, Rank, Shard};
use super::restarts::PendingRestart;
use super::status::History;
use super::{Action, Deployment, HaltReason, RestartBudget};
use crate::ranks::host::{HostEvent, Observation};

#[derive(Clone, Copy, Debug)]
pub struct SupervisorLimits {
    /// How long a step may go without progress. Every other deadline is a multiple of it.
    pub step_timeout: Duration,
    pub max_restarts: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    NoModel,
    /// Waiting until every rank of the plan runs and has left the last generation.
    WaitingForRanks,
    /// Rank 0 is creating the group's id.
    CreatingId,
    Joining,
    Loading,
    Serving,
    Halted,
}

/// A step that some rank has not finished.
#[derive(Clone, Debug)]
pub(super) struct StepInFlight {
    pub number: u64,
    pub tasks: Vec<TaskId>,
    /// The task of each output that is due.
    pub output_tasks: Vec<TaskId>,
    /// The prompt tokens of a prefill. Otherwise 0.
    pub prompt_tokens: usize,
    /// See [`Work::prefill_cost`]. A prefill gets a longer timeout.
    pub prefill_cost: usize,
    pub kind: StepKind,
    /// A rank receives a step's pixels while it still runs earlier steps, and may crash on them.
    pub has_pixels: bool,
    /// The outputs of the first rank that sampled, or of all ranks in an image step.
    pub outputs: Vec<TaskOutput>,
}

pub struct Supervisor {
    pub(super) limits: SupervisorLimits,
    /// By slot.
    pub(super) ranks: Vec<Rank>,
    pub(super) phase: Phase,
    pub(super) deployment: Option<Arc<Deployment>>,
    /// Counts deployments.
    pub(super) load_id: u64,
    pub(super) generation: Generation,
    pub(super) next_step: u64,
    /// Kept after an interruption, so that a late exit can still be attributed to a task.
    pub(super) steps: VecDeque<StepInFlight>,
    /// The slots that have been asked to measure something, with their results so far.
    pub(super) measuring: Vec<(usize, Option<Measurement>)>,
    pub(super) is_timed: bool,
    /// What ended the last generation, until the next one starts.
    pub(super) incident: Option<Incident>,
    pub(super) first_failure: Option<String>,
    pub(super) ladder: Ladder,
    pub(super) link_checks: Vec<LinkCheck>,
    pub(super) budget: RestartBudget,
    pub(super) pending_restarts: Vec<PendingRestart>,
    pub(super) restarts: u32,
    pub(super) history: History,
    pub(super) now: Instant,
    pub(super) last_tick: Instant,
    pub(super) actions: Vec<Action>,
}

impl Supervisor {
    pub fn new(
        devices: impl IntoIterator<Item = Device>,
        limits: SupervisorLimits,
        exchange: ExchangeChoice,
        now: Instant,
    ) -> Self {
        Self {
            limits,
            ranks: devices.into_iter().map(|device| Rank::new(device, now)).collect(),
            phase: Phase::NoModel,
            deployment: None,
            load_id: 0,
            generation: 0,
            next_step: 0,
            steps: VecDeque::new(),
            measuring: Vec::new(),
            is_timed: false,
            incident: None,
            first_failure: None,
            ladder: Ladder::new(exchange),
            link_checks: Vec::new(),
            budget: RestartBudget::new(limits.max_restarts),
            pending_restarts: Vec::new(),
            restarts: 0,
            history: History::default(),
            now,
            last_tick: now,
            actions: Vec::new(),
        }
    }

    /// Replaces the model or its plan. Only a change of NCCL's variables may need new processes.
    pub fn deploy(&mut self, deployment: Arc<Deployment>, now: Instant) -> Vec<Action> {
        self.transition(now, |this| {
            this.unload();
            this.select_links(&deployment);
            (this.deployment, this.phase) = (Some(deployment), Phase::WaitingForRanks);
            this.load_id += 1;
        })
    }

    /// Gives the group its next step. The phase must be [`Phase::Serving`].
    pub fn step(&mut self, work: Work, now: Instant) -> Vec<Action> {
        assert_eq!(self.phase, Phase::Serving);
        self.transition(now, |this| {
            if this.steps.is_empty() {
                this.reset_timers();
            }
            let (generation, number) = (this.generation, this.next_step);
            this.next_step += 1;
            this.steps.push_back(StepInFlight {
                number,
                tasks: work.tasks(),
                output_tasks: work.output_tasks(),
                prompt_tokens: work.prompt_tokens(),
                prefill_cost: work.prefill_cost(),
                has_pixels: work.job().is_some_and(|job| job.images.is_some()),
                kind: StepKind::from(&work),
                outputs: Vec::new(),
            });
            let plans = this.deployment.iter().flat_map(|deployment| &deployment.plan.ranks);
            let roles = Vec::from_iter(plans.map(|plan| (plan.slot, plan.embeds, plan.samples)));
            for (slot, embeds, samples) in roles {
                let work = if embeds { work.clone() } else { work.without_pixels() };
                let work = if samples { work } else { work.without_masks() };
                this.send(slot, Command::Step { generation, step: Step { number, work } });
            }
        })
    }

    /// Starts a measurement, unless one is running. The phase must be [`Phase::Serving`].
    pub fn measure(&mut self, request: MeasureRequest, now: Instant) -> Vec<Action> {
        assert_eq!(self.phase, Phase::Serving);
        self.transition(now, |this| {
            if this.is_measuring() {
                return;
            }
            this.reset_timers();
            let asked = if request == MeasureRequest::DeviceLimits { 1 } else { usize::MAX };
            for slot in this.members().into_iter().take(asked) {
                this.measuring.push((slot, None));
                this.send(slot, Command::Measure(request));
            }
        })
    }

    /// Step timing is captured in a generation's graphs, so a change starts a new generation.
    pub fn set_timed(&mut self, is_timed: bool, now: Instant) -> Vec<Action> {
        self.transition(now, |this| {
            if std::mem::replace(&mut this.is_timed, is_timed) != is_timed {
                this.interrupt();
            }
        })
    }

    /// Names the machine that a slot is on, if that is not the launcher's.
    pub fn set_machine(&mut self, slot: usize, machine: Option<String>) {
        self.ranks[slot].machine = machine;
    }

    pub fn handle(&mut self, slot: usize, event: HostEvent, now: Instant) -> Vec<Action> {
        self.transition(now, |this| match event {
            HostEvent::Report(report) if this.ranks[slot].is_alive() => {
                this.on_report(slot, report)
            }
            HostEvent::ProtocolError(why) if this.ranks[slot].is_alive() => {
                this.on_protocol_error(slot, &why)
            }
            HostEvent::Exited(exit) => this.on_exit(slot, &exit),
            HostEvent::Probed(health) => this.on_probe(slot, health),
            HostEvent::MachineLost(why) => this.on_machine_lost(slot, why),
            HostEvent::MachineReturned { device, machine } => {
                this.on_machine_returned(slot, device, machine)
            }
            HostEvent::Report(_) | HostEvent::ProtocolError(_) => {}
        })
    }

    /// Halts for a reason that the supervisor cannot see by itself.
    pub fn force_halt(&mut self, halt: HaltReason, now: Instant) -> Vec<Action> {
        self.transition(now, |this| this.halt(halt))
    }

    /// Checks every deadline. Call it several times a second while [`Self::is_waiting`].
    pub fn tick(&mut self, observed: Vec<(usize, Observation)>, now: Instant) -> Vec<Action> {
        self.transition(now, |this| this.watch(observed))
    }

    /// Whether any deadline is running. An idle group needs no ticks.
    pub fn is_waiting(&self) -> bool {
        match self.phase {
            Phase::Halted => false,
            Phase::NoModel | Phase::Serving => {
                !self.steps.is_empty()
                    || self.is_measuring()
                    || self.ranks.iter().any(Rank::is_transitioning)
            }
            _ => true,
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn deployment(&self) -> Option<&Arc<Deployment>> {
        self.deployment.as_ref()
    }

    pub fn restarts(&self) -> u32 {
        self.restarts
    }

    pub fn is_lost(&self, slot: usize) -> bool {
        self.ranks[slot].process == Process::Lost
    }

    /// The bytes of weights that the slot's rank holds.
    pub fn weight_bytes(&self, slot: usize) -> u64 {
        match self.ranks[slot].shard {
            Shard::Loaded { bytes, .. } => bytes,
            _ => 0,
        }
    }

    pub(super) fn transition(
        &mut self,
        now: Instant,
        change: impl FnOnce(&mut Self),
    ) -> Vec<Action> {
        if self.phase != Phase::Halted {
            if !self.is_waiting() {
                self.last_tick = now;
            }
            self.now = now;
            change(self);
            // This comes before `advance`, which may resolve an incident at once.
            self.history.is_recovering |= self.incident.is_some();
            self.advance();
            self.history.record(self.phase, &self.actions, now);
        }
        std::mem::take(&mut self.actions)
    }

    pub(super) fn is_measuring(&self) -> bool {
        !self.measuring.is_empty()
    }

    /// The plan's slots, by rank.
    pub(super) fn members(&self) -> Vec<usize> {
        let plans = self.deployment.iter().flat_map(|deployment| &deployment.plan.ranks);
        plans.map(|plan| plan.slot).collect()
    }

    pub(super) fn send(&mut self, slot: usize, command: Command) {
        self.actions.push(Action::Send { slot, command });
    }

    pub(super) fn reset_timers(&mut self) {
        for slot in self.members() {
            self.ranks[slot].reset_timers(self.now);
        }
    }

    /// `rank 2 (GPU-9f3c1a2b)`. A rank is named by its slot, which outlasts any plan.
    pub(super) fn name(&self, slot: usize) -> String {
        let Rank { device, machine, .. } = &self.ranks[slot];
        let device = match device {
            Device::Cpu { .. } => "CPU",
            Device::Cuda { uuid } => uuid.get(..12).unwrap_or(uuid),
        };
        let machine = machine.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
        format!("rank {slot} ({device}){machine}")
    }
}
