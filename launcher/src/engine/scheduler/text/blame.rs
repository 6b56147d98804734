//! Finds the task that caused a fault, by running each suspect alone.

use crynux_protocol::step::TaskId;

use super::{TextScheduler, TextTaskState};
use crate::engine::EngineError;
use crate::ranks::supervisor::{SELF_TEST, TaskFault};

/// What is known of a task's part in faults.
#[derive(Default)]
pub struct Suspicion {
    /// How a rank last failed while running it. It then runs alone, so a second fault is its own.
    pub fault: Option<TaskFault>,
    /// One of a batch is cleared by this many steps alone, or else the whole batch would run to its
    /// end one task at a time.
    cleared_by_steps: Option<usize>,
    /// That happens only once, so that faults cannot go on without an end.
    was_cleared: bool,
}

impl TextScheduler {
    pub(super) fn blame(&mut self, tasks: &[TaskId], fault: TaskFault, cause: &str) {
        let is_batch = tasks.len() > 1 && self.paged.is_some();
        for &id in tasks {
            let Some(task) = self.find(id) else { continue };
            let may_be_cleared = is_batch && !task.suspicion.was_cleared;
            task.suspicion.cleared_by_steps = may_be_cleared.then(|| task.steps_to_progress());
            match (fault, task.suspicion.fault.replace(fault)) {
                (TaskFault::Crash, Some(TaskFault::Crash)) if id != SELF_TEST => {
                    self.fail(id, EngineError::RepeatedCrash(cause.into()))
                }
                (TaskFault::OutOfMemory, _) if !task.shared_memory => {
                    self.fail(id, EngineError::OutOfMemory(cause.into()));
                }
                _ => {}
            }
        }
    }

    /// Clears a suspect that has got past its fault, and lets the other suspects go first.
    pub(super) fn clear_suspect(&mut self) {
        let is_suspect = |task: &TextTaskState| task.suspicion.fault.is_some();
        if let Some(task) = self.running.front_mut()
            && task.suspicion.cleared_by_steps.is_some_and(|steps| task.steps_done() >= steps)
        {
            task.suspicion = Suspicion { was_cleared: true, ..Suspicion::default() };
            let id = task.id;
            if self.waiting.iter().any(is_suspect) {
                self.requeue(id);
            }
        }
        if self.running.is_empty() && self.waiting.iter().any(is_suspect) {
            // The self-test's id is the largest, and it comes first.
            let order = |task: &TextTaskState| (!is_suspect(task), task.id.wrapping_add(1));
            self.waiting.make_contiguous().sort_by_key(order);
        }
    }
}
