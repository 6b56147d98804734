//! Speculative decoding: which drafts a batch's spans get, and the steps of the ranks' drafter.
//!
//! Each task has its `source`s of drafts, such as `lookup`, which rate their own `acceptance`.
//! `lengths` weighs those chances against the `timings` of recent steps. None of this can change a
//! token, since a draft is accepted only where the model has drawn the same.

mod acceptance;
mod lengths;
mod lookup;
mod source;
mod task_drafts;
mod timings;

use std::collections::BTreeMap;

use crynux_protocol::draft::{
    DraftRequest, DrafterKind, KEPT_HIDDEN_STATES, MAX_DRAFTS, MAX_UNCONFIRMED_POSITIONS,
    Speculation,
};
use crynux_protocol::job::Token;
use crynux_protocol::plan::Pool;
use crynux_protocol::span::Span;
use crynux_protocol::step::{BATCH_ROWS, PAGE_TOKENS, TaskId, TaskOutput, Work};

pub use self::lengths::Source;
use self::lengths::{Choice, Offer};
pub use self::task_drafts::TaskDrafts;
pub use self::timings::{Shape, StepShape, Timings};
use super::{TextScheduler, TextTaskState};
use crate::engine::DraftLogits;
use crate::engine::scheduler::TaskUpdate;

pub type BatchDrafts = BTreeMap<TaskId, (Source, Vec<Token>)>;

impl TextTaskState {
    /// The most drafts that its next span may have. A suspect's fault may have come from drafts.
    fn draft_limit(&self, may_take_a_page: bool) -> usize {
        if self.job.rows > 1 || self.suspicion.fault.is_some() {
            return 0;
        }
        let in_page = PAGE_TOKENS - 1 - self.next_position() % PAGE_TOKENS;
        let steps_left = self.job.max_new_tokens - self.steps_sent - 1;
        steps_left.min(if may_take_a_page { MAX_DRAFTS } else { in_page.min(MAX_DRAFTS) })
    }

    /// Gives the drafter the known tokens that it lacks, up to the one at `position`.
    fn draft_request(&mut self, position: usize, count: usize) -> DraftRequest {
        let prompt = self.job.prompt.len();
        let end = (position + 1).min(prompt + self.token_log.steps());
        let first = prompt + std::mem::replace(&mut self.drafts.sent_to_drafter, end - prompt);
        let (task, tokens) = (self.id, self.inputs(&(first..end)));
        DraftRequest { task, first, tokens, count, new_blocks: Vec::new() }
    }
}

impl TextScheduler {
    /// Whether a step in flight decides where some task goes on, or with which drafts. On a single
    /// stage the other tasks wait for it too, so that the batch stays whole.
    pub(super) fn awaits_drafts(&self) -> bool {
        let awaits = |task: &TextTaskState| {
            let is_checking = !task.drafts.unchecked().is_empty() && task.held_steps() == 0;
            is_checking || task.drafts.awaits_drafter
        };
        !self.limits.is_pipelined() && self.running.iter().any(awaits)
    }

    /// The drafts for a batch of tasks with this many rows. `None` if it must wait for a step.
    pub(super) fn drafts_for(&mut self, batch: &[TaskId], rows: usize) -> Option<BatchDrafts> {
        let costs = self.paged().timings.costs(rows);
        let room = self.free_positions(batch).saturating_sub(rows);
        let fixed_count = match self.limits.speculation {
            Speculation::Auto if room > 0 && costs.is_some() => None,
            Speculation::Fixed(count) => Some(count),
            Speculation::Auto | Speculation::Off => return Some(BatchDrafts::new()),
        };
        let (ids, offers) = self.offers(batch);
        let choices = match fixed_count {
            Some(count) => lengths::fixed(&offers, room, count),
            None => lengths::fastest(&offers, room, &costs?),
        };
        // Drafts follow the latest token. Until it is known, they were rated without it.
        let is_behind = |id: TaskId| self.running_task(id).steps_in_flight() > 0;
        let must_wait = match fixed_count {
            Some(_) => ids.iter().any(|&id| is_behind(id)),
            None => choices.iter().any(|choice| is_behind(ids[choice.task])),
        };
        let undrafted = choices.iter().filter(|choice| !choice.offer.is_ready);
        let undrafted = Vec::from_iter(undrafted.map(|choice| (ids[choice.task], choice.count)));
        if must_wait || self.send_draft_step(&undrafted, batch, rows) {
            return None;
        }
        let drafts = choices.iter().filter_map(|&Choice { task, offer, count }| {
            let drafts = self.find(ids[task])?.drafts.drafts(offer.source, count);
            (!drafts.is_empty()).then_some((ids[task], (offer.source, drafts)))
        });
        Some(drafts.collect())
    }

