//! A group's life cycle: spawning, joining, loading, running steps and leaving.

use std::time::Duration;

use crynux_protocol::measure::{Measurement, StepKind};
use crynux_protocol::message::{Command, Device, GroupId, JoinRequest, Report, Runtime};
use crynux_protocol::step::TaskOutput;

use super::faults::FaultOrigin;
use super::rank::{Membership, Process, Shard};
use super::{Action, HaltReason, Phase, Supervisor};
use crate::devices::CardHealth;
use crate::util::units::{Bytes, count};

/// How long a dead rank's memory may take to be freed before its card is given up.
const MEMORY_WAIT: Duration = Duration::from_secs(30);
const PROBE_INTERVAL: Duration = Duration::from_millis(200);

impl Supervisor {
    /// Takes every step towards serving that the state allows.
    pub(super) fn advance(&mut self) {
        let members = self.members();
        let all = |this: &Self, holds: fn(&super::rank::Rank) -> bool| {
            members.iter().all(|&slot| holds(&this.ranks[slot]))
        };
        if self.phase == Phase::WaitingForRanks && all(self, |rank| rank.is_ready_to_join()) {
            self.resolve_incident();
        }
        if self.phase == Phase::WaitingForRanks {
            members.iter().for_each(|&slot| self.start_if_due(slot));
            if all(self, |rank| rank.is_ready_to_join()) {
                self.request_group_id(&members);
            }
        }
        if self.phase == Phase::Joining && all(self, |rank| rank.membership == Membership::Joined) {
            self.on_links_proven();
            self.load(&members);
        }
        if self.phase == Phase::Loading
            && all(self, |rank| matches!(rank.shard, Shard::Loaded { .. }))
        {
            self.phase = Phase::Serving;
            self.first_failure = None;
            self.budget.mark_healthy(self.now);
            members.iter().for_each(|&slot| self.ranks[slot].failures = 0);
        }
    }

    fn start_if_due(&mut self, slot: usize) {
        let rank = &mut self.ranks[slot];
        match rank.process {
            Process::Down { until } if until <= self.now => {}
            _ => return,
        }
        if rank.exited_at.is_some() && matches!(rank.device, Device::Cuda { .. }) {
            rank.set_process(Process::Probing, self.now);
            self.actions.push(Action::Probe { slot });
        } else {
            self.spawn(slot);
        }
    }

    fn spawn(&mut self, slot: usize) {
        let numerics = self.deployment.as_ref().map(|it| it.plan.numerics).unwrap_or_default();
        let nccl = self.nccl_settings();
        let rank = &mut self.ranks[slot];
        rank.set_process(Process::Starting, self.now);
        rank.spawned += 1;
        rank.started_for = (numerics, nccl);
        self.actions.push(Action::Spawn { slot, numerics, nccl });
        self.send(slot, Command::Open(self.ranks[slot].device.clone()));
    }

    pub(super) fn on_probe(&mut self, slot: usize, health: CardHealth) {
        if self.ranks[slot].process != Process::Probing {
            return;
        }
        let needed = self.deployment.as_ref().and_then(|deployment| {
            let rank = self.members().iter().position(|&member| member == slot)?;
            Some(Bytes(deployment.weight_bytes(rank)))
        });
        let waited = self.ranks[slot].exited_at.map_or(Duration::ZERO, |since| self.now - since);
        self.ranks[slot].nvml_error = None;
        match (health, needed) {
            (CardHealth::Lost(why), _) => {
                self.mark_lost(slot, &format!("has lost its card: {why}"))
            }
            (CardHealth::Present { free_bytes }, Some(needed)) if Bytes(free_bytes) < needed => {
                if waited < MEMORY_WAIT {
                    self.ranks[slot].process = Process::Down { until: self.now + PROBE_INTERVAL };
                } else {
                    let free = Bytes(free_bytes);
                    self.mark_lost(
                        slot,
                        &format!(
                            "needs {needed}, and after {MEMORY_WAIT:?} its card has {free} free"
                        ),
                    );
                }
            }
            (CardHealth::Present { .. }, _) => self.spawn(slot),
            // Losing telemetry alone stops nothing.
            (CardHealth::Unknown(why), _) => {
                self.ranks[slot].nvml_error = Some(why);
                self.spawn(slot);
            }
        }
    }

