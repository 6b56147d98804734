//! Decides a group's next step. It is pure, and the one place where a task ends: an end token, a
//! failure and a cancel are all just a release.

use std::collections::VecDeque;

use crynux_protocol::job::{Job, Token};
use crynux_protocol::plan::Plan;
use crynux_protocol::step::{Feed, Sampled, TaskId, Work};

use super::transcript::{Entry, Transcript};
use super::{EngineError, Finish};
use crate::supervisor::Blame;

const MAX_RUNNING: usize = 16;
/// A single stage keeps its tokens on the device, so a second step can wait behind the first.
const STEPS_AHEAD: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub pipelined: bool,
    pub token_capacity: usize,
}

impl From<&Plan> for Shape {
    fn from(plan: &Plan) -> Self {
        Self { pipelined: plan.is_pipelined(), token_capacity: plan.token_capacity }
    }
}

#[derive(Debug, PartialEq)]
pub enum Update {
    Tokens(Vec<Token>),
    Done { rows: Vec<Vec<Token>>, finish: Finish, digest: Option<[u8; 32]> },
    Failed(EngineError),
}

struct Task {
    id: TaskId,
    job: Job,
    transcript: Transcript,
    /// For each row, whether it has reached an end token.
    ended: Vec<bool>,
    /// Steps sent in this run, the admission included.
    issued: usize,
    /// Whether another task has been running beside it in this run.
    accompanied: bool,
    /// How a rank last failed under it. It then runs alone, so that a second failure is its own.
    blamed: Option<Blame>,
}

impl Task {
    fn cached_tokens(&self) -> usize {
        self.job.rows * self.job.cached_positions()
    }

    fn steps_in_flight(&self) -> usize {
        self.issued - self.transcript.steps_in_this_run()
    }
}

pub struct Scheduler {
    shape: Shape,
    waiting: VecDeque<Task>,
    /// The one that has waited longest for a step is first.
    running: VecDeque<Task>,
    releases: VecDeque<TaskId>,
    steps_in_flight: usize,
    updates: Vec<(TaskId, Update)>,
}

impl Scheduler {
    pub fn new(shape: Shape) -> Self {
        let (waiting, running, releases, updates) = Default::default();
        Self { shape, waiting, running, releases, steps_in_flight: 0, updates }
    }

    /// For another plan of the same model. No task may be running.
    pub fn reshape(&mut self, shape: Shape) {
        self.shape = shape;
    }

    pub fn submit(&mut self, id: TaskId, job: Job) {
        let (transcript, ended) = (Transcript::default(), vec![false; job.rows]);
        let task = Task { id, job, transcript, ended, issued: 0, accompanied: false, blamed: None };
        self.waiting.push_back(task);
    }

    /// Forgets a task, and has the ranks release it if they hold it.
    pub fn cancel(&mut self, id: TaskId) {
        if let Some(index) = self.running.iter().position(|task| task.id == id) {
            self.running.remove(index);
            self.releases.push_back(id);
        } else if let Some(index) = self.waiting.iter().position(|task| task.id == id) {
            self.waiting.remove(index);
        }
    }

    /// Whether there is no task, and the ranks have nothing left to do.
    pub fn is_idle(&self) -> bool {
        let no_tasks = self.waiting.is_empty() && self.running.is_empty();
        no_tasks && self.releases.is_empty() && self.steps_in_flight == 0
    }

    /// What has happened to tasks since the last call.
    pub fn take_updates(&mut self) -> Vec<(TaskId, Update)> {
        std::mem::take(&mut self.updates)
    }

    /// The next step, if one can go out now. Each must be answered by [`Self::stepped`] in order,
    /// or all by [`Self::interrupted`].
    pub fn next_work(&mut self) -> Option<Work> {
        let release = self.releases.pop_front().map(Work::Release);
        let has_room = self.shape.pipelined || self.steps_in_flight < STEPS_AHEAD;
        let work =
            release.or_else(|| has_room.then(|| self.admit().or_else(|| self.decode()))?)?;
        self.steps_in_flight += 1;
        Some(work)
    }

