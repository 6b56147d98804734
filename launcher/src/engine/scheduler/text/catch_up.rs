//! The next span of the tasks that are catching up: a chunk of a prompt, or a replay of tokens that
//! are already known.

use crynux_protocol::span::SpanKind;
use crynux_protocol::step::BATCH_ROWS;

use super::spans::SpanRequest;
use super::{PagedState, TextScheduler, TextTaskState};

/// A span, and the time that it takes from running streams.
pub(super) struct CatchUp {
    pub span: SpanRequest,
    pub cost: usize,
}

impl TextScheduler {
    /// The span of the task whose turn it is, and then that of the oldest, for when the first finds
    /// no blocks. The oldest takes turns with the one that is closest to letting a client go on, so
    /// a short prompt does not wait for a long one, and a long one is never starved.
    pub(super) fn catch_up_spans(&self) -> Vec<CatchUp> {
        let Some(paged @ PagedState { blocks, .. }) = &self.paged else { return Vec::new() };
        let behind = self.running.iter().filter(|task| !task.has_caught_up());
        let oldest = behind.clone().min_by_key(|task| task.id);
        let closest = behind.min_by_key(|task| {
            let goal = blocks.next_branch(task.id).unwrap_or(task.known_positions());
            (goal - blocks.position(task.id), task.id)
        });
        let closest = closest
            .filter(|it| paged.passes % 2 == 1 && oldest.is_some_and(|oldest| oldest.id != it.id));
        let has_streams = self.running.iter().any(TextTaskState::has_caught_up);
        closest.into_iter().chain(oldest).map(|task| paged.next_span(task, has_streams)).collect()
    }
}

impl PagedState {
    fn next_span(&self, task: &TextTaskState, has_streams: bool) -> CatchUp {
        let (first, length) = (self.blocks.position(task.id), task.job.prompt.len());
        let pictures = task.picture_tokens(self.vision.as_ref());
        let end = if first >= length {
            task.known_positions().min(first + (BATCH_ROWS / task.job.rows).max(1))
        } else if has_streams && !task.stalls_streams {
            self.pacing.chunk_end(first, pictures).min(self.blocks.chunk_limit(task.id))
        } else {
            (first + self.blocks.paging().chunk_tokens).min(self.blocks.chunk_limit(task.id))
        };
        let cost = self.pacing.cost(&(first..end), pictures);
        // A chunk that starts within a picture may have to encode it too.
        let started = pictures.iter().find(|it| (it.first + 1..=it.last).contains(&first));
        let from = started.map_or(first, |picture| picture.first);
        let kind = match first < length {
            true => SpanKind::Prompt { length, cost: self.pacing.cost(&(from..end), pictures) },
            false => SpanKind::Replay,
        };
        let span = SpanRequest { task: task.id, kind, positions: first..end };
        CatchUp { span, cost: if task.stalls_streams { 0 } else { cost } }
    }
}
