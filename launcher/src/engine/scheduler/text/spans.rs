//! The steps of `invariant`: batches of decode spans, and between them the spans of tasks that are
//! catching up, which are a prompt's chunks and the replay of tokens that are already known.

use std::ops::Range;

use crynux_protocol::span::{Span, SpanKind};
use crynux_protocol::step::{BATCH_ROWS, TaskId, Work};

use super::pictures::MAX_HELD_PIXELS;
use super::{Paged, TextScheduler, TextTaskState};
use crate::engine::scheduler::TaskUpdate;

/// A span that has no blocks yet.
struct Wanted {
    task: TaskId,
    kind: SpanKind,
    positions: Range<usize>,
}

impl TextScheduler {
    pub(super) fn schedule_spans(&mut self) {
        self.admit_tasks();
        for wanted in self.catch_up_spans() {
            let pacing = &self.paged().pacing;
            let cost = pacing.cost(wanted.positions.start, wanted.positions.len());
            if pacing.is_decode_due(cost) && self.decode_batch() {
                return;
            }
            // An earlier candidate, or the attempt to decode, may have preempted it.
            let is_running = self.running.iter().any(|task| task.id == wanted.task);
            if is_running && let Some(span) = self.allocate(wanted, &[]) {
                self.paged().pacing.on_pass(cost);
                return self.send(vec![span]);
            }
        }
        self.decode_batch();
    }

    fn paged(&mut self) -> &mut Paged {
        self.paged.as_mut().expect("only a paged cache has spans")
    }

    /// Admits tasks in order, until one finds no room. One that only waits for its pictures or for
    /// a shared prefix lets the others pass.
    fn admit_tasks(&mut self) {
        let mut index = 0;
        while self.waiting.get(index).is_some_and(|task| self.has_place_for(task)) {
            let held_pixels: usize = self.running.iter().map(TextTaskState::pixels_on_ranks).sum();
            let (task, Some(paged)) = (&mut self.waiting[index], &mut self.paged) else { return };
            let pixels = task.job.pixels();
            let is_crowded = pixels.min(held_pixels) > 0 && pixels + held_pixels > MAX_HELD_PIXELS;
            if is_crowded || task.undecoded_source().is_some() {
                index += 1;
                continue;
            }
            let keys = paged.keys_of(task);
            if paged.blocks.await_prefix(&task.job, &keys) {
                index += 1;
                continue;
            }
            // With less room, a task would be preempted before it had got further than before.
            let positions = task.positions_to_progress();
            let Some(cached) = paged.blocks.admit(task.id, &task.job, keys, positions) else {
                return;
            };
            let job = task.take_job_after(cached, paged.vision.as_ref());
            self.updates.push((task.id, TaskUpdate::CachedTokens(cached)));
            self.outbox.push_back(Work::Admit { task: task.id, job: job.into() });
            self.start(index);
            self.send_copies();
        }
    }

    /// The next span of the task whose turn it is, and then that of the oldest, for when the first
    /// finds no blocks.
    fn catch_up_spans(&self) -> Vec<Wanted> {
        let Some(Paged { blocks, pacing, .. }) = &self.paged else { return Vec::new() };
        let left =
            |task: &TextTaskState| task.known_positions().saturating_sub(blocks.position(task.id));
        let behind = self.running.iter().filter(|task| left(task) > 0);
        let oldest = behind.clone().min_by_key(|task| task.id);
        let shortest = behind.min_by_key(|task| (left(task), task.id));
        let has_streams = self.running.iter().any(|task| left(task) == 0);
        let next_span = |task: &TextTaskState| {
            let (first, length) = (blocks.position(task.id), task.job.prompt.len());
            let (kind, end) = if first < length {
                let chunk = match has_streams {
                    true => pacing.chunk_beside_streams(first),
                    false => blocks.paging().chunk_tokens,
                };
                (SpanKind::Prompt { length }, blocks.chunk_limit(task.id).min(first + chunk))
            } else {
                (SpanKind::Replay, first + (BATCH_ROWS / task.job.rows).clamp(1, left(task)))
            };
            Wanted { task: task.id, kind, positions: first..end }
        };
        let turns = shortest.filter(|_| !pacing.is_oldest_next()).into_iter().chain(oldest);
        let mut spans: Vec<_> = turns.map(next_span).collect();
        spans.dedup_by_key(|span| span.task);
        spans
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
            let wanted =
                Wanted { task: id, kind: SpanKind::Decode, positions: position..position + 1 };
            if (rows == 0 || with_task <= max_rows)
                && let Some(span) = self.allocate(wanted, &spans)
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
        Wanted { task, kind, positions }: Wanted,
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
            self.preempt(newest.id);
        };
        let needs_tokens = match kind {
            SpanKind::Prompt { .. } => false,
            SpanKind::Decode => self.limits.is_pipelined(),
            SpanKind::Replay => true,
        };
        let tokens = if needs_tokens { self.find(task)?.inputs(&positions) } else { Vec::new() };
        Some(Span { task, kind, positions, tokens, new_blocks })
    }

    /// Frees a task's blocks. It resumes before any waiting task.
    fn preempt(&mut self, id: TaskId) {
        tracing::debug!(task = id, "preempted, since the KV cache is full; it will resume");
        let Some(mut task) = self.release(id) else { return };
        task.rewind();
        self.waiting.push_front(task);
        self.updates.push((id, TaskUpdate::Preempted));
    }

    fn send(&mut self, spans: Vec<Span>) {
        self.send_copies();
        for span in &spans {
            self.paged().blocks.advance(span.task, span.positions.end);
            let Some(mut task) = self.take_running(span.task) else { continue };
            task.steps_sent += span.outputs();
            self.running.push_back(task);
        }
        self.outbox.push_back(Work::Spans(spans));
        self.send_copies();
    }

    fn send_copies(&mut self) {
        let copies = self.paged().blocks.take_copies();
        self.outbox.extend((!copies.is_empty()).then_some(Work::Copy(copies)));
    }
}
