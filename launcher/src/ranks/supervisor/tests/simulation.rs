//! A supervisor among simulated ranks and a simulated clock. Every action that it takes is checked.

use std::collections::VecDeque;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crynux_protocol::description::DType;
use crynux_protocol::failure::FailureKind;
use crynux_protocol::job::Job;
use crynux_protocol::message::{Command, Device, Report};
use crynux_protocol::plan::{Mode, Numerics, Plan, RankPlan};
use crynux_protocol::step::{DecodeInput, TaskId, Work};
use crynux_protocol::weights::Weights;

use super::process::{CollectiveCounts, Condition, Process};
use crate::devices::CardHealth;
use crate::models::ModelConfig;
use crate::ranks::host::{HostEvent, Observation};
use crate::ranks::supervisor::{
    Action, Deployment, HaltReason, Phase, Supervisor, SupervisorLimits, TaskFault,
};
use crate::util::process::Exit;

pub const SLOTS: usize = 3;
pub const STEP_TIMEOUT: Duration = Duration::from_secs(2);
pub const FREE_CARD: CardHealth = CardHealth::Present { free_bytes: u64::MAX };
const ROUND: Duration = Duration::from_millis(100);
/// Longer than all the deadlines that can follow one another.
const MAX_WAIT: Duration = Duration::from_secs(300);

pub struct Slot {
    pub process: Option<Process>,
    pub card: CardHealth,
    /// Whether SIGKILL has no effect, as on a card that has left the bus.
    pub is_unkillable: bool,
    /// Events that have not reached the supervisor yet.
    pub events: VecDeque<HostEvent>,
    pub delivered: Vec<Report>,
    pub spawns: usize,
    pub loads: usize,
    /// From a spawn until the supervisor has been told of the exit.
    is_taken: bool,
}

pub struct Simulation {
    pub supervisor: Supervisor,
    pub now: Instant,
    pub slots: Vec<Slot>,
    pub mode: Mode,
    /// The warnings, and the causes of lost slots.
    pub warnings: Vec<String>,
    pub task_faults: Vec<(TaskId, TaskFault)>,
    pub halt: Option<HaltReason>,
    /// Each step is for a task of its own, so that its answer can be told from any other.
    outstanding: VecDeque<TaskId>,
    next_task: TaskId,
    finished_steps: usize,
    collective_counts: CollectiveCounts,
    turns: usize,
}

impl Simulation {
    /// With a model deployed on every slot, and no process started yet.
    pub fn new(mode: Mode, max_restarts: u32) -> Self {
        let devices = (0..SLOTS).map(|slot| Device::Cuda { uuid: format!("GPU-{slot}") });
        let (limits, now) =
            (SupervisorLimits { step_timeout: STEP_TIMEOUT, max_restarts }, Instant::now());
        let slot = |_| Slot {
            process: None,
            card: FREE_CARD,
            is_unkillable: false,
            events: VecDeque::new(),
            delivered: Vec::new(),
            spawns: 0,
            loads: 0,
            is_taken: false,
        };
        let mut sim = Self {
            supervisor: Supervisor::new(devices, limits, Default::default(), now),
            now,
            slots: (0..SLOTS).map(slot).collect(),
            mode,
            warnings: Vec::new(),
            task_faults: Vec::new(),
            halt: None,
            outstanding: VecDeque::new(),
            next_task: 0,
            finished_steps: 0,
            collective_counts: CollectiveCounts::new(),
            turns: 0,
        };
        sim.deploy(SLOTS);
        sim
    }

    /// A simulation that has finished one step.
    pub fn serving(mode: Mode) -> Self {
        let mut sim = Self::new(mode, 10);
        assert!(sim.serves());
        sim
    }

