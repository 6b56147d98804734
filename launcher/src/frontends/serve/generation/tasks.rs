//! Runs a request's tasks, and reads their events at the engine's pace however slow the client is.

use std::future::poll_fn;
use std::ops::Range;
use std::task::Poll;
use std::time::Instant;

use crynux_protocol::step::Logprobs;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::GenerationParams;
use super::choice::{Choice, Delta};
use crate::engine::{DraftCounts, Engine, Request, Task, TaskEvent};
use crate::frontends::serve::admission::Permit;
use crate::text::generation::PreparedJob;
use crate::text::llm::Llm;
use crate::text::reply::{FinishReason, ReplyParser};
use crate::web::http::{ApiError, RequestLog};
use crate::web::status::TaskRecorder;

pub enum Event {
    Delta(Delta),
    /// Always the last event.
    Ended(Result<Usage, ApiError>),
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// How many of them came from the prefix cache.
    pub cached_tokens: usize,
    /// EOS included.
    pub completion_tokens: usize,
    /// How many of them were reasoning.
    pub reasoning_tokens: usize,
}

pub struct Generation {
    /// The tasks that still have an unfinished choice. Dropping one cancels it on every rank.
    prompts: Vec<PromptTask>,
    choices: Vec<Choice>,
    prompt_tokens: usize,
    cached_tokens: usize,
    drafts: DraftCounts,
    first_token: Option<Instant>,
}

/// One prompt's task.
struct PromptTask {
    task: Task,
    choices: Range<usize>,
    logprobs: Vec<Logprobs>,
}

impl Generation {
    pub fn submit(
        (jobs, parser): (Vec<PreparedJob>, Option<ReplyParser>),
        params: &GenerationParams,
        llm: &Llm,
        engine: &Engine,
    ) -> Result<Self, ApiError> {
        let tokenizer = llm.tokenizer().map_err(ApiError::internal)?;
        let prompt_tokens = jobs.iter().map(|prepared| prepared.job.prompt.len()).sum();
        let (mut prompts, mut choices) = (Vec::new(), Vec::new());
        for mut prepared in jobs {
            let own = choices.len()..choices.len() + prepared.job.rows;
            let eos_tokens = &prepared.job.eos_tokens;
            choices
                .extend(own.clone().map(|index| {
                    Choice::new(index, tokenizer, eos_tokens, parser.clone(), params)
                }));
            let salted =
                Request { cache_salt: params.cache_salt.clone(), ..prepared.take_request() };
            let task = engine.submit(&llm.model, salted)?;
            prompts.push(PromptTask { task, choices: own, logprobs: Vec::new() });
        }
        let (cached_tokens, drafts, first_token) = Default::default();
        Ok(Self { prompts, choices, prompt_tokens, cached_tokens, drafts, first_token })
    }

    pub fn usage(&self) -> Usage {
        Usage {
            prompt_tokens: self.prompt_tokens,
            cached_tokens: self.cached_tokens,
            completion_tokens: self.choices.iter().map(|choice| choice.tokens).sum(),
            reasoning_tokens: self.choices.iter().map(|choice| choice.reasoning_tokens).sum(),
        }
    }

    /// The channel holds at most the whole completion. Dropping the receiver cancels the tasks.
    pub fn spawn(
        mut self,
        permit: Permit,
        entry: TaskRecorder,
        log: RequestLog,
    ) -> UnboundedReceiver<Event> {
        let (events, receiver) = mpsc::unbounded_channel();
        entry.prompt_tokens(self.prompt_tokens);
        tokio::spawn(async move {
            let outcome = tokio::select! {
                outcome = permit.unless_aborted(self.forward(&events, &entry)) => Some(outcome.flatten()),
                () = events.closed() => None,
            };
            self.describe(&log);
            let Some(outcome) = outcome else { return log.cancelled() };
            // Before the client hears of the end, so that its next request finds room in the queue.
            drop((self, permit));
            match &outcome {
                Ok(_) => entry.succeed(),
                Err(error) => {
                    entry.fail(&error.message);
                    log.failed(error);
                }
            }
            let _ = events.send(Event::Ended(outcome));
        });
        receiver
    }

    fn describe(&self, log: &RequestLog) {
        let Usage { prompt_tokens, cached_tokens, completion_tokens, .. } = self.usage();
        log.add(format_args!("{prompt_tokens} prompt tokens ({cached_tokens} cached)"));
        log.add(format_args!("{completion_tokens} generated"));
        if self.drafts.drafted_tokens > 0 {
            log.add(self.drafts);
        }
        let Some(first_token) = self.first_token else { return };
        log.add(format_args!("first after {:.2} s", (first_token - log.started()).as_secs_f64()));
        if let decoded @ 1.. = completion_tokens.saturating_sub(self.choices.len()) {
            let speed = decoded as f64 / first_token.elapsed().as_secs_f64();
            log.add(format_args!("then {speed:.1} a second"));
        }
        if self.choices.iter().any(|it| it.finish_reason() == Some(&FinishReason::Length)) {
            log.add("cut off");
        }
    }

    async fn forward(
        &mut self,
        events: &UnboundedSender<Event>,
        entry: &TaskRecorder,
    ) -> Result<Usage, ApiError> {
        while !self.prompts.is_empty() {
            let (index, event) = self.next_event().await;
            let prompt = &mut self.prompts[index];
            let choices = &mut self.choices[prompt.choices.clone()];
            let open = choices.iter_mut().enumerate().filter(|(_, choice)| !choice.has_ended());
            let deltas: Vec<_> = match event {
                TaskEvent::Logprobs(logprobs) => {
                    prompt.logprobs = logprobs;
                    continue;
                }
                TaskEvent::CachedTokens(tokens) => {
                    entry.cached_tokens(tokens);
                    self.cached_tokens += tokens;
                    continue;
                }
                TaskEvent::Drafts(drafts) => {
                    self.drafts = self.drafts.plus(drafts);
                    continue;
                }
                TaskEvent::Denoised(_) => continue,
                TaskEvent::Tokens(tokens) => {
                    self.first_token.get_or_insert_with(Instant::now);
                    let deltas: Vec<_> = open
                        .map(|(row, choice)| choice.push(tokens[row], prompt.logprobs.get(row)))
                        .collect();
                    entry.tokens(deltas.len());
                    deltas
                }
                TaskEvent::Ended(outcome) => {
                    outcome?;
                    open.map(|(_, choice)| choice.finish()).collect()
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
        Ok(self.usage())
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
