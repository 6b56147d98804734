//! How each kind of failure is handled: by replacing a process, failing a task, giving up a card or
//! halting.

use crynux_protocol::failure::{Failure, FailureKind};
use crynux_protocol::measure::StepKind;
use crynux_protocol::message::Activity;
use crynux_protocol::step::TaskId;

use super::rank::{Membership, Process, Shard};
use super::state::StepInFlight;
use super::{Action, HaltReason, Phase, RestartBudget, SELF_TEST, Supervisor, TaskFault};
use crate::util::process::Exit;

/// A slot is given up after this many crashes with no task finished. A crash while running a
/// client's task does not count.
const MAX_CONSECUTIVE_CRASHES: u32 = 5;

/// Where the cause of a rank's end lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FaultOrigin {
    /// The rank itself, its card or its task.
    Internal,
    /// Something else, such as an operator's signal or a peer's failure.
    External,
}

/// Why a generation ended.
#[derive(Clone, Debug)]
pub(super) enum Incident {
    /// The cause is known and has been dealt with.
    Explained,
    /// A collective failed. A peer's death usually explains that a moment later.
    Unexplained { text: String, joining: bool },
}

impl Supervisor {
    pub(super) fn on_exit(&mut self, slot: usize, exit: &Exit) {
        if self.ranks[slot].is_alive() {
            let origin = if exit.was_killed_externally() {
                FaultOrigin::External
            } else {
                FaultOrigin::Internal
            };
            let last_output =
                if origin == FaultOrigin::Internal { exit.last_output() } else { String::new() };
            self.on_process_end(
                slot,
                &format!("{exit} {}{last_output}", self.activity(slot)),
                origin,
            );
        }
        let rank = &mut self.ranks[slot];
        if rank.process != Process::Lost {
            let until = self.now + RestartBudget::back_off(rank.failures.max(rank.crashes));
            rank.set_process(Process::Down { until }, self.now);
            rank.exited_at = Some(self.now);
        }
    }

    pub(super) fn on_protocol_error(&mut self, slot: usize, why: &str) {
        self.replace(slot, &format!("broke the protocol: {why}"), FaultOrigin::Internal);
    }

    pub(super) fn on_failure(&mut self, slot: usize, during: Activity, failure: &Failure) {
        let what = format!("failed {}: {failure}", self.activity(slot));
        let text = format!("{} {what}", self.name(slot));
        let is_current = match during {
            Activity::Joining { generation } | Activity::Step { generation, .. } => {
                generation == self.generation && self.phase != Phase::NoModel
            }
            Activity::Loading { load_id } => self.ranks[slot].shard == Shard::Loading { load_id },
            Activity::Measuring => self.is_measuring(),
            Activity::Opening | Activity::Leaving => true,
        };
        match (during, failure.kind) {
            (Activity::Opening, FailureKind::Configuration)
                if self.ranks[slot].nvml_error.is_none() =>
            {
                self.halt(HaltReason::Configuration(text))
            }
            (Activity::Opening | Activity::Leaving, _) | (_, FailureKind::Fault) => {
                self.replace(slot, &what, FaultOrigin::Internal);
            }
            _ if !is_current => {}
            (Activity::Measuring, FailureKind::Collective) => self.rejoin_unexplained(text),
            (Activity::Loading { .. } | Activity::Measuring, _) => {
                self.unload();
                self.actions.push(Action::LoadFailed(text));
            }
            (_, FailureKind::Configuration) => self.halt(HaltReason::Configuration(text)),
            (Activity::Step { number, .. }, FailureKind::OutOfMemory) => {
                self.warn(&text, None);
                self.report_task_fault(number, TaskFault::OutOfMemory, text);
                self.interrupt();
                self.incident = Some(Incident::Explained);
            }
            // A peer may have been first to report the collective that this rank abandoned.
            (Activity::Joining { .. }, FailureKind::Corruption) if !self.is_explained() => {
                self.on_broken_links(&text)
            }
            _ => self.rejoin_unexplained(text),
        }
    }

    /// Kills one rank, so that another takes its place.
    pub(super) fn replace(&mut self, slot: usize, what: &str, origin: FaultOrigin) {
        self.actions.push(Action::Kill { slot });
        self.on_process_end(slot, what, origin);
    }