    /// Places a model on at most so many of the slots that are left.
    pub fn deploy(&mut self, ranks: usize) {
        let config = serde_json::json!({"model_type": "gpt2", "n_layer": 1});
        let description = ModelConfig::from_json(config.as_object().unwrap()).unwrap().description;
        let slots: Vec<_> =
            (0..SLOTS).filter(|&slot| !self.supervisor.is_lost(slot)).take(ranks).collect();
        let Some((&first, &last)) = slots.first().zip(slots.last()) else {
            let halt = HaltReason::DeviceLost("no slot is left".into());
            return self.call(|supervisor, now| supervisor.force_halt(halt, now));
        };
        let share = |slot| RankPlan {
            slot,
            embeds: slot == first || self.mode == Mode::TensorParallel,
            samples: slot == last || self.mode == Mode::TensorParallel,
            ..RankPlan::whole(&description)
        };
        let plan = Plan {
            mode: self.mode,
            numerics: Numerics::Reference,
            transformers: Default::default(),
            dtype: DType::Float32,
            reason: String::new(),
            ranks: slots.into_iter().map(share).collect(),
            context: 1 << 16,
            token_capacity: 1 << 16,
            row_capacity: None,
            paging: None,
            speculation: Default::default(),
            fingerprint: String::new(),
        };
        let deployment = Arc::new(Deployment {
            kind: crate::ranks::supervisor::ModelKind::Decoder(description.into()),
            weights: Weights::Random,
            plan,
            drafter: None,
        });
        self.call(|supervisor, now| supervisor.deploy(deployment, now));
    }

    pub fn call(&mut self, input: impl FnOnce(&mut Supervisor, Instant) -> Vec<Action>) {
        let mut has_lost_a_slot = false;
        for action in input(&mut self.supervisor, self.now) {
            assert_eq!(self.halt, None, "{action:?} came after the halt");
            has_lost_a_slot |= matches!(action, Action::SlotLost { .. });
            self.perform(action);
        }
        if has_lost_a_slot {
            self.deploy(SLOTS);
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Spawn { slot, .. } => {
                assert!(!self.supervisor.is_lost(slot), "a lost slot was used");
                let slot = &mut self.slots[slot];
                assert!(!slot.is_taken, "two processes are in one slot");
                (slot.process, slot.is_taken) = (Some(Process::default()), true);
                slot.spawns += 1;
            }
            Action::Send { slot, command } => {
                let slot = &mut self.slots[slot];
                assert!(slot.is_taken, "{command:?} went to an empty slot");
                slot.loads += usize::from(matches!(command, Command::Load(_)));
                if let Some(process) = &mut slot.process {
                    process.inbox.push_back(command);
                }
            }
            Action::Kill { slot } if self.slots[slot].is_unkillable => {}
            Action::Kill { slot } => self.end(slot, libc::SIGKILL),
            Action::Probe { slot } => {
                let slot = &mut self.slots[slot];
                slot.events.push_back(HostEvent::Probed(slot.card.clone()));
            }
            Action::Stepped(outputs) => {
                let tasks: Vec<_> = outputs.iter().map(|output| output.task).collect();
                assert_eq!(
                    tasks,
                    [self.outstanding.pop_front().expect("a step was answered twice")]
                );
                self.finished_steps += 1;
            }
            Action::Interrupted => self.outstanding.clear(),
            Action::TaskFault { tasks, fault, .. } => {
                self.task_faults.extend(tasks.into_iter().map(|task| (task, fault)));
            }
            Action::Measured(_) => {}
            Action::LoadFailed(text)
            | Action::Warn(text)
            | Action::SlotLost { cause: text, .. } => {
                self.warnings.push(text);
            }
            Action::Halt(halt) => self.halt = Some(halt),
        }
    }

    /// Sends a prefill, or with no tokens a decode step, if the group is serving.
    pub fn step(&mut self, prompt_tokens: usize) -> Option<TaskId> {
        let task = (self.supervisor.phase() == Phase::Serving).then_some(self.next_task)?;
        self.next_task += 1;
        self.outstanding.push_back(task);
        let work = match prompt_tokens {
            0 => {
                Work::Decode(DecodeInput { task, tokens: None, parents: None, holds_logits: false })
            }
            _ => Work::Prefill { task, job: Job::greedy(vec![0; prompt_tokens], 1).into() },
        };
        self.call(|supervisor, now| supervisor.step(work, now));
        Some(task)
    }