    /// The most positions that a pass with drafts may have.
    fn free_positions(&mut self, batch: &[TaskId]) -> usize {
        if self.paged().blocks.paging().blocks[Pool::States] == 0 {
            return BATCH_ROWS;
        }
        let others = self.running.iter().filter(|task| !batch.contains(&task.id));
        let unconfirmed = others.map(|task| task.drafts.unconfirmed_positions).sum();
        MAX_UNCONFIRMED_POSITIONS.saturating_sub(unconfirmed)
    }

    /// The tasks of a batch that may draft, and each one's offers.
    fn offers(&mut self, batch: &[TaskId]) -> (Vec<TaskId>, Vec<Vec<Offer>>) {
        let may_take_a_page = self.paged().blocks.has_a_page_for_every_row();
        let sources = match self.limits.drafter {
            Some(_) => &[Source::Launcher, Source::Ranks][..],
            None => &[Source::Launcher],
        };
        let tasks = self.running.iter_mut().filter(|task| batch.contains(&task.id));
        let offers = tasks.filter_map(|task| {
            let limit = Some(task.draft_limit(may_take_a_page)).filter(|&limit| limit > 0)?;
            Some((task.id, task.drafts.offers((&task.job, &task.token_log), sources, limit)))
        });
        let (ids, mut offers): (_, Vec<Vec<Offer>>) = offers.unzip();
        // The drafter runs once before each pass.
        if offers.iter().flatten().any(|offer| offer.source == Source::Ranks && offer.is_ready) {
            offers.iter_mut().for_each(|offers| offers.retain(|offer| offer.is_ready));
        }
        (ids, offers)
    }

    /// Has the ranks draft this many tokens for each task. Returns whether any had the blocks.
    fn send_draft_step(
        &mut self,
        counts: &[(TaskId, usize)],
        batch: &[TaskId],
        rows: usize,
    ) -> bool {
        let requests = counts.iter().filter_map(|&(id, count)| {
            let position = self.running_task(id).next_position();
            let new_blocks = self.paged().blocks.extend(id, position + count)?;
            Some(DraftRequest { new_blocks, ..self.find(id)?.draft_request(position, count) })
        });
        let requests = Vec::from_iter(requests);
        let Some(rounds) = requests.iter().map(|request| request.count).max() else { return false };
        let tasks = self.running.iter_mut().filter(|task| batch.contains(&task.id));
        tasks.for_each(|task| task.drafts.awaits_drafter = true);
        // A drafter that has far to catch up says nothing about its usual time.
        let is_usual = requests.iter().all(|request| request.tokens.len() <= MAX_DRAFTS + 1);
        let shape = is_usual.then_some(StepShape { rows, work: Shape::Draft { rounds } });
        self.steps.queue_drafting(Work::Draft(requests), shape, batch.into());
        true
    }

    /// `batch` is the tasks that waited for the step.
    pub(super) fn on_drafted(&mut self, batch: &[TaskId], outputs: Vec<TaskOutput>) {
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
    pub(super) fn catch_up_prediction_head(&mut self, spans: &[Span]) {
        if self.limits.drafter != Some(DrafterKind::PredictionHead) {
            return;
        }
        let requests = spans.iter().filter(|span| !span.is_prompt()).filter_map(|span| {
            let task = self.find(span.task).filter(|task| task.job.rows == 1)?;
            let oldest = task.job.prompt.len() + task.drafts.sent_to_drafter - 1;
            let is_due = span.positions.end - oldest > KEPT_HIDDEN_STATES;
            is_due.then(|| task.draft_request(span.positions.start, 0))
        });
        let requests = Vec::from_iter(requests);
        if !requests.is_empty() {
            self.steps.queue(Work::Draft(requests));
        }
    }
}
