//! Follows an order's tasks on the engine at the engine's pace, however slowly the client reads.

use std::future::poll_fn;
use std::ops::Range;
use std::task::Poll;

use axum::http::StatusCode;
use crynux_protocol::step::Logprobs;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::choice::{Choice, Delta};
use super::request::{self, Order};
use crate::engine::{Engine, EngineError, Task, TaskEvent};
use crate::frontends::serve::admission::queue::Ticket;
use crate::web::http::ApiError;
use crate::web::status::Entry;

pub enum Event {
    Gained(Delta),
    /// Always the last.
    Ended(Result<Usage, ApiError>),
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
}

pub struct Generation {
    /// Those that still have an open choice. Dropping one cancels it on every rank.
    parts: Vec<Part>,
    choices: Vec<Choice>,
    prompt_tokens: usize,
}

/// One prompt's task.
struct Part {
    task: Task,
    choices: Range<usize>,
    logprobs: Vec<Logprobs>,
}

impl Generation {
    pub fn submit(order: Order, engine: &Engine) -> Result<Self, ApiError> {
        let choices = Choice::all(&order);
        let prompt_tokens = order.jobs.iter().map(|prepared| prepared.job.prompt.len()).sum();
        let mut parts = Vec::new();
        for (index, mut prepared) in order.jobs.into_iter().enumerate() {
            let choices = index * prepared.job.rows..(index + 1) * prepared.job.rows;
            let task = engine.submit(&order.served.llm.model, prepared.take_request())?;
            parts.push(Part { task, choices, logprobs: Vec::new() });
        }
        Ok(Self { parts, choices, prompt_tokens })
    }

    /// What waits to be read is bounded by the answer's length. Dropping the receiver cancels.
    pub fn follow(mut self, ticket: Ticket, entry: Entry) -> UnboundedReceiver<Event> {
        let (events, receiver) = mpsc::unbounded_channel();
        entry.prompt_tokens(self.prompt_tokens);
        tokio::spawn(async move {
            let outcome = tokio::select! {
                outcome = ticket.unless_abandoned(self.relay(&events, &entry)) => outcome.flatten(),
                () = events.closed() => return,
            };
            // Before the client hears of the end, so that its next request finds the place free.
            drop((self, ticket));
            match &outcome {
                Ok(_) => entry.succeed(),
                Err(error) => entry.fail(&error.message),
            }
            let _ = events.send(Event::Ended(outcome));
        });
        receiver
    }

    async fn relay(
        &mut self,
        events: &UnboundedSender<Event>,
        entry: &Entry,
    ) -> Result<Usage, ApiError> {
        while !self.parts.is_empty() {
            let (index, event) = self.next_event().await;
            let part = &mut self.parts[index];
            let choices = &mut self.choices[part.choices.clone()];
            let deltas: Vec<_> = match event {
                TaskEvent::Logprobs(logprobs) => {
                    part.logprobs = logprobs;
                    continue;
                }
                TaskEvent::Denoised(_) => continue,
                TaskEvent::Tokens(tokens) => {
                    entry.tokens(choices.iter().filter(|choice| !choice.has_ended()).count());
                    let rows = choices.iter_mut().zip(tokens).enumerate();
                    rows.map(|(row, (choice, token))| choice.push(token, part.logprobs.get(row)))
                        .collect()
                }
                TaskEvent::Ended(outcome) => {
                    outcome?;
                    choices.iter_mut().map(Choice::cut_off).collect()
                }
            };
            if choices.iter().all(Choice::has_ended) {
                self.parts.remove(index);
            }
            for delta in deltas {
                let delta = delta.map_err(ApiError::internal)?;
                if !delta.is_empty() {
                    let _ = events.send(Event::Gained(delta));
                }
            }
        }
        let completion_tokens = self.choices.iter().map(|choice| choice.tokens).sum();
        Ok(Usage { prompt_tokens: self.prompt_tokens, completion_tokens })
    }

    async fn next_event(&mut self) -> (usize, TaskEvent) {
        poll_fn(|context| {
            for (index, part) in self.parts.iter_mut().enumerate() {
                if let Poll::Ready(event) = part.task.poll_event(context) {
                    return Poll::Ready((index, event));
                }
            }
            Poll::Pending
        })
        .await
    }
}

impl From<EngineError> for ApiError {
    fn from(error: EngineError) -> Self {
        use EngineError::*;
        let (status, code) = match error {
            PromptTooLong { .. } | OverCapacity { .. } => {
                return request::too_long(error.to_string());
            }
            EmptyPrompt
            | NothingToGenerate
            | UnknownToken { .. }
            | Images(_)
            | Undecodable(_)
            | InvariantBeams
            | TooManyBeams { .. } => (StatusCode::BAD_REQUEST, "invalid_value"),
            QueueFull(_) => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            Halted(_) | Stopped => (StatusCode::SERVICE_UNAVAILABLE, "engine_halted"),
            MachineLost(_) => (StatusCode::SERVICE_UNAVAILABLE, "machine_lost"),
            FilesChanged(_) => (StatusCode::SERVICE_UNAVAILABLE, "model_changed"),
            OutOfMemory(_) => (StatusCode::INTERNAL_SERVER_ERROR, "out_of_memory"),
            Untraceable | ImageNotFinite | NotFinite | Poisoned(_) | Diverged(_) | Refused(_) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "task_failed")
            }
        };
        // Each of these has failed alone, and would only hold the others up again.
        let is_final = matches!(error, OutOfMemory(_) | Poisoned(_));
        Self { is_final, ..Self::new(status, code, error) }
    }
}
