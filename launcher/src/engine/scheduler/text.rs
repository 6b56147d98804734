//! The scheduler of text tasks: prefill first, then batched decode steps, with preemption when the
//! KV cache is full.
//!
//! A task leaves the ranks by a release step, whether it finished, failed or was cancelled.

mod limits;
mod task;
mod token_log;

use std::collections::{BTreeMap, VecDeque};

use crynux_protocol::job::Job;
use crynux_protocol::step::{TaskId, TaskOutput, Work};

pub use self::limits::SchedulerLimits;
pub use self::task::TextTaskState;
use super::{Scheduler, TaskState, TaskUpdate};
use crate::engine::EngineError;
use crate::engine::image_decoding::{DecodedPictures, PictureSource};
use crate::ranks::supervisor::{Deployment, SELF_TEST, TaskFault};

/// The most tasks that one group runs at once.
pub const MAX_RUNNING: usize = 16;
/// The most pixels that are decoded ahead of their prefill. The first waiting task may exceed it.
const MAX_PREFETCH_PIXELS: usize = 1 << 24;
/// A prefill, and enough decode steps that graphs are captured and replayed.
const SELF_TEST_TOKENS: usize = 8;

pub struct TextScheduler {
    limits: SchedulerLimits,
    waiting: VecDeque<TextTaskState>,
    /// Ordered by how long each task has waited for a step, longest first.
    running: VecDeque<TextTaskState>,
    releases: VecDeque<TaskId>,
    in_flight: VecDeque<StepInFlight>,
    /// The pixel count of each task whose pictures are being decoded. A cancel does not stop the
    /// decoding, so an entry may outlive its task.
    decoding: BTreeMap<TaskId, usize>,
    updates: Vec<(TaskId, TaskUpdate)>,
}

/// A step that the ranks have not finished.
struct StepInFlight {
    /// False for a release.
    is_compute: bool,
    pixels: usize,
}

impl TextScheduler {
    pub fn new(limits: SchedulerLimits) -> Self {
        let (waiting, running, releases, in_flight, decoding, updates) = Default::default();
        Self { limits, waiting, running, releases, in_flight, decoding, updates }
    }

    #[cfg(test)]
    pub fn submit(&mut self, id: TaskId, job: Job) {
        self.add_task(TaskState::Text(TextTaskState::new(id, job.into()).into()));
    }

    fn schedule_prefill(&mut self) -> Option<Work> {
        let SchedulerLimits { kv_cache, row_capacity, .. } = self.limits;
        while let Some(task) = self.waiting.front()
            && let Some(tokens) = kv_cache.over_capacity(&task.job)
        {
            self.fail(
                task.id,
                EngineError::OverCapacity { tokens, capacity: kv_cache.token_capacity },
            );
        }
        let next = self.waiting.front()?;
        let with_next = || self.running.iter().chain([next]);
        let max_running =
            if with_next().any(|task| task.last_fault.is_some()) { 1 } else { MAX_RUNNING };
        // With less cache than this, a task would be preempted before it had generated a new token.
        let needed_tokens =
            with_next().map(|task| kv_cache.used_tokens(&task.job, task.steps_to_progress()));
        // A task with more rows than were planned for runs alone, and fails alone if it must.
        let rows: usize = with_next().map(|task| task.job.rows).sum();
        let exceeds_row_capacity =
            !self.running.is_empty() && row_capacity.is_some_and(|max| rows > max);
        if self.running.len() >= max_running
            || needed_tokens.sum::<usize>() > kv_cache.total_tokens()
            || exceeds_row_capacity
        {
            return None;
        }
        let job = self.waiting.front_mut()?.take_prefill_job()?;
        let mut task = self.waiting.pop_front()?;
        (task.steps_sent, task.ran_with_others) = (1, !self.running.is_empty());
        self.running.iter_mut().for_each(|other| other.ran_with_others = true);
        let work = Work::Admit { task: task.id, job: job.into() };
        self.running.push_back(task);
        Some(work)
    }