    pub fn end(&mut self, slot: usize, signal: i32) {
        let status = ExitStatusExt::from_raw(signal);
        self.exit(slot, Exit { status, out_of_memory: false, last_lines: Vec::new() });
    }

    pub fn exit(&mut self, slot: usize, exit: Exit) {
        if self.slots[slot].process.take().is_some() {
            self.slots[slot].events.push_back(HostEvent::Exited(exit));
        }
    }

    pub fn set_condition(&mut self, slot: usize, condition: Condition) {
        if let Some(process) = &mut self.slots[slot].process {
            process.condition = condition;
        }
    }

    pub fn fail(&mut self, slot: usize, kind: FailureKind) {
        let Slot { process, events, .. } = &mut self.slots[slot];
        let report = process.as_mut().and_then(|process| process.fail(kind));
        events.extend(report.map(HostEvent::Report));
    }

    pub fn work(&mut self, slot: usize) {
        let Slot { process, events, .. } = &mut self.slots[slot];
        let report = process.as_mut().and_then(|process| process.work(&mut self.collective_counts));
        events.extend(report.map(HostEvent::Report));
    }

    pub fn deliver(&mut self, slot: usize) {
        let Some(event) = self.slots[slot].events.pop_front() else { return };
        match &event {
            HostEvent::Exited(_) => self.slots[slot].is_taken = false,
            HostEvent::Report(report) => self.slots[slot].delivered.push(report.clone()),
            _ => {}
        }
        self.call(|supervisor, now| supervisor.handle(slot, event, now));
    }

    /// Lets time pass in which no rank does anything.
    pub fn pause(&mut self, time: Duration) {
        self.now += time;
        let observed = self.slots.iter().enumerate().filter_map(|(index, slot)| {
            let Process { progress, condition, .. } = slot.process.as_ref()?;
            let stopped = *condition == Condition::Stopped;
            Some((index, Observation { progress: progress.clone(), stopped }))
        });
        let observed = observed.collect();
        if self.supervisor.is_waiting() {
            self.call(|supervisor, now| supervisor.tick(observed, now));
        }
    }

    /// One turn of a fair schedule, in which each rank runs, each delivers an event, and time
    /// passes.
    pub fn turn(&mut self) {
        match self.turns % (2 * SLOTS + 1) {
            slot if slot < SLOTS => self.work(slot),
            slot if slot < 2 * SLOTS => self.deliver(slot - SLOTS),
            _ => self.pause(ROUND),
        }
        self.turns += 1;
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        self.run_until(|sim| sim.now >= end);
    }

    #[track_caller]
    pub fn run_until(&mut self, mut is_over: impl FnMut(&mut Self) -> bool) {
        let start = self.now;
        while !is_over(self) {
            let phase = self.supervisor.phase();
            assert!(self.now - start <= MAX_WAIT, "still {phase:?} after {:#?}", self.warnings);
            self.turn();
        }
    }

    /// Runs until a new step has finished and no deadline is left running, or to a halt.
    #[track_caller]
    pub fn serves(&mut self) -> bool {
        let target = self.finished_steps + self.outstanding.len() + 1;
        self.run_until(|sim| {
            if sim.supervisor.phase() == Phase::NoModel {
                sim.deploy(SLOTS);
            }
            if sim.outstanding.is_empty() && sim.finished_steps < target {
                sim.step(0);
            }
            let is_idle = !sim.supervisor.is_waiting();
            sim.halt.is_some() || (sim.finished_steps >= target && is_idle)
        });
        self.halt.is_none()
    }

    pub fn spawns(&self) -> Vec<usize> {
        self.slots.iter().map(|slot| slot.spawns).collect()
    }
}
