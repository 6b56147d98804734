//! When a waiting task's pictures are decoded: shortly before its prefill, and few at a time.

use crynux_protocol::step::TaskId;

use super::{TextScheduler, TextTaskState};
use crate::engine::EngineError;
use crate::engine::image_decoding::{DecodedPictures, PictureSource};

/// The most pixels that wait for their prefill in the launcher, and the most that do on a rank.
/// One task alone may exceed it.
pub(super) const MAX_HELD_PIXELS: usize = 1 << 24;

impl TextScheduler {
    pub(super) fn start_decoding(&mut self) -> Option<(TaskId, PictureSource)> {
        let is_due = |task: &TextTaskState| {
            task.undecoded_source().is_some() && !self.decoding.contains_key(&task.id)
        };
        let index = self.waiting.iter().position(is_due)?;
        let sent = self.steps.in_flight().map(|step| step.pixels);
        let in_progress: usize = sent.chain(self.decoding.values().copied()).sum();
        let decoded = self.waiting.iter().filter(|task| task.has_decoded_pictures());
        let prefetched = in_progress + decoded.map(|task| task.job.pixels()).sum::<usize>();
        let task = &self.waiting[index];
        if (index, in_progress) != (0, 0) && prefetched + task.job.pixels() > MAX_HELD_PIXELS {
            return None;
        }
        self.decoding.insert(task.id, task.job.pixels());
        Some((task.id, task.undecoded_source()?.clone()))
    }

    pub(super) fn finish_decoding(&mut self, id: TaskId, decoded: &mut Option<DecodedPictures>) {
        let task = self.decoding.remove(&id).and_then(|_| self.find(id));
        match task.and_then(|task| Some((task, decoded.take()?))) {
            Some((task, Ok(pictures))) => task.set_pictures(pictures),
            Some((_, Err(why))) => self.fail(id, EngineError::ImageDecoding(why)),
            None => {}
        }
    }
}