    fn request_group_id(&mut self, members: &[usize]) {
        self.generation += 1;
        (self.phase, self.next_step) = (Phase::CreatingId, 0);
        self.steps.clear();
        self.reset_timers();
        self.send(
            members[0],
            Command::MakeId {
                generation: self.generation,
                world_size: members.len(),
                links: self.link_options(),
            },
        );
    }

    fn send_join(&mut self, id: &GroupId) {
        let Some(mode) = self.deployment.as_ref().map(|deployment| deployment.plan.mode) else {
            return;
        };
        let (members, generation) = (self.members(), self.generation);
        self.phase = Phase::Joining;
        for (rank, &slot) in members.iter().enumerate() {
            (self.ranks[slot].membership, self.ranks[slot].next_step) = (Membership::Joining, 0);
            let (id, world_size, is_timed) = (id.clone(), members.len(), self.is_timed);
            let links = self.link_options();
            let request = JoinRequest { generation, id, rank, world_size, mode, links, is_timed };
            self.send(slot, Command::Join(request));
        }
    }

    /// Loads each rank's shard. A rank that survived a fault keeps the one that it has.
    fn load(&mut self, members: &[usize]) {
        let (Some(deployment), load_id) = (self.deployment.clone(), self.load_id) else { return };
        self.phase = Phase::Loading;
        self.reset_timers();
        for (rank, &slot) in members.iter().enumerate() {
            if self.ranks[slot].shard != Shard::Empty {
                continue;
            }
            self.ranks[slot].shard = match deployment.load(load_id, rank) {
                Some(load) => {
                    self.send(slot, load);
                    Shard::Loading { load_id }
                }
                None => Shard::Loaded { load_id, bytes: 0 },
            };
        }
    }

    /// Ends the generation. Every rank in it is told to abort what it is doing.
    pub(super) fn interrupt(&mut self) {
        if matches!(self.phase, Phase::NoModel | Phase::WaitingForRanks | Phase::Halted) {
            return;
        }
        (self.phase, self.measuring) = (Phase::WaitingForRanks, Vec::new());
        self.actions.push(Action::Interrupted);
        for slot in self.members() {
            let rank = &mut self.ranks[slot];
            if matches!(rank.membership, Membership::Joining | Membership::Joined) {
                (rank.membership, rank.last_progress) = (Membership::Leaving, self.now);
                self.send(slot, Command::Leave { generation: self.generation });
            }
        }
    }

    pub(super) fn unload(&mut self) {
        self.interrupt();
        for slot in self.members() {
            if std::mem::replace(&mut self.ranks[slot].shard, Shard::Empty) != Shard::Empty {
                self.send(slot, Command::Unload);
            }
        }
        (self.deployment, self.phase, self.incident) = (None, Phase::NoModel, None);
        self.steps.clear();
        self.pending_restarts.clear();
    }

