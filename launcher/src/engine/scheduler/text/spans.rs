//! The steps of `invariant`: batches of decode spans, and between them the spans of tasks that are
//! catching up.

use std::ops::Range;

use crynux_protocol::span::{Span, SpanKind};
use crynux_protocol::step::{BATCH_ROWS, TaskId, Work};

use super::catch_up::CatchUp;
use super::speculation::{BatchSize, BatchStep, BatchWork};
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
                return self.send(vec![span], None);
            }
        }
        self.decode_batch();
    }

    pub(super) fn paged(&mut self) -> &mut PagedState {
        self.paged.as_mut().expect("only a paged cache has spans")
    }

    /// Sends a decode step for the tasks that have waited longest. Returns whether there were any,
    /// or will be once a step in flight has ended.
    fn decode_batch(&mut self) -> bool {
        if self.awaits_drafts() {
            return true;
        }
        let is_pipelined = self.limits.is_pipelined();
        let streams = self.running.iter().filter(|task| task.has_caught_up());
        let max_rows = self.limits.batch_rows(streams.clone().map(|task| task.job.rows).sum());
        let ready = streams.filter(|task| task.can_decode(is_pipelined));
        let ready =
            Vec::from_iter(ready.map(|task| (task.id, task.job.rows, task.next_position())));
        let fits = |rows: usize, more: usize| rows == 0 || rows + more <= max_rows;

        // The batch, unless some task finds no blocks.
        let (mut batch, mut rows, mut context) = (Vec::new(), 0, 0);
        for &(id, own_rows, first) in &ready {
            if fits(rows, own_rows) {
                batch.push(id);
                rows += own_rows;
                context += own_rows * first;
            }
        }
        let Some(mut drafts) = self.drafts_for(&batch, BatchSize { rows, context }) else {
            return true;
        };

        let (mut spans, mut rows, mut positions) = (Vec::new(), 0, 0);
        for (id, own_rows, first) in ready {
            // An earlier span may have preempted it.
            if self.running.iter().all(|task| task.id != id) {
                continue;
            }
            let drafts = drafts.remove(&id);
            let length = 1 + drafts.as_ref().map_or(0, |(_, drafts)| drafts.len());
            let kind = if drafts.is_some() { SpanKind::Verify } else { SpanKind::Decode };
            let request = SpanRequest { task: id, kind, positions: first..first + length };
            if fits(rows, own_rows)
                && (rows == 0 || positions + own_rows * length <= BATCH_ROWS)
                && let Some(mut span) = self.allocate(request, &spans)
                && let Some(task) = self.find(id)
            {
                span.tokens.extend(drafts.iter().flat_map(|(_, drafts)| drafts));
                task.shared_memory |= drafts.is_some();
                task.drafts.on_span_sent(drafts);
                spans.push(span);
                (rows, positions) = (rows + own_rows, positions + own_rows * length);
            }
        }
        if rows > 0 {
            let work =
                if positions > rows { BatchWork::Verify { positions } } else { BatchWork::Plain };
            self.paged().pacing.on_decode();
            self.send(spans, Some(BatchStep { size: BatchSize { rows, context }, work }));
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
        let state = self.find(task)?;
        let tokens = match kind {
            SpanKind::Replay => state.inputs(&positions),
            SpanKind::Decode | SpanKind::Verify if state.steps_in_flight() == 0 => {
                state.inputs(&(positions.start..positions.start + 1))
            }
            _ => Vec::new(),
        };
        let holds_logits = state.job.sampling.is_masked;
        Some(Span { task, kind, positions, tokens, new_blocks, holds_logits })
    }

    fn send(&mut self, spans: Vec<Span>, timed: Option<BatchStep>) {
        self.send_copies();
        self.catch_up_prediction_head(&spans);
        for span in &spans {
            self.paged().blocks.advance(span.task, span.positions.end - span.drafts().len());
            let Some(mut task) = self.take_running(span.task) else { continue };
            task.on_steps_sent(span.outputs());
            self.running.push_back(task);
        }
        self.steps.queue_timed(Work::Spans(spans), timed);
        self.send_copies();
    }

    pub(super) fn send_copies(&mut self) {
        let copies = self.paged().blocks.take_copies();
        if !copies.is_empty() {
            self.steps.queue(Work::Copy(copies));
        }
    }
}
