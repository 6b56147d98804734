//! The steps of `reference`: a whole prefill as soon as a task fits, and then a decode step for
//! one task at a time.

use crynux_protocol::step::Work;

use super::{TextScheduler, TextTaskState};

impl TextScheduler {
    /// `capacity` is the cache's size in tokens.
    pub(super) fn schedule_per_task(&mut self, capacity: usize) {
        let work = self.prefill(capacity).or_else(|| self.decode_one());
        work.into_iter().for_each(|work| self.steps.queue(work));
    }

    fn prefill(&mut self, capacity: usize) -> Option<Work> {
        let next = self.waiting.front()?;
        let reserved = |task: &TextTaskState| task.job.rows * task.job.cached_positions();
        let tokens: usize = self.running.iter().chain([next]).map(reserved).sum();
        if !self.may_run_with_others(next) || tokens > capacity || next.undecoded_source().is_some()
        {
            return None;
        }
        let task = self.start(0)?;
        task.on_steps_sent(1);
        Some(Work::Prefill { task: task.id, job: task.take_job().into() })
    }

    fn decode_one(&mut self) -> Option<Work> {
        let is_pipelined = self.limits.is_pipelined();
        let index = self.running.iter().position(|task| task.can_decode(is_pipelined))?;
        let mut task = self.running.remove(index)?;
        let input = task.decode_input(is_pipelined);
        task.on_steps_sent(1);
        self.running.push_back(task);
        Some(Work::Decode(input))
    }
}