    /// Handles a process that has ended or has just been killed.
    fn on_process_end(&mut self, slot: usize, what: &str, origin: FaultOrigin) {
        let text = format!("{} {what}", self.name(slot));
        let was_in_group = self.ranks[slot].membership != Membership::Out;
        // One bad task can crash every rank at once, and one crash can hang all the others.
        let is_secondary = was_in_group && self.is_explained();
        let is_crash = origin == FaultOrigin::Internal && !is_secondary;
        let rank = &mut self.ranks[slot];
        rank.set_process(Process::Dying, self.now);
        rank.failures += 1;
        if is_crash {
            if let Some(nvml) = rank.nvml_error.take() {
                return self.halt(HaltReason::DeviceLost(format!(
                    "{text}, and NVML no longer sees the card ({nvml}); in a container, recreate it"
                )));
            }
            // A rank that has never started will not start the second time either.
            if !rank.has_opened {
                return self.halt(HaltReason::Configuration(text));
            }
        }
        if !self.members().contains(&slot) {
            return self.warn(&text, Some("no plan needs it now"));
        }
        if is_crash && self.is_checking_links() {
            return self.on_broken_links(&text);
        }
        let suspects = match is_crash && was_in_group {
            true => {
                self.report_task_fault(self.ranks[slot].next_step, TaskFault::Crash, text.clone())
            }
            false => Vec::new(),
        };
        self.ranks[slot].crashes += u32::from(is_crash && suspects.is_empty());
        self.interrupt();
        self.incident = Some(Incident::Explained);
        if self.ranks[slot].crashes >= MAX_CONSECUTIVE_CRASHES {
            self.mark_lost(
                slot,
                &format!(
                    "has died {MAX_CONSECUTIVE_CRASHES} times in a row; the last time it {what}"
                ),
            );
        } else if is_secondary {
            self.restarts += 1;
            self.warn(&text, Some("replacing it too"));
        } else {
            self.restart(text, "replacing it", suspects);
        }
    }

    fn is_explained(&self) -> bool {
        matches!(self.incident, Some(Incident::Explained))
    }

    pub(super) fn is_unexplained(&self) -> bool {
        matches!(self.incident, Some(Incident::Unexplained { .. }))
    }

    /// Attributes a fault to the tasks of step `number`, and returns those that are clients' tasks.
    /// Only an incident's first fault is attributed, since the others follow from it.
    fn report_task_fault(&mut self, number: u64, fault: TaskFault, cause: String) -> Vec<TaskId> {
        let is_suspect = |step: &&StepInFlight| match step.number == number {
            true => step.kind != StepKind::Release,
            false => step.number > number && step.has_pixels && fault == TaskFault::Crash,
        };
        let steps = self.steps.iter().filter(is_suspect).filter(|_| !self.is_explained());
        let mut tasks: Vec<_> = steps.flat_map(|step| step.tasks.clone()).collect();
        if !tasks.is_empty() {
            self.actions.push(Action::TaskFault { tasks: tasks.clone(), fault, cause });
        }
        tasks.retain(|&task| task != SELF_TEST);
        tasks
    }

    /// Ends the generation for a failure that points to no rank.
    pub(super) fn rejoin_unexplained(&mut self, text: String) {
        if self.phase != Phase::WaitingForRanks {
            let joining = matches!(self.phase, Phase::CreatingId | Phase::Joining);
            self.incident = Some(Incident::Unexplained { text, joining });
            self.interrupt();
        }
    }

    /// Called once every rank has left cleanly, when nothing will explain the incident any more.
    pub(super) fn resolve_incident(&mut self) {
        let Some(Incident::Unexplained { text, joining }) = self.incident.take() else { return };
        if joining && self.ladder.is_unproven() {
            return self.on_broken_links(&text);
        }
        let oldest = self.steps.front().map(|step| step.number);
        let suspects =
            oldest.map(|number| self.report_task_fault(number, TaskFault::Crash, text.clone()));
        self.restart(text, "forming the group again", suspects.unwrap_or_default());
    }

    pub(super) fn mark_lost(&mut self, slot: usize, what: &str) {
        self.ranks[slot].set_process(Process::Lost, self.now);
        let cause = format!("{} {what}", self.name(slot));
        match self.members().contains(&slot) {
            true => self.actions.push(Action::SlotLost { slot, cause }),
            false => self.warn(&cause, Some("no plan needs it now")),
        }
    }

    pub(super) fn halt(&mut self, halt: HaltReason) {
        self.phase = Phase::Halted;
        self.actions.push(Action::Halt(halt));
    }

    /// What the rank was doing, for a message.
    pub(super) fn activity(&self, slot: usize) -> String {
        let rank = &self.ranks[slot];
        let step = self.steps.iter().find(|step| step.number == rank.next_step);
        // A peer's error often ends the generation before its cause is known.
        let was_stepping = rank.membership == Membership::Joined
            || (rank.membership == Membership::Leaving && self.is_unexplained());
        match step.filter(|_| was_stepping) {
            Some(step) if step.prompt_tokens > 0 => {
                format!("in a prefill of {} tokens", step.prompt_tokens)
            }
            Some(step) if step.kind == StepKind::Image => "while generating an image".to_owned(),
            Some(step) if step.kind == StepKind::Admit => "while admitting a task".to_owned(),
            Some(step) if step.kind == StepKind::Draft => "while drafting tokens".to_owned(),
            Some(step) if step.kind == StepKind::Copy => "while copying in its cache".to_owned(),
            Some(_) => "while decoding".to_owned(),
            None if self.is_measuring() => "while measuring".to_owned(),
            None => rank.activity().to_owned(),
        }
    }
}
