//! Which restarts count against the budget. Those that a task has caused do not, or one bad
//! request could end the engine for everybody.
//!
//! So a restart during a task is pending until that task ends. If the task finishes, the fault was
//! the machine's. If not, the engine runs a small self-test, whose faults always count.

use std::time::Instant;

use crynux_protocol::step::TaskId;

use super::{Action, HaltReason, Phase, Supervisor};

/// The task id of the self-test.
pub const SELF_TEST: TaskId = TaskId::MAX;

pub(super) struct PendingRestart {
    /// The tasks that were running, and have not finished since.
    suspects: Vec<TaskId>,
    cause: String,
}

impl Supervisor {
    /// Call it when a task has its result, which shows that it caused none of its restarts.
    pub fn task_finished(&mut self, task: TaskId, now: Instant) -> Vec<Action> {
        self.transition(now, |this| {
            this.pending_restarts.iter_mut().for_each(|it| it.suspects.retain(|&id| id != task));
            let due = this.pending_restarts.extract_if(.., |it| it.suspects.is_empty());
            for PendingRestart { cause, .. } in Vec::from_iter(due) {
                if this.spend(&cause).is_none() {
                    return;
                }
            }
            if this.phase == Phase::Serving {
                this.first_failure = None;
                this.budget.mark_healthy(now);
            }
        })
    }

    /// Call it when a task has ended without a result. Returns whether any restart is attributed to
    /// it, in which case the ranks must run a [`SELF_TEST`].
    pub fn task_dropped(&mut self, task: TaskId) -> bool {
        let before = self.pending_restarts.len();
        self.pending_restarts.retain(|it| !it.suspects.contains(&task));
        self.pending_restarts.len() < before
    }

    /// Accounts for a restart that `suspects` may have caused, or halts if none is left.
    pub(super) fn restart(&mut self, cause: String, next_action: &str, suspects: Vec<TaskId>) {
        let limit = self.budget.limit();
        // A budget of zero forbids restarts, whoever causes them.
        let number = if suspects.is_empty() || limit == 0 {
            let Some(number) = self.spend(&cause) else { return };
            number
        } else {
            self.pending_restarts.push(PendingRestart { suspects, cause: cause.clone() });
            self.budget.spent(self.now) + self.pending_restarts.len() as u32
        };
        self.restarts += 1;
        let response = match number <= limit {
            true => format!("{next_action}, restart {number} of {limit}"),
            false => format!("{next_action} to see whether the task is at fault"),
        };
        self.warn(&cause, Some(&response));
    }

    fn spend(&mut self, cause: &str) -> Option<u32> {
        let first = self.first_failure.get_or_insert_with(|| cause.into()).clone();
        let number = self.budget.spend(self.now);
        if number.is_none() {
            let history = if first == cause { first } else { format!("{first}; later, {cause}") };
            let limit = self.budget.limit();
            self.halt(HaltReason::RestartsSpent(format!(
                "{history}; no restart is left (--max-restarts is {limit})"
            )));
        }
        number
    }
}
