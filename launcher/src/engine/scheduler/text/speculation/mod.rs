//! Speculative decoding: which drafts a batch's spans get.
//!
//! Each task has its `source`s of drafts, such as `lookup`, which rate their own `acceptance`.
//! `lengths` weighs those chances against the `timings` of recent steps. None of this can change a
//! token, since a draft is accepted only where the model has drawn the same.

mod acceptance;
mod drafter_steps;
mod lengths;
mod lookup;
mod source;
mod task_drafts;
mod timings;

use std::collections::BTreeMap;

use crynux_protocol::draft::{MAX_DRAFTS, MAX_UNCONFIRMED_POSITIONS, Speculation};
use crynux_protocol::job::Token;
use crynux_protocol::plan::Pool;
use crynux_protocol::step::{BATCH_ROWS, PAGE_TOKENS, TaskId};

pub use self::lengths::Source;
use self::lengths::{Choice, Offer};
pub use self::task_drafts::TaskDrafts;
pub use self::timings::{BatchSize, BatchStep, BatchWork, Timings};
use super::{TextScheduler, TextTaskState};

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

    /// The drafts for a batch of tasks. `None` if it must wait for a step.
    pub(super) fn drafts_for(&mut self, batch: &[TaskId], size: BatchSize) -> Option<BatchDrafts> {
        let costs = self.paged().timings.costs(size);
        let room = self.free_positions(batch).saturating_sub(size.rows);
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
        let undrafted = undrafted.map(|choice| (ids[choice.task], choice.count)).collect();
        if must_wait || self.send_draft_step(undrafted, batch, size) {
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
}
