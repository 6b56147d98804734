//! The steps that have been decided and not finished, and how long each took.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crynux_protocol::step::{TaskId, Work};

use super::speculation::BatchStep;

#[derive(Default)]
pub struct StepQueue {
    /// Steps that go out in this order.
    outbox: VecDeque<(Work, StepInfo)>,
    /// Steps that the ranks have not finished, and when each was sent.
    in_flight: VecDeque<(StepInfo, Instant)>,
    last_finish: Option<Instant>,
}

/// What is kept of a step once it is sent.
pub struct StepInfo {
    pub runs_the_model: bool,
    pub samples_held_logits: bool,
    pub pixels: usize,
    /// Only for a step whose time tells what drafts cost.
    pub timed: Option<BatchStep>,
    /// For a step that drafts, the tasks that wait for it.
    pub drafts_for: Option<Vec<TaskId>>,
}

impl StepInfo {
    fn of(work: &Work) -> Self {
        Self {
            runs_the_model: matches!(work, Work::Prefill { .. } | Work::Decode(_) | Work::Spans(_)),
            samples_held_logits: matches!(work, Work::Sample(_)),
            pixels: work.job().map_or(0, |job| job.pixels()),
            timed: None,
            drafts_for: None,
        }
    }
}

impl StepQueue {
    pub fn queue(&mut self, work: Work) {
        self.queue_timed(work, None);
    }

    pub fn queue_timed(&mut self, work: Work, timed: Option<BatchStep>) {
        let info = StepInfo { timed, ..StepInfo::of(&work) };
        self.outbox.push_back((work, info));
    }

    pub fn queue_drafting(&mut self, work: Work, timed: Option<BatchStep>, batch: Vec<TaskId>) {
        let info = StepInfo {
            runs_the_model: true,
            timed,
            drafts_for: Some(batch),
            ..StepInfo::of(&work)
        };
        self.outbox.push_back((work, info));
    }

    pub fn has_unsent(&self) -> bool {
        !self.outbox.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.outbox.is_empty() && self.in_flight.is_empty()
    }

    /// Oldest first.
    pub fn in_flight(&self) -> impl Iterator<Item = &StepInfo> {
        self.in_flight.iter().map(|(info, _)| info)
    }

    pub fn send(&mut self, now: Instant) -> Option<Work> {
        let (work, info) = self.outbox.pop_front()?;
        self.in_flight.push_back((info, now));
        Some(work)
    }

    /// The oldest step, and its time. A single stage starts a step only once the last has ended.
    pub fn finish(&mut self, now: Instant, is_pipelined: bool) -> Option<(StepInfo, Duration)> {
        let (info, sent) = self.in_flight.pop_front()?;
        let last_finish = self.last_finish.replace(now).filter(|_| !is_pipelined);
        Some((info, now - last_finish.map_or(sent, |last| last.max(sent))))
    }
}
