//! The next span of the tasks that are catching up: a chunk of a prompt, or a replay of tokens that
//! are already known.

use crynux_protocol::span::SpanKind;
use crynux_protocol::step::{BATCH_ROWS, PAGE_TOKENS};

use super::spans::SpanRequest;
use super::task::PictureTokens;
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
        let end = if self.keeps_pictures_whole { end_between(pictures, first, end) } else { end };
        let cost = self.pacing.cost(&(first..end), pictures);
        // A chunk that starts within a picture may have to encode it too.
        let started = picture_around(pictures, first);
        let from = started.map_or(first, |picture| picture.first);
        let kind = match first < length {
            true => SpanKind::Prompt { length, cost: self.pacing.cost(&(from..end), pictures) },
            false => SpanKind::Replay,
        };
        let span = SpanRequest { task: task.id, kind, positions: first..end };
        CatchUp { span, cost: if task.stalls_streams { 0 } else { cost } }
    }
}

/// The picture that has tokens on both sides of the start of `position`.
fn picture_around(pictures: &[PictureTokens], position: usize) -> Option<&PictureTokens> {
    pictures.iter().find(|it| (it.first + 1..=it.last).contains(&position))
}

/// Moves a chunk's end out of a picture: before it, or past it if the chunk would not fill a page.
/// The plan's chunks have room for that.
///
/// The next chunk starts on the page in which this one ends, which may be within a picture, as a
/// cache hit may. That changes nothing, since the pages before it come from the whole picture.
fn end_between(pictures: &[PictureTokens], first: usize, end: usize) -> usize {
    match picture_around(pictures, end) {
        Some(picture) if picture.first >= first + PAGE_TOKENS => picture.first,
        Some(picture) => picture.last + 1,
        None => end,
    }
}
