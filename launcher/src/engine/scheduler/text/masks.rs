//! The steps of tasks with a grammar. Their passes hold their logits, and a later step samples them
//! under the masks. So a mask is computed while the ranks run the pass that it is for, and no rank
//! ever waits for one.

use std::sync::mpsc::{Receiver, TryRecvError};

use crynux_protocol::job::Token;
use crynux_protocol::mask::{TaskMasks, TokenMask};
use crynux_protocol::step::Work;

use super::{TextScheduler, TextTaskState};
use crate::engine::EngineError;
use crate::engine::masks::{MaskJob, NextMasks, RowMatchers};

/// A task's masks from the first step that no run has finished. A replay needs no others, since its
/// masks allow only the tokens that are known.
pub struct MaskState {
    /// `None` while a job has them.
    next: Option<NextMasks>,
    computing: Option<Receiver<NextMasks>>,
    /// How many of the steps sent in this run wait for their masks.
    pub held_steps: usize,
    /// Whether the ranks have run out of work while these masks were awaited.
    is_late: bool,
}

impl MaskState {
    pub fn new(matchers: RowMatchers) -> Self {
        Self { next: Some(matchers.into()), computing: None, held_steps: 0, is_late: false }
    }

    /// Takes the tokens of a new step. Fails if the grammar had no masks for it.
    pub fn on_tokens(&mut self, tokens: &[Token]) -> Result<(), EngineError> {
        self.next.as_mut().expect("a new step was sampled without its masks").advance(tokens)
    }

    fn receive(&mut self) -> Result<(), EngineError> {
        match self.computing.as_ref().map(Receiver::try_recv) {
            Some(Ok(next)) => (self.next, self.computing) = (Some(next), None),
            Some(Err(TryRecvError::Disconnected)) => {
                return Err(EngineError::Grammar("its masks could not be computed".into()));
            }
            Some(Err(TryRecvError::Empty)) | None => {}
        }
        self.error().map_or(Ok(()), |error| Err(error.clone()))
    }

    pub fn error(&self) -> Option<&EngineError> {
        self.next.as_ref()?.error()
    }
}

impl TextTaskState {
    pub(super) fn take_mask_job(&mut self) -> Option<MaskJob> {
        let (state, drafts) = (self.masks.as_mut()?, self.drafts.unchecked());
        let (job, computed) = MaskJob::new(state.next.take_if(|it| !it.covers(drafts))?, drafts);
        state.computing = Some(computed);
        Some(job)
    }

    /// Whether there are masks for all the steps that have been sent.
    fn has_masks(&self) -> bool {
        let (drafts, next) = (self.drafts.unchecked(), self.masks.as_ref().map(|it| &it.next));
        let is_covered = matches!(next, Some(Some(next)) if next.covers(drafts));
        self.steps_sent <= self.token_log.steps() + if is_covered { 1 + drafts.len() } else { 0 }
    }

    /// Its state, if it holds logits whose masks are not there yet.
    fn awaited_masks(&mut self) -> Option<&mut MaskState> {
        let awaits = self.held_steps() > 0 && !self.has_masks();
        self.masks.as_mut().filter(|_| awaits)
    }

    /// The masks for the logits that it holds, if they are there.
    fn take_masks(&mut self) -> Option<TaskMasks> {
        let is_due = self.held_steps() > 0 && self.has_masks();
        let (state, log) = (self.masks.as_mut().filter(|_| is_due)?, &self.token_log);
        let positions = std::mem::take(&mut state.held_steps);
        state.is_late = false;
        let masks_of = |step: usize| match step.checked_sub(log.steps()).zip(state.next.as_ref()) {
            Some((drafts, next)) => next.after(drafts),
            None => log.tokens(step).iter().map(|&token| TokenMask::Only(vec![token])).collect(),
        };
        let masks = (self.steps_sent - positions..self.steps_sent).flat_map(masks_of).collect();
        Some(TaskMasks { task: self.id, positions, masks })
    }
}

impl TextScheduler {
    pub(super) fn receive_masks(&mut self) {
        let receive = |it: &mut TextTaskState| Some((it.id, it.masks.as_mut()?.receive().err()?));
        for (id, error) in Vec::from_iter(self.running.iter_mut().filter_map(receive)) {
            self.fail(id, error);
        }
    }

    /// Whether to send nothing until more masks have come, so that the tasks stay in one batch.
    /// That lasts only while the ranks have work. Then the others go on, and a late task follows.
    pub(super) fn wait_for_masks(&mut self, are_ranks_busy: bool) -> bool {
        let mut awaits = false;
        for state in self.running.iter_mut().filter_map(TextTaskState::awaited_masks) {
            state.is_late |= !are_ranks_busy;
            awaits |= !state.is_late;
        }
        awaits
    }

    pub(super) fn sample_held_logits(&mut self) {
        let tasks = Vec::from_iter(self.running.iter_mut().filter_map(TextTaskState::take_masks));
        if !tasks.is_empty() {
            self.steps.queue(Work::Sample(tasks));
        }
    }
}
