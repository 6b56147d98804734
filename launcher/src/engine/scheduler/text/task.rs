//! A text task's progress. Each fault or preemption ends a *run*, and the next run replays it.

use crynux_protocol::images::Picture;
use crynux_protocol::job::Job;
use crynux_protocol::step::{BeamHypothesis, DecodeInput, TaskId, TaskOutput};

use super::token_log::{Replay, StepTokens, TokenLog};
use crate::engine::scheduler::TaskUpdate;
use crate::engine::{EngineError, Finish, PictureSource, Request, StopCondition};
use crate::ranks::supervisor::TaskFault;

pub struct TextTaskState {
    pub id: TaskId,
    pub job: Job,
    /// Steps sent in this run, the prefill included.
    pub steps_sent: usize,
    /// Steps of abandoned runs whose outputs are still to come.
    pub stale_steps: usize,
    /// Whether another task has been running beside it in this run.
    pub ran_with_others: bool,
    /// How a rank last failed while running it. It then runs alone, so a second fault is its own.
    pub last_fault: Option<TaskFault>,
    /// The most steps that an earlier run was sent.
    max_steps_sent: usize,
    token_log: TokenLog,
    /// For each row, whether it has reached an EOS token.
    ended: Vec<bool>,
    stop_condition: Option<StopCondition>,
    /// The logits of every step so far, if the job keeps them.
    logits: Vec<u8>,
    /// Decodes the job's pictures, if the job holds only their sizes.
    source: Option<PictureSource>,
    /// What `source` gave for the next prefill. The pictures are dropped once they are sent.
    pub decoded_pictures: Option<Vec<Picture>>,
}

impl TextTaskState {
    pub fn new(id: TaskId, Request { job, stop_condition, pictures }: Request) -> Self {
        Self {
            id,
            ended: vec![false; job.rows],
            job,
            stop_condition,
            steps_sent: 0,
            stale_steps: 0,
            ran_with_others: false,
            last_fault: None,
            max_steps_sent: 0,
            token_log: TokenLog::default(),
            logits: Vec::new(),
            source: pictures,
            decoded_pictures: None,
        }
    }

    /// The source of the task's pictures, if they must be decoded before its prefill.
    pub fn undecoded_source(&self) -> Option<&PictureSource> {
        self.source.as_ref().filter(|_| self.decoded_pictures.is_none())
    }

    /// The job as the ranks get it, or `None` until its pictures are decoded.
    pub fn take_prefill_job(&mut self) -> Option<Job> {
        if self.source.is_none() {
            return Some(self.job.clone());
        }
        let pictures = self.decoded_pictures.take()?;
        let mut job = self.job.clone();
        job.images.as_mut()?.pictures = pictures;
        Some(job)
    }

    pub fn steps_in_flight(&self) -> usize {
        self.steps_sent - self.token_log.steps_in_this_run()
    }

    pub fn has_steps_left(&self) -> bool {
        self.steps_sent < self.job.max_new_tokens
    }

    /// How many steps the task must run to get further than any earlier run.
    pub fn steps_to_progress(&self) -> usize {
        self.max_steps_sent.max(self.steps_sent) + 1
    }

    /// The task's input to a decode step. Ranks that do not sample need the last step's tokens.
    pub fn decode_input(&self, with_last_tokens: bool) -> DecodeInput {
        let latest = self.token_log.latest().filter(|_| with_last_tokens).cloned();
        let (tokens, parents) = latest.map(|step| (step.tokens, step.parents)).unzip();
        DecodeInput { task: self.id, tokens, parents: parents.flatten() }
    }

    /// Abandons this run. The next starts from the prompt and the seed.
    pub fn rewind(&mut self) {
        self.stale_steps += self.steps_in_flight();
        self.max_steps_sent = self.max_steps_sent.max(std::mem::take(&mut self.steps_sent));
        self.token_log.rewind();
    }

    /// Records a step's output, and returns the updates for the task's handle.
    pub fn on_output(
        &mut self,
        TaskOutput { tokens, beams, digest, logits, logprobs, .. }: TaskOutput,
    ) -> Vec<TaskUpdate> {
        if self.stale_steps > 0 {
            self.stale_steps -= 1;
            return Vec::new();
        }
        let Some(tokens) = tokens.filter(|tokens| tokens.len() == self.job.rows) else {
            return vec![TaskUpdate::Failed(EngineError::NotFinite)];
        };
        let (parents, hypotheses) = beams.map(|step| (step.parents, step.answers)).unzip();
        let replay = self.token_log.record(StepTokens { tokens: tokens.clone(), parents });
        let steps = self.token_log.steps_in_this_run();
        match replay {
            Replay::Matched => return Vec::new(),
            Replay::Diverged => return vec![TaskUpdate::Failed(EngineError::Diverged(steps))],
            Replay::New => self.logits.extend(logits),
        }
        if let Some(beams) = self.job.sampling.beams {
            let mut hypotheses = hypotheses.flatten();
            hypotheses.iter_mut().for_each(|best| best.truncate(beams.answers));
            let end = (hypotheses.is_some() || steps == self.job.max_new_tokens)
                .then(|| self.finish_beam_search(&hypotheses.unwrap_or_default(), digest));
            return [TaskUpdate::BeamStep].into_iter().chain(end).collect();
        }
        for (ended, token) in self.ended.iter_mut().zip(&tokens) {
            *ended |= self.job.eos_tokens.contains(token);
        }
        let mut updates =
            Vec::from_iter((!logprobs.is_empty()).then_some(TaskUpdate::Logprobs(logprobs)));
        let finish = match steps {
            _ if self.ended.iter().all(|&ended| ended) => Some(Finish::Stop),
            _ if self.stop_condition.as_mut().is_some_and(|is_met| is_met(&tokens)) => {
                Some(Finish::Stop)
            }
            steps => (steps == self.job.max_new_tokens).then_some(Finish::MaxNewTokens),
        };
        updates.push(TaskUpdate::Tokens(tokens));
        if let Some(finish) = finish {
            let (rows, logits) = (self.token_log.rows(), std::mem::take(&mut self.logits));
            updates.push(TaskUpdate::Done { rows, finish, digest, logits });
        }
        updates
    }

    fn finish_beam_search(
        &mut self,
        hypotheses: &[BeamHypothesis],
        digest: Option<[u8; 32]>,
    ) -> TaskUpdate {
        let Some(rows) = self.token_log.backtrack(hypotheses, self.job.pad_token) else {
            return TaskUpdate::Failed(EngineError::InvalidBeams);
        };
        let hit_length_limit = self.token_log.steps_in_this_run() == self.job.max_new_tokens;
        let finish = if hit_length_limit { Finish::MaxNewTokens } else { Finish::Stop };
        TaskUpdate::Done { rows, finish, digest, logits: std::mem::take(&mut self.logits) }
    }
}
