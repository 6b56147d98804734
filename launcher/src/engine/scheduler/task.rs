//! How far one task has come, over all its runs.

use crynux_protocol::job::{Job, Token};
use crynux_protocol::step::{Sampled, TaskId};

use crate::engine::transcript::{Entry, Transcript};
use crate::engine::{EngineError, Finish};
use crate::supervisor::Blame;

#[derive(Debug, PartialEq)]
pub enum Update {
    Tokens(Vec<Token>),
    Done { rows: Vec<Vec<Token>>, finish: Finish, digest: Option<[u8; 32]>, logits: Vec<u8> },
    Failed(EngineError),
}

pub struct Task {
    pub id: TaskId,
    pub job: Job,
    /// Steps sent in this run, the admission included.
    pub issued: usize,
    /// Steps of abandoned runs whose answers are still to come.
    pub stale: usize,
    /// Whether another task has been running beside it in this run.
    pub accompanied: bool,
    /// How a rank last failed under it. It then runs alone, so that a second failure is its own.
    pub blamed: Option<Blame>,
    /// The most steps that an earlier run was sent.
    reached: usize,
    transcript: Transcript,
    /// For each row, whether it has reached an end token.
    ended: Vec<bool>,
    /// Of every step so far, if the job keeps them.
    logits: Vec<u8>,
}

impl Task {
    pub fn new(id: TaskId, job: Job) -> Self {
        Self {
            id,
            ended: vec![false; job.rows],
            job,
            issued: 0,
            stale: 0,
            accompanied: false,
            blamed: None,
            reached: 0,
            transcript: Transcript::default(),
            logits: Vec::new(),
        }
    }

    pub fn steps_in_flight(&self) -> usize {
        self.issued - self.transcript.steps_in_this_run()
    }

    pub fn has_steps_left(&self) -> bool {
        self.issued < self.job.max_new_tokens
    }

    /// How many steps it must run to get further than it has ever been.
    pub fn steps_to_progress(&self) -> usize {
        self.reached.max(self.issued) + 1
    }

    pub fn latest_tokens(&self) -> Option<Vec<Token>> {
        self.transcript.latest().map(<[Token]>::to_vec)
    }

    /// Abandons this run. The next starts from the seed.
    pub fn rewind(&mut self) {
        self.stale += self.steps_in_flight();
        self.reached = self.reached.max(std::mem::take(&mut self.issued));
        self.transcript.rewind();
    }

    /// What the client is to learn of a step's answer. Anything but tokens ends the task.
    pub fn advance(&mut self, Sampled { tokens, digest, logits, .. }: Sampled) -> Vec<Update> {
        if self.stale > 0 {
            self.stale -= 1;
            return Vec::new();
        }
        let Some(tokens) = tokens.filter(|tokens| tokens.len() == self.job.rows) else {
            return vec![Update::Failed(EngineError::NotFinite)];
        };
        let entry = self.transcript.enter(&tokens);
        let steps = self.transcript.steps_in_this_run();
        match entry {
            Entry::Replayed => return Vec::new(),
            Entry::Diverged => return vec![Update::Failed(EngineError::Diverged(steps))],
            Entry::New => self.logits.extend(logits),
        }
        for (ended, token) in self.ended.iter_mut().zip(&tokens) {
            *ended |= self.job.end_tokens.contains(token);
        }
        let finish = match steps {
            _ if self.ended.iter().all(|&ended| ended) => Finish::EndToken,
            steps if steps == self.job.max_new_tokens => Finish::MaxNewTokens,
            _ => return vec![Update::Tokens(tokens)],
        };
        let (rows, logits) = (self.transcript.rows(), std::mem::take(&mut self.logits));
        vec![Update::Tokens(tokens), Update::Done { rows, finish, digest, logits }]
    }
}
