//! Which waiting tasks get a place in a paged cache.

use crynux_protocol::step::Work;

use super::pictures::MAX_HELD_PIXELS;
use super::{TextScheduler, TextTaskState};
use crate::engine::scheduler::TaskUpdate;

impl TextScheduler {
    /// Admits tasks in order, until one finds no room. One that only waits for its pictures or for
    /// a shared prefix lets the others pass.
    pub(super) fn admit_tasks(&mut self) {
        let mut index = 0;
        while self.waiting.get(index).is_some_and(|task| self.may_run_with_others(task)) {
            let held_pixels: usize = self.running.iter().map(TextTaskState::pixels_on_ranks).sum();
            let (task, Some(paged)) = (&mut self.waiting[index], &mut self.paged) else { return };
            let pixels = task.job.pixels();
            let has_too_many_pixels =
                pixels.min(held_pixels) > 0 && pixels + held_pixels > MAX_HELD_PIXELS;
            if has_too_many_pixels || task.undecoded_source().is_some() {
                index += 1;
                continue;
            }
            let keys = paged.keys_of(task);
            if let Some((other, pages)) = paged.blocks.upcoming_prefix(&task.job, &keys) {
                paged.blocks.add_branch(other, pages);
                index += 1;
                continue;
            }
            let was_cache_empty = paged.blocks.is_empty();
            // With less room, a task would be preempted before it had got further than before.
            let positions = task.positions_to_progress();
            let Some(cached) = paged.blocks.admit(task.id, &task.job, keys, positions) else {
                return;
            };
            let job = task.take_job_after(cached, paged.vision.as_ref());
            self.updates.push((task.id, TaskUpdate::CachedTokens(cached)));
            self.steps.queue(Work::Admit { task: task.id, job: job.into() });
            if let Some(task) = self.start(index) {
                task.shared_memory |= !was_cache_empty;
            }
            self.send_copies();
        }
    }
}
