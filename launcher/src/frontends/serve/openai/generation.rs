//! Runs a request's tasks, and reads their events at the engine's pace however slow the client is.

use std::future::poll_fn;
use std::ops::Range;
use std::task::Poll;

use crynux_protocol::step::Logprobs;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::choice::{Choice, Delta};
use super::request::GenerationRequest;
use crate::engine::{Engine, Request, Task, TaskEvent};
use crate::frontends::serve::admission::Permit;
use crate::web::http::ApiError;
use crate::web::status::TaskRecorder;

pub enum Event {
    Delta(Delta),
    /// Always the last event.
    Ended(Result<Usage, ApiError>),
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// How many of them came from the prefix cache.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

pub struct Generation {
    /// The tasks that still have an unfinished choice. Dropping one cancels it on every rank.
    prompts: Vec<PromptTask>,
    choices: Vec<Choice>,
    prompt_tokens: usize,
}

/// One prompt's task.
struct PromptTask {
    task: Task,
    choices: Range<usize>,
    logprobs: Vec<Logprobs>,
}

impl Generation {
    pub fn submit(request: GenerationRequest, engine: &Engine) -> Result<Self, ApiError> {
        let choices = Choice::for_request(&request);
        let prompt_tokens = request.jobs.iter().map(|prepared| prepared.job.prompt.len()).sum();
        let mut prompts = Vec::new();
        for (index, mut prepared) in request.jobs.into_iter().enumerate() {
            let choices = index * prepared.job.rows..(index + 1) * prepared.job.rows;
            let salted =
                Request { cache_salt: request.cache_salt.clone(), ..prepared.take_request() };
            let task = engine.submit(&request.served.llm.model, salted)?;
            prompts.push(PromptTask { task, choices, logprobs: Vec::new() });
        }
        Ok(Self { prompts, choices, prompt_tokens })
    }

    /// The channel holds at most the whole completion. Dropping the receiver cancels the tasks.
    pub fn spawn(mut self, permit: Permit, entry: TaskRecorder) -> UnboundedReceiver<Event> {
        let (events, receiver) = mpsc::unbounded_channel();
        entry.prompt_tokens(self.prompt_tokens);
        tokio::spawn(async move {
            let outcome = tokio::select! {
                outcome = permit.unless_aborted(self.forward(&events, &entry)) => outcome.flatten(),
                () = events.closed() => return,
            };
            // Before the client hears of the end, so that its next request finds room in the queue.
            drop((self, permit));
            match &outcome {
                Ok(_) => entry.succeed(),
                Err(error) => entry.fail(&error.message),
            }
            let _ = events.send(Event::Ended(outcome));
        });
        receiver
    }

    async fn forward(
        &mut self,
        events: &UnboundedSender<Event>,
        entry: &TaskRecorder,
    ) -> Result<Usage, ApiError> {
        let mut cached_tokens = 0;
        while !self.prompts.is_empty() {
            let (index, event) = self.next_event().await;
            let prompt = &mut self.prompts[index];
            let choices = &mut self.choices[prompt.choices.clone()];
            let deltas: Vec<_> = match event {
                TaskEvent::Logprobs(logprobs) => {
                    prompt.logprobs = logprobs;
                    continue;
                }
                TaskEvent::CachedTokens(tokens) => {
                    entry.cached_tokens(tokens);
                    cached_tokens += tokens;
                    continue;
                }
                TaskEvent::Denoised(_) => continue,
                TaskEvent::Tokens(tokens) => {
                    entry.tokens(choices.iter().filter(|choice| !choice.has_ended()).count());
                    let rows = choices.iter_mut().zip(tokens).enumerate();
                    rows.map(|(row, (choice, token))| choice.push(token, prompt.logprobs.get(row)))
                        .collect()
                }
                TaskEvent::Ended(outcome) => {
                    outcome?;
                    choices.iter_mut().map(Choice::finish_at_length).collect()
                }
            };
            if choices.iter().all(Choice::has_ended) {
                self.prompts.remove(index);
            }
            for delta in deltas {
                let delta = delta.map_err(ApiError::internal)?;
                if !delta.is_empty() {
                    let _ = events.send(Event::Delta(delta));
                }
            }
        }
        let completion_tokens = self.choices.iter().map(|choice| choice.tokens).sum();
        Ok(Usage { prompt_tokens: self.prompt_tokens, cached_tokens, completion_tokens })
    }

    async fn next_event(&mut self) -> (usize, TaskEvent) {
        poll_fn(|context| {
            for (index, prompt) in self.prompts.iter_mut().enumerate() {
                if let Poll::Ready(event) = prompt.task.poll_event(context) {
                    return Poll::Ready((index, event));
                }
            }
            Poll::Pending
        })
        .await
    }
}