    fn admit(&mut self) -> Option<Work> {
        let capacity = self.shape.token_capacity;
        while let Some(task) = self.waiting.front().filter(|task| task.cached_tokens() > capacity) {
            self.fail(
                task.id,
                EngineError::OverCapacity { tokens: task.cached_tokens(), capacity },
            );
        }
        let next = self.waiting.front()?;
        let taken: usize = self.running.iter().map(Task::cached_tokens).sum();
        let must_be_alone = self.running.iter().chain([next]).any(|task| task.blamed.is_some());
        let limit = if must_be_alone { 1 } else { MAX_RUNNING };
        if self.running.len() >= limit || taken + next.cached_tokens() > capacity {
            return None;
        }
        let mut task = self.waiting.pop_front()?;
        (task.issued, task.accompanied) = (1, !self.running.is_empty());
        self.running.iter_mut().for_each(|other| other.accompanied = true);
        let work = Work::Admit { task: task.id, job: Box::new(task.job.clone()) };
        self.running.push_back(task);
        Some(work)
    }

    fn decode(&mut self) -> Option<Work> {
        let depth = if self.shape.pipelined { 1 } else { STEPS_AHEAD };
        let is_due =
            |task: &Task| task.issued < task.job.max_new_tokens && task.steps_in_flight() < depth;
        let mut task = self.running.remove(self.running.iter().position(is_due)?)?;
        task.issued += 1;
        let tokens =
            task.transcript.latest().filter(|_| self.shape.pipelined).map(<[Token]>::to_vec);
        let feed = Feed { task: task.id, tokens };
        self.running.push_back(task);
        Some(Work::Decode(vec![feed]))
    }

    pub fn stepped(&mut self, sampled: Vec<Sampled>) {
        self.steps_in_flight -= 1;
        sampled.into_iter().for_each(|sampled| self.advance(sampled));
    }

    fn advance(&mut self, Sampled { task: id, tokens, digest, .. }: Sampled) {
        // A step that ran ahead of a task's end is simply dropped.
        let Some(task) = self.running.iter_mut().find(|task| task.id == id) else { return };
        let Some(tokens) = tokens.filter(|tokens| tokens.len() == task.job.rows) else {
            return self.fail(id, EngineError::NotFinite);
        };
        let entry = task.transcript.enter(&tokens);
        let steps = task.transcript.steps_in_this_run();
        match entry {
            Entry::Replayed => return,
            Entry::Diverged => return self.fail(id, EngineError::Diverged(steps)),
            Entry::New => {}
        }
        for (ended, token) in task.ended.iter_mut().zip(&tokens) {
            *ended |= task.job.end_tokens.contains(token);
        }
        self.updates.push((id, Update::Tokens(tokens)));
        let finish = match steps {
            _ if task.ended.iter().all(|&ended| ended) => Finish::EndToken,
            steps if steps == task.job.max_new_tokens => Finish::MaxNewTokens,
            _ => return,
        };
        self.updates.push((id, Update::Done { rows: task.transcript.rows(), finish, digest }));
        self.cancel(id);
    }

    /// The ranks have forgotten every task, so those that were running go first, from the start.
    pub fn interrupted(&mut self) {
        self.running.make_contiguous().sort_by_key(|task| task.id);
        while let Some(mut task) = self.running.pop_back() {
            task.transcript.rewind();
            self.waiting.push_front(task);
        }
        self.releases.clear();
        self.steps_in_flight = 0;
    }

    /// Fails a task that is known to be at fault, and has the others of the step run alone.
    pub fn blame(&mut self, tasks: &[TaskId], blame: Blame, cause: &str) {
        for &id in tasks {
            let mut all = self.running.iter_mut().chain(&mut self.waiting);
            let Some(task) = all.find(|task| task.id == id) else { continue };
            match (blame, task.blamed.replace(blame)) {
                (Blame::Crash, Some(Blame::Crash)) => {
                    self.fail(id, EngineError::Poisoned(cause.into()))
                }
                (Blame::OutOfMemory, _) if !task.accompanied => {
                    self.fail(id, EngineError::OutOfMemory(cause.into()));
                }
                _ => {}
            }
        }
    }

    pub fn fail_all(&mut self, error: &EngineError) {
        self.interrupted();
        let failures = self.waiting.drain(..).map(|task| (task.id, Update::Failed(error.clone())));
        self.updates.extend(failures);
    }

    fn fail(&mut self, id: TaskId, error: EngineError) {
        self.updates.push((id, Update::Failed(error)));
        self.cancel(id);
    }
}

#[cfg(test)]
mod tests;
