//! The steps of tasks with a grammar. Their passes hold their logits, and a later step samples them
//! under the masks. So a mask is computed while the ranks run the pass that it is for, and no rank
//! ever waits for one.

use std::sync::mpsc::{Receiver, TryRecvError};

use crynux_protocol::job::Token;
use crynux_protocol::mask::{TaskMasks, TokenMask};
use crynux_protocol::step::Work;

use super::token_log::TokenLog;
use super::{TextScheduler, TextTaskState};
use crate::engine::EngineError;
use crate::engine::masks::{ComputedMasks, MaskJob, RowMatchers};

/// A task's masks for the first step that no run has finished. A replay needs no others, since its
/// masks allow only the tokens that are known.
pub struct MaskState {
    progress: Progress,
    /// How many of the steps sent in this run wait for their masks.
    pub held_steps: usize,
    /// Whether the ranks have run out of work while these masks were awaited.
    is_late: bool,
}

enum Progress {
    /// With the tokens of the step before.
    Due(RowMatchers, Vec<Token>),
    Computing(Receiver<ComputedMasks>),
    Ready(RowMatchers, Vec<TokenMask>),
    /// Only while it changes from one of those to another.
    Taken,
}

impl MaskState {
    pub fn new(matchers: RowMatchers) -> Self {
        Self { progress: Progress::Due(matchers, Vec::new()), held_steps: 0, is_late: false }
    }

    fn update(&mut self, change: impl FnOnce(Progress) -> Progress) {
        self.progress = change(std::mem::replace(&mut self.progress, Progress::Taken));
    }

    /// Takes the tokens of a new step.
    pub fn on_tokens(&mut self, tokens: &[Token]) {
        self.update(|progress| match progress {
            Progress::Ready(matchers, _) => Progress::Due(matchers, tokens.into()),
            _ => unreachable!("a new step was sampled without its masks"),
        });
    }

    pub fn take_job(&mut self) -> Option<MaskJob> {
        let mut job = None;
        self.update(|progress| {
            let Progress::Due(matchers, tokens) = progress else { return progress };
            let (new, computed) = MaskJob::new(matchers, tokens);
            job = Some(new);
            Progress::Computing(computed)
        });
        job
    }

    fn receive(&mut self) -> Result<(), EngineError> {
        let Progress::Computing(computed) = &self.progress else { return Ok(()) };
        let (matchers, masks) = match computed.try_recv() {
            Ok(computed) => computed?,
            Err(TryRecvError::Empty) => return Ok(()),
            Err(TryRecvError::Disconnected) => {
                return Err(EngineError::Grammar("its masks could not be computed".into()));
            }
        };
        self.progress = Progress::Ready(matchers, masks);
        Ok(())
    }

    /// Whether there are masks for all of the first `steps` steps.
    fn covers(&self, steps: usize, log: &TokenLog) -> bool {
        steps <= log.steps() + usize::from(matches!(self.progress, Progress::Ready(..)))
    }

    fn masks_of(&self, step: usize, log: &TokenLog) -> Vec<TokenMask> {
        match &self.progress {
            Progress::Ready(_, masks) if step == log.steps() => masks.clone(),
            _ => log.tokens(step).iter().map(|&token| TokenMask::Only(vec![token])).collect(),
        }
    }
}

impl TextTaskState {
    /// Its state, if it holds logits whose masks are not there yet.
    fn awaited_masks(&mut self) -> Option<&mut MaskState> {
        let state = self.masks.as_mut().filter(|state| state.held_steps > 0)?;
        (!state.covers(self.steps_sent, &self.token_log)).then_some(state)
    }

    /// The masks for the logits that it holds, if they are there.
    fn take_masks(&mut self) -> Option<TaskMasks> {
        let (end, log) = (self.steps_sent, &self.token_log);
        let state = self.masks.as_mut().filter(|it| it.held_steps > 0 && it.covers(end, log))?;
        let positions = std::mem::take(&mut state.held_steps);
        state.is_late = false;
        let masks = (end - positions..end).flat_map(|step| state.masks_of(step, log)).collect();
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
        self.outbox.extend((!tasks.is_empty()).then_some(Work::Sample(tasks)));
    }
}
