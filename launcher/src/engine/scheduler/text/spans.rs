//! The steps of `invariant`: batches of decode spans, and between them the spans of tasks that are
//! catching up.

use std::ops::Range;

use crynux_protocol::span::{Span, SpanKind};
use crynux_protocol::step::{TaskId, Work};

use super::catch_up::CatchUp;
use super::{PagedState, TextScheduler};
use crate::engine::scheduler::TaskUpdate;

/// A span that has no blocks yet.
pub(super) struct SpanRequest {
    pub task: TaskId,
    pub kind: SpanKind,
    pub positions: Range<usize>,
}

impl TextScheduler {
    pub(super) fn schedule_spans(&mut self) {
        self.clear_suspect();
        self.admit_tasks();
        for CatchUp { span, cost } in self.catch_up_spans() {
            if self.paged().pacing.is_decode_due(cost) && self.decode_batch() {
                return;
            }
            // An earlier candidate, or the attempt to decode, may have preempted it.
            let is_running = self.running.iter().any(|task| task.id == span.task);
            if is_running && let Some(span) = self.allocate(span, &[]) {
                self.paged().pacing.on_pass(cost);
                self.paged().passes += 1;
                return self.send(vec![span]);
            }
        }
        self.decode_batch();
    }

    fn paged(&mut self) -> &mut PagedState {
        self.paged.as_mut().expect("only a paged cache has spans")
    }

    /// Sends a decode step for the tasks that have waited longest. Returns whether there were any.
    fn decode_batch(&mut self) -> bool {
        let is_pipelined = self.limits.is_pipelined();
        let streams = self.running.iter().filter(|task| task.has_caught_up());
        let max_rows = self.limits.batch_rows(streams.clone().map(|task| task.job.rows).sum());
        let ready = streams.filter(|task| task.can_decode(is_pipelined)).map(|task| task.id);
        let (mut spans, mut rows) = (Vec::new(), 0);
        for id in Vec::from_iter(ready) {
            let Some(task) = self.running.iter().find(|task| task.id == id) else { continue };
            let (position, with_task) = (task.next_position(), rows + task.job.rows);
            let request =
                SpanRequest { task: id, kind: SpanKind::Decode, positions: position..position + 1 };
            if (rows == 0 || with_task <= max_rows)
                && let Some(span) = self.allocate(request, &spans)
            {
                spans.push(span);
                rows = with_task;
            }
        }
        if rows > 0 {
            self.paged().pacing.on_decode();
            self.send(spans);
        }
        rows > 0
    }

    /// Gives a span its blocks, and preempts newer tasks for them. `batch` is the step so far.
    fn allocate(
        &mut self,
        SpanRequest { task, kind, positions }: SpanRequest,
        batch: &[Span],
    ) -> Option<Span> {
        let new_blocks = loop {
            if let Some(new_blocks) = self.paged().blocks.extend(task, positions.end) {
                break new_blocks;
            }
            // The newest task waits for blocks. If its last step has been sent, it is about to
            // free its own.
            let newest = self.running.iter().max_by_key(|task| task.id)?;
            let is_in_batch = batch.iter().any(|span| span.task == newest.id);
            if newest.id == task || is_in_batch || !newest.has_steps_left() {
                return None;
            }
            let id = newest.id;
            tracing::debug!(task = id, "preempted, since the KV cache is full; it will resume");
            self.updates.push((id, TaskUpdate::Preempted));
            self.requeue(id);
        };
        let needs_tokens = match kind {
            SpanKind::Prompt { .. } => false,
            SpanKind::Decode => self.limits.is_pipelined(),
            SpanKind::Replay | SpanKind::Verify => true,
        };
        let state = self.find(task)?;
        let tokens = if needs_tokens { state.inputs(&positions) } else { Vec::new() };
        let holds_logits = state.job.sampling.is_masked;
        Some(Span { task, kind, positions, tokens, new_blocks, holds_logits })
    }

    fn send(&mut self, spans: Vec<Span>) {
        self.send_copies();
        for span in &spans {
            self.paged().blocks.advance(span.task, span.positions.end);
            let Some(mut task) = self.take_running(span.task) else { continue };
            task.on_steps_sent(span.outputs());
            self.running.push_back(task);
        }
        self.outbox.push_back(Work::Spans(spans));
        self.send_copies();
    }

    pub(super) fn send_copies(&mut self) {
        let copies = self.paged().blocks.take_copies();
        self.outbox.extend((!copies.is_empty()).then_some(Work::Copy(copies)));
    }
}