    /// A decode step for the tasks that have waited longest, or a preemption that frees pages for
    /// it.
    fn schedule_decode(&mut self) -> Option<Work> {
        let (limits, kv_cache) = (self.limits, self.limits.kv_cache);
        let used =
            |task: &TextTaskState, steps| kv_cache.used_tokens(&task.job, task.steps_sent + steps);
        let used_tokens: usize = self.running.iter().map(|task| used(task, 0)).sum();
        let mut free_tokens = kv_cache.total_tokens() - used_tokens;
        let max_rows = limits.batch_rows(self.running.iter().map(|task| task.job.rows).sum());
        let newest = self.running.iter().max_by_key(|task| task.id)?;

        let (mut inputs, mut rows) = (Vec::new(), 0);
        for task in &self.running {
            let awaits_tokens = limits.is_pipelined() && task.steps_in_flight() > 0;
            let overflows_batch = rows > 0 && rows + task.job.rows > max_rows;
            if !task.has_steps_left() || awaits_tokens || overflows_batch {
                continue;
            }
            match free_tokens.checked_sub(used(task, 1) - used(task, 0)) {
                Some(left) => free_tokens = left,
                // The newest task waits for pages. If its last step has been sent, it is about to
                // free its own.
                None if task.id == newest.id || !newest.has_steps_left() => continue,
                None => return self.preempt(newest.id),
            }
            rows += task.job.rows;
            inputs.push(task.decode_input(limits.is_pipelined()));
        }
        for input in &inputs {
            let mut task = self.take_running(input.task)?;
            task.steps_sent += 1;
            self.running.push_back(task);
        }
        (!inputs.is_empty()).then_some(Work::Decode(inputs))
    }

    /// Frees a task's KV cache. The task is recomputed from its prompt, before any waiting task.
    fn preempt(&mut self, id: TaskId) -> Option<Work> {
        tracing::debug!(task = id, "preempted, since the KV cache is full; it will be recomputed");
        let mut task = self.take_running(id)?;
        task.rewind();
        self.waiting.push_front(task);
        Some(Work::Release(id))
    }

    fn take_running(&mut self, id: TaskId) -> Option<TextTaskState> {
        self.running.remove(self.running.iter().position(|task| task.id == id)?)
    }

    fn find(&mut self, id: TaskId) -> Option<&mut TextTaskState> {
        self.running.iter_mut().chain(&mut self.waiting).find(|task| task.id == id)
    }

    fn fail(&mut self, id: TaskId, error: EngineError) {
        self.updates.push((id, TaskUpdate::Failed(error)));
        self.cancel(id);
    }
}

impl Scheduler for TextScheduler {
    fn replan(&mut self, deployment: &Deployment) {
        self.limits = (&deployment.plan).into();
    }

    fn add_task(&mut self, task: TaskState) {
        let TaskState::Text(task) = task else { unreachable!("a decoder is given only text") };
        self.waiting.push_back(*task);
    }

    fn task_count(&self) -> usize {
        self.waiting.len() + self.running.len()
    }

    fn has_capacity(&self) -> bool {
        self.task_count() < MAX_RUNNING
    }

    fn cancel(&mut self, id: TaskId) {
        if self.take_running(id).is_some() {
            self.releases.push_back(id);
        } else if let Some(index) = self.waiting.iter().position(|task| task.id == id) {
            self.waiting.remove(index);
        }
    }

    fn is_idle(&self) -> bool {
        let no_tasks = self.waiting.is_empty() && self.running.is_empty();
        no_tasks && self.releases.is_empty() && self.in_flight.is_empty()
    }

    fn take_updates(&mut self) -> Vec<(TaskId, TaskUpdate)> {
        std::mem::take(&mut self.updates)
    }

