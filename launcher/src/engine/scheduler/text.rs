//! The scheduler of text tasks. An end token, a failure and a cancel are all just a release.

mod limits;
mod task;
mod token_log;

use std::collections::{BTreeMap, VecDeque};

use crynux_protocol::job::Job;
use crynux_protocol::step::{TaskId, TaskOutput, Work};

pub use self::limits::SchedulerLimits;
pub use self::task::Task;
use super::{Order, Schedule, Update};
use crate::engine::EngineError;
use crate::engine::image_decoding::{Decoded, PictureSource};
use crate::ranks::supervisor::{Blame, Deployment, SELF_TEST};

/// The most tasks that one group runs at once.
pub const MAX_RUNNING: usize = 16;
/// The most pixels that are decoded ahead of their prefill. The next task's may be more.
const PIXELS_AHEAD: usize = 1 << 24;
/// A prefill, and enough decode steps that graphs are captured and replayed.
const SELF_TEST_TOKENS: usize = 8;

pub struct Scheduler {
    shape: SchedulerLimits,
    waiting: VecDeque<Task>,
    /// The one that has waited longest for a step is first.
    running: VecDeque<Task>,
    releases: VecDeque<TaskId>,
    in_flight: VecDeque<InFlight>,
    /// The tasks whose pictures are being decoded, with their pixels. A cancel does not stop that.
    decoding: BTreeMap<TaskId, usize>,
    updates: Vec<(TaskId, Update)>,
}

/// A step that the ranks have not finished.
struct InFlight {
    /// As a release does not.
    computes: bool,
    pixels: usize,
}

impl Scheduler {
    pub fn new(shape: SchedulerLimits) -> Self {
        let (waiting, running, releases, in_flight, decoding, updates) = Default::default();
        Self { shape, waiting, running, releases, in_flight, decoding, updates }
    }

    #[cfg(test)]
    pub fn submit(&mut self, id: TaskId, job: Job) {
        self.take(Order::Text(Task::new(id, job.into()).into()));
    }

    fn admit(&mut self) -> Option<Work> {
        let (shape, kv_cache) = (self.shape, self.shape.kv_cache);
        while let Some(task) = self.waiting.front()
            && let Some(tokens) = kv_cache.over_capacity(&task.job)
        {
            self.fail(
                task.id,
                EngineError::OverCapacity { tokens, capacity: kv_cache.token_capacity },
            );
        }
        let next = self.waiting.front()?;
        let together = || self.running.iter().chain([next]);
        let limit = if together().any(|task| task.blamed.is_some()) { 1 } else { MAX_RUNNING };
        // With less room than this, a task would be evicted before it had given anything new.
        let wanted =
            together().map(|task| kv_cache.used_tokens(&task.job, task.steps_to_progress()));
        // A task with more rows than were planned for runs alone, and fails alone if it must.
        let rows: usize = together().map(|task| task.job.rows).sum();
        let lacks_state =
            !self.running.is_empty() && shape.row_capacity.is_some_and(|most| rows > most);
        if self.running.len() >= limit
            || wanted.sum::<usize>() > kv_cache.total_tokens()
            || lacks_state
        {
            return None;
        }
        let job = self.waiting.front_mut()?.take_job()?;
        let mut task = self.waiting.pop_front()?;
        (task.issued, task.accompanied) = (1, !self.running.is_empty());
        self.running.iter_mut().for_each(|other| other.accompanied = true);
        let work = Work::Admit { task: task.id, job: job.into() };
        self.running.push_back(task);
        Some(work)
    }

    /// A step for the tasks that have waited longest, or the release that makes room for it.
    fn decode(&mut self) -> Option<Work> {
        let (shape, kv_cache) = (self.shape, self.shape.kv_cache);
        let held = |task: &Task, steps| kv_cache.used_tokens(&task.job, task.issued + steps);
        let taken: usize = self.running.iter().map(|task| held(task, 0)).sum();
        let mut free = kv_cache.total_tokens() - taken;
        let most_rows = shape.batch_rows(self.running.iter().map(|task| task.job.rows).sum());
        let youngest = self.running.iter().max_by_key(|task| task.id)?;

        let (mut feeds, mut rows) = (Vec::new(), 0);
        for task in &self.running {
            let lacks_tokens = shape.is_pipelined() && task.steps_in_flight() > 0;
            let overflows = rows > 0 && rows + task.job.rows > most_rows;
            if !task.has_steps_left() || lacks_tokens || overflows {
                continue;
            }
            match free.checked_sub(held(task, 1) - held(task, 0)) {
                Some(left) => free = left,
                // The youngest waits for room, and one whose last step is out is about to leave.
                None if task.id == youngest.id || !youngest.has_steps_left() => continue,
                None => return self.evict(youngest.id),
            }
            rows += task.job.rows;
            feeds.push(task.feed(shape.is_pipelined()));
        }
        for feed in &feeds {
            let mut task = self.take_running(feed.task)?;
            task.issued += 1;
            self.running.push_back(task);
        }
        (!feeds.is_empty()).then_some(Work::Decode(feeds))
    }

