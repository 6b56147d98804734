//! Those who wait for tasks, and what they are told.

use std::collections::BTreeMap;
use std::time::Instant;

use crynux_protocol::step::TaskId;
use tokio::sync::mpsc::UnboundedSender;

use super::scheduler::Update;
use super::{Completion, EngineError, Finish, Status, TaskEvent};

const MAX_TASKS: usize = 4096;

#[derive(Default)]
pub struct Clients(BTreeMap<TaskId, Client>);

struct Client {
    events: UnboundedSender<TaskEvent>,
    /// Whether the context, and not the client, set the job's length.
    shortened: bool,
    admitted: Option<Instant>,
    token_times: Vec<Instant>,
}

impl Clients {
    /// Returns whether there was room. If not, the client has been told.
    pub fn add(&mut self, id: TaskId, events: UnboundedSender<TaskEvent>, shortened: bool) -> bool {
        if self.0.len() >= MAX_TASKS {
            let _ = events.send(TaskEvent::Ended(Err(EngineError::QueueFull(MAX_TASKS))));
            return false;
        }
        self.0.insert(id, Client { events, shortened, admitted: None, token_times: Vec::new() });
        true
    }

    /// Returns whether it was still waiting.
    pub fn remove(&mut self, id: TaskId) -> bool {
        self.0.remove(&id).is_some()
    }

    pub fn mark_admitted(&mut self, id: TaskId) {
        if let Some(client) = self.0.get_mut(&id) {
            client.admitted.get_or_insert_with(Instant::now);
        }
    }

    pub fn fail(&mut self, id: TaskId, error: EngineError) {
        if let Some(client) = self.0.remove(&id) {
            let _ = client.events.send(TaskEvent::Ended(Err(error)));
        }
    }

    /// `status` is of the group that runs the task.
    pub fn deliver(&mut self, id: TaskId, update: Update, status: impl FnOnce() -> Status) {
        let Some(client) = self.0.get_mut(&id) else { return };
        if matches!(update, Update::Tokens(_) | Update::Searched | Update::Denoised(_)) {
            client.token_times.push(Instant::now());
        }
        let event = match update {
            Update::Logprobs(logprobs) => TaskEvent::Logprobs(logprobs),
            Update::Tokens(tokens) => TaskEvent::Tokens(tokens),
            Update::Searched => return,
            Update::Denoised(strides) => TaskEvent::Denoised(strides),
            Update::Failed(error) => TaskEvent::Ended(Err(error)),
            Update::ImageOutput(images) => {
                TaskEvent::Ended(Ok(Completion { images, ..client.completion(status()) }))
            }
            Update::Done { rows, finish, digest, logits } => TaskEvent::Ended(Ok(Completion {
                rows,
                finish: match finish {
                    Finish::MaxNewTokens if client.shortened => Finish::Context,
                    finish => finish,
                },
                logits_sha256: digest,
                logits,
                ..client.completion(status())
            })),
        };
        let has_ended = matches!(event, TaskEvent::Ended(_));
        let _ = client.events.send(event);
        if has_ended {
            self.0.remove(&id);
        }
    }
}

impl Client {
    /// With the task's times, and nothing that it made.
    fn completion(&mut self, status: Status) -> Completion {
        Completion {
            images: Vec::new(),
            rows: Vec::new(),
            finish: Finish::EndToken,
            logits_sha256: None,
            logits: Vec::new(),
            admitted: self.admitted.unwrap_or_else(Instant::now),
            token_times: std::mem::take(&mut self.token_times),
            status: Box::new(status),
        }
    }
}
