//! The handle through which a front end reads a task's output, and cancels it.

use std::fmt;
use std::sync::mpsc;
use std::task::{Context, Poll};
use std::time::Instant;

use crynux_protocol::diffusion::Image;
use crynux_protocol::job::Token;
use crynux_protocol::step::{Logprobs, TaskId};
use serde::Serialize;
use tokio::sync::mpsc::UnboundedReceiver;

use super::driver::Input;
use super::{EngineError, Status};

/// Sees each new step's tokens once, on the engine's thread, and ends the task by returning true.
pub type StopCondition = Box<dyn FnMut(&[Token]) -> bool + Send>;

const STOPPED: TaskEvent = TaskEvent::Ended(Err(EngineError::Stopped));

/// A submitted job. Dropping it cancels the task on every rank.
pub struct Task {
    pub(super) id: TaskId,
    /// Unbounded, so that a slow reader blocks nobody. The job's length limits its size.
    pub(super) events: UnboundedReceiver<TaskEvent>,
    pub(super) engine: mpsc::Sender<Input>,
}

#[derive(Debug)]
pub enum TaskEvent {
    /// How many of the prompt's tokens came from the prefix cache. It comes at most once, first.
    CachedTokens(usize),
    /// The outcome of one pass's drafts.
    Drafts(DraftCounts),
    /// The logprobs of the next [`Self::Tokens`], if the job asked for them.
    Logprobs(Vec<Logprobs>),
    /// The next token of each row. A fault neither repeats one nor skips one. A beam search
    /// has none, since its rows are known only at the end.
    Tokens(Vec<Token>),
    /// How many denoising steps an image task has run, over all its images. It only grows.
    Denoised(usize),
    /// Always the last event.
    Ended(Result<Completion, EngineError>),
}

#[derive(Clone, Debug)]
pub struct Completion {
    /// An image task's images, in order. Such a task has no rows.
    pub images: Vec<Image>,
    /// The new tokens, all rows of one length.
    pub rows: Vec<Vec<Token>>,
    pub finish: Finish,
    pub logits_sha256: Option<[u8; 32]>,
    /// `[steps, rows, vocab]` in little-endian float32, if the job asked to keep them.
    pub logits: Vec<u8>,
    /// How many of the prompt's tokens came from the prefix cache.
    pub cached_tokens: usize,
    pub drafts: DraftCounts,
    /// What the ranks' drafter gave, if the job asked to keep its logits.
    pub draft_logits: Vec<DraftLogits>,
    /// When its prefill went to the ranks.
    pub admitted: Instant,
    /// When each step's tokens, or each denoising step, first came back. There is at least one.
    /// The tokens of a pass with drafts each have an entry, with the same time.
    pub token_times: Vec<Instant>,
    /// The group's status when the task ended.
    pub status: Box<Status>,
}

/// How many drafts were checked, and how many of them were right. Unlike the tokens themselves,
/// these depend on the batch and on timing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct DraftCounts {
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
}

/// The drafts of one step.
#[derive(Clone, Debug, PartialEq)]
pub struct DraftLogits {
    /// How many tokens had been generated.
    pub after: usize,
    pub drafts: Vec<Token>,
    /// `[drafts, the drafter's vocab]` in little-endian float32.
    pub logits: Vec<u8>,
}

impl DraftCounts {
    pub fn plus(self, other: Self) -> Self {
        Self {
            drafted_tokens: self.drafted_tokens + other.drafted_tokens,
            accepted_tokens: self.accepted_tokens + other.accepted_tokens,
        }
    }
}

impl fmt::Display for DraftCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} drafted tokens accepted", self.accepted_tokens, self.drafted_tokens)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// Every row has reached an EOS token, a beam search expects no better hypothesis, or the
    /// task's [`StopCondition`] is met.
    Stop,
    MaxNewTokens,
    /// The context was full before `max_new_tokens`.
    Context,
}

impl Task {
    /// Blocks until the next event.
    pub fn next_event(&mut self) -> TaskEvent {
        self.events.blocking_recv().unwrap_or(STOPPED)
    }

    pub fn poll_event(&mut self, context: &mut Context) -> Poll<TaskEvent> {
        self.events.poll_recv(context).map(|event| event.unwrap_or(STOPPED))
    }

    pub fn wait(mut self) -> Result<Completion, EngineError> {
        loop {
            if let TaskEvent::Ended(outcome) = self.next_event() {
                return outcome;
            }
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let _ = self.engine.send(Input::Cancel(self.id));
    }
}

impl Completion {
    /// Decode throughput over all rows. `None` if there was only the prefill.
    pub fn decode_tokens_per_s(&self) -> Option<f64> {
        let decoded: usize = self.rows.iter().map(|row| row.len().saturating_sub(1)).sum();
        let [first, .., last] = self.token_times[..] else { return None };
        (last > first).then(|| decoded as f64 / (last - first).as_secs_f64())
    }

    pub fn prefill_ms(&self) -> f64 {
        (self.token_times[0] - self.admitted).as_secs_f64() * 1e3
    }
}