    fn schedule(&mut self) -> Option<Work> {
        let computing = self.in_flight.iter().filter(|step| step.is_compute).count();
        let can_compute = computing < self.limits.max_steps_in_flight();
        let work = self.releases.pop_front().map(Work::Release).or_else(|| {
            can_compute.then(|| self.schedule_prefill().or_else(|| self.schedule_decode()))?
        })?;
        let pixels = if let Work::Admit { job, .. } = &work { job.pixels() } else { 0 };
        self.in_flight
            .push_back(StepInFlight { is_compute: !matches!(work, Work::Release(_)), pixels });
        Some(work)
    }

    fn on_step_finished(&mut self, outputs: Vec<TaskOutput>) {
        self.in_flight.pop_front();
        for output in outputs {
            let id = output.task;
            // A step that was sent before the task ended is ignored.
            let Some(task) = self.find(id) else { continue };
            for update in task.on_output(output) {
                if matches!(update, TaskUpdate::Done { .. } | TaskUpdate::Failed(_)) {
                    self.cancel(id);
                }
                self.updates.push((id, update));
            }
        }
    }

    fn on_interrupted(&mut self) {
        self.running.make_contiguous().sort_by_key(|task| task.id);
        while let Some(mut task) = self.running.pop_back() {
            task.rewind();
            self.waiting.push_front(task);
        }
        self.releases.clear();
        self.in_flight.clear();
        self.waiting.iter_mut().for_each(|task| task.stale_steps = 0);
    }

    fn on_task_fault(&mut self, tasks: &[TaskId], fault: TaskFault, cause: &str) {
        for &id in tasks {
            let Some(task) = self.find(id) else { continue };
            match (fault, task.last_fault.replace(fault)) {
                (TaskFault::Crash, Some(TaskFault::Crash)) if id != SELF_TEST => {
                    self.fail(id, EngineError::RepeatedCrash(cause.into()))
                }
                (TaskFault::OutOfMemory, _) if !task.ran_with_others => {
                    self.fail(id, EngineError::OutOfMemory(cause.into()));
                }
                _ => {}
            }
        }
    }

    fn queue_self_test(&mut self) {
        if self.find(SELF_TEST).is_none() {
            let mut task =
                TextTaskState::new(SELF_TEST, Job::greedy(vec![0], SELF_TEST_TOKENS).into());
            task.last_fault = Some(TaskFault::Crash);
            self.waiting.push_front(task);
        }
    }

    fn next_pictures_to_decode(&mut self) -> Option<(TaskId, PictureSource)> {
        let is_due = |task: &TextTaskState| {
            task.undecoded_source().is_some() && !self.decoding.contains_key(&task.id)
        };
        let index = self.waiting.iter().position(is_due)?;
        let sent = self.in_flight.iter().map(|step| step.pixels);
        let in_progress: usize = sent.chain(self.decoding.values().copied()).sum();
        let decoded = self.waiting.iter().filter(|task| task.decoded_pictures.is_some());
        let prefetched = in_progress + decoded.map(|task| task.job.pixels()).sum::<usize>();
        let task = &self.waiting[index];
        if (index, in_progress) != (0, 0) && prefetched + task.job.pixels() > MAX_PREFETCH_PIXELS {
            return None;
        }
        self.decoding.insert(task.id, task.job.pixels());
        Some((task.id, task.undecoded_source()?.clone()))
    }

    fn on_pictures_decoded(&mut self, id: TaskId, decoded: &mut Option<DecodedPictures>) {
        let task = self.decoding.remove(&id).and_then(|_| self.find(id));
        match task.and_then(|task| Some((task, decoded.take()?))) {
            Some((task, Ok(pictures))) => task.decoded_pictures = Some(pictures),
            Some((_, Err(why))) => self.fail(id, EngineError::ImageDecoding(why)),
            None => {}
        }
    }

    fn drain_tasks(&mut self) -> Vec<TaskState> {
        self.on_interrupted();
        self.waiting.retain(|task| task.id != SELF_TEST);
        self.waiting.iter_mut().for_each(|task| task.decoded_pictures = None);
        self.waiting.drain(..).map(|task| TaskState::Text(task.into())).collect()
    }
}

#[cfg(test)]
mod tests;
