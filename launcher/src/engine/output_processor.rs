//! Turns the schedulers' updates into events for each task's handle, and records the task's timing.

use std::collections::BTreeMap;
use std::time::Instant;

use crynux_protocol::step::TaskId;
use tokio::sync::mpsc::UnboundedSender;

use super::model::LengthLimit;
use super::scheduler::TaskUpdate;
use super::{Completion, DraftCounts, DraftLogits, EngineError, Finish, Status, TaskEvent};

const MAX_TASKS: usize = 4096;

#[derive(Default)]
pub struct OutputProcessor(BTreeMap<TaskId, OpenTask>);

struct OpenTask {
    events: UnboundedSender<TaskEvent>,
    length_limit: LengthLimit,
    admitted: Option<Instant>,
    cached_tokens: Option<usize>,
    drafts: DraftCounts,
    draft_logits: Vec<DraftLogits>,
    token_times: Vec<Instant>,
}

impl OutputProcessor {
    /// Returns false if the queue is full, in which case the task has been failed.
    pub fn add(
        &mut self,
        id: TaskId,
        events: UnboundedSender<TaskEvent>,
        length_limit: LengthLimit,
    ) -> bool {
        if self.0.len() >= MAX_TASKS {
            let _ = events.send(TaskEvent::Ended(Err(EngineError::QueueFull(MAX_TASKS))));
            return false;
        }
        let (admitted, cached_tokens, drafts, draft_logits, token_times) = Default::default();
        let task = OpenTask {
            events,
            length_limit,
            admitted,
            cached_tokens,
            drafts,
            draft_logits,
            token_times,
        };
        self.0.insert(id, task);
        true
    }

    /// Returns whether the task was still open.
    pub fn remove(&mut self, id: TaskId) -> bool {
        self.0.remove(&id).is_some()
    }

    pub fn mark_admitted(&mut self, id: TaskId) {
        if let Some(task) = self.0.get_mut(&id) {
            task.admitted.get_or_insert_with(Instant::now);
        }
    }

    pub fn fail(&mut self, id: TaskId, error: EngineError) {
        if let Some(task) = self.0.remove(&id) {
            let _ = task.events.send(TaskEvent::Ended(Err(error)));
        }
    }

    /// `status` gives the status of the group that runs the task. One step's updates share `now`.
    pub fn process(
        &mut self,
        id: TaskId,
        update: TaskUpdate,
        now: Instant,
        status: impl FnOnce() -> Status,
    ) {
        let Some(task) = self.0.get_mut(&id) else { return };
        if matches!(update, TaskUpdate::Tokens(_) | TaskUpdate::BeamStep | TaskUpdate::Denoised(_))
        {
            task.token_times.push(now);
        }
        let event = match update {
            // A task that resumes may find its own pages.
            TaskUpdate::CachedTokens(_) if task.cached_tokens.is_some() => return,
            TaskUpdate::CachedTokens(tokens) => {
                TaskEvent::CachedTokens(*task.cached_tokens.insert(tokens))
            }
            TaskUpdate::Logprobs(logprobs) => TaskEvent::Logprobs(logprobs),
            TaskUpdate::Tokens(tokens) => TaskEvent::Tokens(tokens),
            TaskUpdate::BeamStep | TaskUpdate::Preempted => return,
            TaskUpdate::Drafts(drafts) => {
                task.drafts = task.drafts.plus(drafts);
                TaskEvent::Drafts(drafts)
            }
            TaskUpdate::DraftLogits(logits) => return task.draft_logits.push(logits),
            TaskUpdate::Denoised(steps) => TaskEvent::Denoised(steps),
            TaskUpdate::Failed(error) => TaskEvent::Ended(Err(error)),
            TaskUpdate::Images(images) => {
                TaskEvent::Ended(Ok(Completion { images, ..task.completion(status()) }))
            }
            TaskUpdate::Done { rows, finish, digest, logits } => {
                let finish = match finish {
                    Finish::MaxNewTokens => task.length_limit.finish(),
                    finish => Ok(finish),
                };
                TaskEvent::Ended(finish.map(|finish| Completion {
                    rows,
                    finish,
                    logits_sha256: digest,
                    logits,
                    ..task.completion(status())
                }))
            }
        };
        let has_ended = matches!(event, TaskEvent::Ended(_));
        let _ = task.events.send(event);
        if has_ended {
            self.0.remove(&id);
        }
    }
}

impl OpenTask {
    /// A completion with the task's timing and no output.
    fn completion(&mut self, status: Status) -> Completion {
        Completion {
            images: Vec::new(),
            rows: Vec::new(),
            finish: Finish::Stop,
            logits_sha256: None,
            logits: Vec::new(),
            cached_tokens: self.cached_tokens.unwrap_or(0),
            drafts: self.drafts,
            draft_logits: std::mem::take(&mut self.draft_logits),
            admitted: self.admitted.unwrap_or_else(Instant::now),
            token_times: std::mem::take(&mut self.token_times),
            status: Box::new(status),
        }
    }
}