    /// Takes a task's cache back. It runs again from its seed, before any task that is waiting.
    fn evict(&mut self, id: TaskId) -> Option<Work> {
        tracing::debug!(task = id, "the cache is full, so this task will be replayed");
        let mut task = self.take_running(id)?;
        task.rewind();
        self.waiting.push_front(task);
        Some(Work::Release(id))
    }

    fn take_running(&mut self, id: TaskId) -> Option<Task> {
        self.running.remove(self.running.iter().position(|task| task.id == id)?)
    }

    fn find(&mut self, id: TaskId) -> Option<&mut Task> {
        self.running.iter_mut().chain(&mut self.waiting).find(|task| task.id == id)
    }

    fn fail(&mut self, id: TaskId, error: EngineError) {
        self.updates.push((id, Update::Failed(error)));
        self.cancel(id);
    }
}

impl Schedule for Scheduler {
    fn replan(&mut self, deployment: &Deployment) {
        self.shape = (&deployment.plan).into();
    }

    fn take(&mut self, order: Order) {
        let Order::Text(task) = order else { unreachable!("a decoder is given only text") };
        self.waiting.push_back(*task);
    }

    fn tasks(&self) -> usize {
        self.waiting.len() + self.running.len()
    }

    fn has_room(&self) -> bool {
        self.tasks() < MAX_RUNNING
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

    fn take_updates(&mut self) -> Vec<(TaskId, Update)> {
        std::mem::take(&mut self.updates)
    }

    fn next_work(&mut self) -> Option<Work> {
        let has_room = self.in_flight.iter().filter(|step| step.computes).count()
            < self.shape.max_steps_in_flight();
        let work = self
            .releases
            .pop_front()
            .map(Work::Release)
            .or_else(|| has_room.then(|| self.admit().or_else(|| self.decode()))?)?;
        let pixels = if let Work::Admit { job, .. } = &work { job.pixels() } else { 0 };
        self.in_flight.push_back(InFlight { computes: !matches!(work, Work::Release(_)), pixels });
        Some(work)
    }

    fn stepped(&mut self, sampled: Vec<TaskOutput>) {
        self.in_flight.pop_front();
        for sampled in sampled {
            let id = sampled.task;
            // A step that ran ahead of a task's end is simply dropped.
            let Some(task) = self.find(id) else { continue };
            for update in task.advance(sampled) {
                if matches!(update, Update::Done { .. } | Update::Failed(_)) {
                    self.cancel(id);
                }
                self.updates.push((id, update));
            }
        }
    }

    fn interrupted(&mut self) {
        self.running.make_contiguous().sort_by_key(|task| task.id);
        while let Some(mut task) = self.running.pop_back() {
            task.rewind();
            self.waiting.push_front(task);
        }
        self.releases.clear();
        self.in_flight.clear();
        self.waiting.iter_mut().for_each(|task| task.stale = 0);
    }

    fn blame(&mut self, tasks: &[TaskId], blame: Blame, cause: &str) {
        for &id in tasks {
            let Some(task) = self.find(id) else { continue };
            match (blame, task.blamed.replace(blame)) {
                (Blame::Crash, Some(Blame::Crash)) if id != SELF_TEST => {
                    self.fail(id, EngineError::Poisoned(cause.into()))
                }
                (Blame::OutOfMemory, _) if !task.accompanied => {
                    self.fail(id, EngineError::OutOfMemory(cause.into()));
                }
                _ => {}
            }
        }
    }

    fn queue_self_test(&mut self) {
        if self.find(SELF_TEST).is_none() {
            let mut task = Task::new(SELF_TEST, Job::greedy(vec![0], SELF_TEST_TOKENS).into());
            task.blamed = Some(Blame::Crash);
            self.waiting.push_front(task);
        }
    }

    fn next_to_decode(&mut self) -> Option<(TaskId, PictureSource)> {
        let is_due =
            |task: &Task| task.encoded().is_some() && !self.decoding.contains_key(&task.id);
        let index = self.waiting.iter().position(is_due)?;
        let sent = self.in_flight.iter().map(|step| step.pixels);
        let in_progress: usize = sent.chain(self.decoding.values().copied()).sum();
        let decoded = self.waiting.iter().filter(|task| task.decoded_pictures.is_some());
        let prefetched = in_progress + decoded.map(|task| task.job.pixels()).sum::<usize>();
        let task = &self.waiting[index];
        if (index, in_progress) != (0, 0) && prefetched + task.job.pixels() > PIXELS_AHEAD {
            return None;
        }
        self.decoding.insert(task.id, task.job.pixels());
        Some((task.id, task.encoded()?.clone()))
    }

    fn supply_pictures(&mut self, id: TaskId, decoded: &mut Option<Decoded>) {
        let task = self.decoding.remove(&id).and_then(|_| self.find(id));
        match task.and_then(|task| Some((task, decoded.take()?))) {
            Some((task, Ok(pictures))) => task.decoded_pictures = Some(pictures),
            Some((_, Err(why))) => self.fail(id, EngineError::Undecodable(why)),
            None => {}
        }
    }

    fn take_back(&mut self) -> Vec<Order> {
        self.interrupted();
        self.waiting.retain(|task| task.id != SELF_TEST);
        self.waiting.iter_mut().for_each(|task| task.decoded_pictures = None);
        self.waiting.drain(..).map(|task| Order::Text(task.into())).collect()
    }
}

#[cfg(test)]
mod tests;
