//! The steps of the ranks' drafter, which catch it up with generated tokens and have it draft.

use std::collections::BTreeMap;

use crynux_protocol::draft::{DraftRequest, DrafterKind, KEPT_HIDDEN_STATES, MAX_DRAFTS};
use crynux_protocol::span::Span;
use crynux_protocol::step::{BATCH_ROWS, TaskId, TaskOutput, Work};

use super::super::{TextScheduler, TextTaskState};
use super::{BatchSize, BatchStep, BatchWork};
use crate::engine::DraftLogits;
use crate::engine::scheduler::TaskUpdate;

/// The most tokens that a drafter catches up with before one pass. A draft model falls behind while
/// it is not used, and every stream waits for it.
const MAX_CATCH_UP_TOKENS: usize = 2 * BATCH_ROWS;

impl TextTaskState {
    /// The position of the first token that the drafter lacks.
    fn drafter_position(&self) -> usize {
        self.job.prompt.len() + self.drafts.sent_to_drafter
    }

    /// Gives the drafter the known tokens that it lacks before `end`.
    fn draft_request(&mut self, end: usize, count: usize) -> DraftRequest {
        let first = self.drafter_position();
        let tokens = self.inputs(&(first..end.min(self.job.prompt.len() + self.token_log.steps())));
        self.drafts.sent_to_drafter += tokens.len();
        DraftRequest { task: self.id, first, tokens, count, new_blocks: Vec::new() }
    }
}

impl TextScheduler {
    /// Has the ranks draft this many tokens for each task, if it has the blocks and the drafter is
    /// not too far behind. Returns whether there are any drafts to wait for.
    pub(super) fn send_draft_step(
        &mut self,
        mut counts: Vec<(TaskId, usize)>,
        batch: &[TaskId],
        size: BatchSize,
    ) -> bool {
        let lag = |task: &TextTaskState| task.next_position() + 1 - task.drafter_position();
        counts.sort_by_key(|&(id, _)| lag(self.running_task(id)));
        let mut room = MAX_CATCH_UP_TOKENS;
        let requests = counts.into_iter().filter_map(|(id, count)| {
            let first = self.running_task(id).drafter_position();
            let lag = lag(self.running_task(id));
            let request = if lag <= room {
                let new_blocks = self.paged().blocks.extend(id, first + lag + count - 1)?;
                DraftRequest { new_blocks, ..self.find(id)?.draft_request(first + lag, count) }
            } else {
                self.find(id).filter(|_| room > 0)?.draft_request(first + room, 0)
            };
            room -= request.tokens.len();
            Some(request)
        });
        let requests = Vec::from_iter(requests);
        let rounds = requests.iter().map(|request| request.count).max().unwrap_or(0);
        if rounds == 0 {
            self.send_catch_up(requests);
            return false;
        }
        for task in self.running.iter_mut().filter(|task| batch.contains(&task.id)) {
            (task.drafts.awaits_drafter, task.shared_memory) = (true, true);
        }
        // A drafter that has far to catch up says nothing about its usual time.
        let is_usual = requests.iter().all(|request| request.tokens.len() <= MAX_DRAFTS + 1);
        let timed = is_usual.then_some(BatchStep { size, work: BatchWork::Draft { rounds } });
        self.steps.queue_drafting(Work::Draft(requests), timed, batch.into());
        true
    }

    fn send_catch_up(&mut self, requests: Vec<DraftRequest>) {
        if !requests.is_empty() {
            self.steps.queue(Work::Draft(requests));
        }
    }

    /// `batch` is the tasks that waited for the step.
    pub(in super::super) fn on_drafted(&mut self, batch: &[TaskId], outputs: Vec<TaskOutput>) {
        let mut outputs = BTreeMap::from_iter(outputs.into_iter().map(|it| (it.task, it)));
        for task in self.running.iter_mut().filter(|task| batch.contains(&task.id)) {
            // It is not waiting if it has been preempted since.
            let was_waiting = std::mem::take(&mut task.drafts.awaits_drafter);
            let Some(output) = outputs.remove(&task.id).filter(|_| was_waiting) else { continue };
            let drafts = output.tokens.unwrap_or_default();
            if task.job.keep_draft_logits {
                let (after, drafts) = (task.token_log.steps(), drafts.clone());
                let logits = DraftLogits { after, drafts, logits: output.logits };
                self.updates.push((task.id, TaskUpdate::DraftLogits(logits)));
            }
            task.drafts.on_drafted(drafts);
        }
    }

    /// Has a prediction head take the hidden states that these spans would push out.
    pub(in super::super) fn catch_up_prediction_head(&mut self, spans: &[Span]) {
        if self.limits.drafter != Some(DrafterKind::PredictionHead) {
            return;
        }
        let requests = spans.iter().filter(|span| !span.is_prompt()).filter_map(|span| {
            let task = self.find(span.task).filter(|task| task.job.rows == 1)?;
            let oldest = task.drafter_position() - 1;
            let is_due = span.positions.end - oldest > KEPT_HIDDEN_STATES;
            is_due.then(|| task.draft_request(span.positions.start + 1, 0))
        });
        let requests = Vec::from_iter(requests);
        self.send_catch_up(requests);
    }
}