    pub(super) fn on_report(&mut self, slot: usize, report: Report) {
        let current = self.generation;
        let rank = &mut self.ranks[slot];
        rank.last_progress = self.now;
        match report {
            Report::Opened(runtime) if rank.process == Process::Starting => {
                self.on_opened(slot, &runtime)
            }
            Report::Id { generation, id }
                if generation == current && self.phase == Phase::CreatingId =>
            {
                self.send_join(&id);
            }
            Report::Joined { generation, links }
                if generation == current && rank.membership == Membership::Joining =>
            {
                rank.membership = Membership::Joined;
                self.link_checks = links;
            }
            Report::Left { .. } if rank.membership == Membership::Leaving => {
                rank.membership = Membership::Out
            }
            Report::Loaded { load_id, weight_bytes }
                if rank.shard == (Shard::Loading { load_id }) =>
            {
                rank.shard = Shard::Loaded { load_id, bytes: weight_bytes };
            }
            Report::Stepped { generation, number, sampled: outputs }
                if generation == current && self.phase == Phase::Serving =>
            {
                self.on_stepped(slot, number, outputs);
            }
            // The output is no longer wanted, but a later crash must not be attributed to this
            // step.
            Report::Stepped { generation, number, .. }
                if generation == current && number == rank.next_step =>
            {
                rank.next_step += 1;
            }
            Report::Measured(measurement) => self.on_measured(slot, measurement),
            Report::Failed { during, failure } => self.on_failure(slot, during, &failure),
            // The report is about a generation or a model that has since been replaced.
            _ => {}
        }
    }

    fn on_opened(&mut self, slot: usize, runtime: &Runtime) {
        if runtime.device != self.ranks[slot].device {
            let other = match &runtime.device {
                Device::Cpu { threads } => format!("the CPU with {}", count(*threads, "thread")),
                Device::Cuda { uuid } => uuid.clone(),
            };
            let text = format!("{} opened another device: {other}", self.name(slot));
            return self.halt(HaltReason::Configuration(text));
        }
        for library in &runtime.libraries {
            tracing::debug!(rank = slot, "runs on {library}");
        }
        let rank = &mut self.ranks[slot];
        (rank.process, rank.has_opened, rank.nvml_error) = (Process::Up, true, None);
        rank.has_peer_access = runtime.has_peer_access;
    }

    fn on_measured(&mut self, slot: usize, measurement: Measurement) {
        let Some(own) = self.measuring.iter_mut().find(|(asked, _)| *asked == slot) else {
            return;
        };
        own.1 = Some(measurement);
        if let Some(all) = self.measuring.iter().map(|(_, measurement)| *measurement).collect() {
            self.measuring.clear();
            self.actions.push(Action::Measured(all));
        }
    }

    fn on_stepped(&mut self, slot: usize, number: u64, outputs: Vec<TaskOutput>) {
        let expected = self.ranks[slot].next_step;
        let mut plans = self.deployment.iter().flat_map(|deployment| &deployment.plan.ranks);
        let Some(samples) = plans.find(|plan| plan.slot == slot).map(|plan| plan.samples) else {
            return self.on_protocol_error(slot, "it answered a step of a group that it is not in");
        };
        let step = self.steps.iter_mut().find(|step| step.number == number && number == expected);
        let Some(step) = step else {
            let what = format!("answered step {number} when step {expected} was due");
            return self.replace(slot, &what, FaultOrigin::Internal);
        };
        let is_image = step.kind == StepKind::Image;
        // In an image step any rank may report an output, or none.
        let has_outputs = if is_image { !outputs.is_empty() } else { samples };
        let expected_tasks = if has_outputs { &step.output_tasks[..] } else { &[] };
        // A task that got no token would wait for it with no timeout.
        if !outputs.iter().map(|output| &output.task).eq(expected_tasks) {
            return self
                .on_protocol_error(slot, &format!("it answered step {number} for other tasks"));
        }
        // Ranks need not agree on drafts, since those are checked.
        if step.outputs.is_empty() || is_image {
            step.outputs.extend(outputs);
        } else if !outputs.is_empty() && step.outputs != outputs && step.kind != StepKind::Draft {
            let text = format!("{} sampled different tokens than its peers", self.name(slot));
            return self.rejoin_unexplained(text);
        }
        self.ranks[slot].next_step += 1;

        let members = self.members();
        if members.iter().all(|&slot| self.ranks[slot].next_step > number)
            && let Some(step) = self.steps.pop_front()
        {
            if step.kind == StepKind::Release {
                members.iter().for_each(|&slot| self.ranks[slot].crashes = 0);
            }
            self.actions.push(Action::Stepped(step.outputs));
        }
    }
}
