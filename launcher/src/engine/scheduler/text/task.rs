//! How far one task has come, over all its runs.

use crynux_protocol::images::Picture;
use crynux_protocol::job::Job;
use crynux_protocol::step::{BeamHypothesis, DecodeInput, TaskId, TaskOutput};

use super::token_log::{Entry, Line, Transcript};
use crate::engine::scheduler::Update;
use crate::engine::{EngineError, Finish, PictureSource, Request, StopCondition};
use crate::ranks::supervisor::Blame;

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
    stop_condition: Option<StopCondition>,
    /// Of every step so far, if the job keeps them.
    logits: Vec<u8>,
    /// If the job has only the sizes of its pictures.
    source: Option<PictureSource>,
    /// What `source` gave for the next prefill. The pictures are dropped once they are sent.
    pub decoded_pictures: Option<Vec<Picture>>,
}

impl Task {
    pub fn new(id: TaskId, Request { job, stop_condition, pictures }: Request) -> Self {
        Self {
            id,
            ended: vec![false; job.rows],
            job,
            stop_condition,
            issued: 0,
            stale: 0,
            accompanied: false,
            blamed: None,
            reached: 0,
            transcript: Transcript::default(),
            logits: Vec::new(),
            source: pictures,
            decoded_pictures: None,
        }
    }

    /// Its source, if that has yet to be called.
    pub fn encoded(&self) -> Option<&PictureSource> {
        self.source.as_ref().filter(|_| self.decoded_pictures.is_none())
    }

    /// The job as the ranks get it, or `None` until its pictures are decoded.
    pub fn take_job(&mut self) -> Option<Job> {
        if self.source.is_none() {
            return Some(self.job.clone());
        }
        let pictures = self.decoded_pictures.take()?;
        let mut job = self.job.clone();
        job.images.as_mut()?.pictures = pictures;
        Some(job)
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

    /// The task's next step. Ranks that do not sample must be told what the last one gave.
    pub fn feed(&self, with_latest: bool) -> DecodeInput {
        let latest = self.transcript.latest().filter(|_| with_latest).cloned();
        let (tokens, parents) = latest.map(|line| (line.tokens, line.parents)).unzip();
        DecodeInput { task: self.id, tokens, parents: parents.flatten() }
    }

    /// Abandons this run. The next starts from the seed.
    pub fn rewind(&mut self) {
        self.stale += self.steps_in_flight();
        self.reached = self.reached.max(std::mem::take(&mut self.issued));
        self.transcript.rewind();
    }

    /// What the client is to learn of a step's answer.
    pub fn advance(
        &mut self,
        TaskOutput { tokens, beams, digest, logits, logprobs, .. }: TaskOutput,
    ) -> Vec<Update> {
        if self.stale > 0 {
            self.stale -= 1;
            return Vec::new();
        }
        let Some(tokens) = tokens.filter(|tokens| tokens.len() == self.job.rows) else {
            return vec![Update::Failed(EngineError::NotFinite)];
        };
        let (parents, answers) = beams.map(|step| (step.parents, step.answers)).unzip();
        let entry = self.transcript.enter(Line { tokens: tokens.clone(), parents });
        let steps = self.transcript.steps_in_this_run();
        match entry {
            Entry::Replayed => return Vec::new(),
            Entry::Diverged => return vec![Update::Failed(EngineError::Diverged(steps))],
            Entry::New => self.logits.extend(logits),
        }
        if let Some(beams) = self.job.sampling.beams {
            let mut answers = answers.flatten();
            answers.iter_mut().for_each(|answers| answers.truncate(beams.answers));
            let end = (answers.is_some() || steps == self.job.max_new_tokens)
                .then(|| self.end_search(&answers.unwrap_or_default(), digest));
            return [Update::Searched].into_iter().chain(end).collect();
        }
        for (ended, token) in self.ended.iter_mut().zip(&tokens) {
            *ended |= self.job.eos_tokens.contains(token);
        }
        let mut updates =
            Vec::from_iter((!logprobs.is_empty()).then_some(Update::Logprobs(logprobs)));
        let finish = match steps {
            _ if self.ended.iter().all(|&ended| ended) => Some(Finish::EndToken),
            _ if self.stop_condition.as_mut().is_some_and(|is_met| is_met(&tokens)) => {
                Some(Finish::EndToken)
            }
            steps => (steps == self.job.max_new_tokens).then_some(Finish::MaxNewTokens),
        };
        updates.push(Update::Tokens(tokens));
        if let Some(finish) = finish {
            let (rows, logits) = (self.transcript.rows(), std::mem::take(&mut self.logits));
            updates.push(Update::Done { rows, finish, digest, logits });
        }
        updates
    }

    fn end_search(&mut self, answers: &[BeamHypothesis], digest: Option<[u8; 32]>) -> Update {
        let Some(rows) = self.transcript.trace(answers, self.job.pad_token) else {
            return Update::Failed(EngineError::Untraceable);
        };
        let is_cut_short = self.transcript.steps_in_this_run() == self.job.max_new_tokens;
        let finish = if is_cut_short { Finish::MaxNewTokens } else { Finish::EndToken };
        Update::Done { rows, finish, digest, logits: std::mem::take(&mut self.logits) }
    }
}
