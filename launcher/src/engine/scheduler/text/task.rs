//! A text task's progress. Each fault or preemption ends a *run*, and the next run replays it.

use std::cell::OnceCell;
use std::ops::Range;

use crynux_protocol::description::Vision;
use crynux_protocol::images::Picture;
use crynux_protocol::job::{Job, Token};
use crynux_protocol::step::{BeamHypothesis, DecodeInput, TaskId, TaskOutput};

use super::blame::Suspicion;
use super::masks::MaskState;
use super::speculation::TaskDrafts;
use super::token_log::{Replay, StepTokens, TokenLog};
use crate::engine::image_decoding::Pictures;
use crate::engine::kv_cache::{PictureDigest, PrefixKeys, picture_digest};
use crate::engine::masks::RowMatchers;
use crate::engine::scheduler::TaskUpdate;
use crate::engine::{EngineError, Finish, PictureSource, ReplayProgress, Request, StopCondition};

/// The positions of a picture's image tokens.
pub struct PictureTokens {
    pub first: usize,
    pub last: usize,
    pub count: usize,
}

pub struct TextTaskState {
    pub id: TaskId,
    pub job: Job,
    /// Steps sent in this run. A step is one token of each row, and the prefill gives the first.
    pub steps_sent: usize,
    /// Steps of abandoned runs, or after a rejected draft, whose outputs are still to come.
    pub stale_steps: usize,
    /// Whether other tasks, the prompts that they left, or drafts have held memory in this run.
    pub shared_memory: bool,
    pub suspicion: Suspicion,
    /// See [`Request::stalls_streams`].
    pub stalls_streams: bool,
    /// The most steps that an earlier run was sent.
    max_steps_sent: usize,
    pub(super) token_log: TokenLog,
    /// `None` without a grammar.
    pub(super) masks: Option<MaskState>,
    pub(super) drafts: TaskDrafts,
    /// For each row, whether it has reached an EOS token.
    ended: Vec<bool>,
    stop_condition: Option<StopCondition>,
    /// The logits of every step so far, if the job keeps them.
    logits: Vec<u8>,
    /// Decodes the job's pictures, if the job holds only their sizes.
    source: Option<PictureSource>,
    /// What `source` gave for the next prefill. The pictures are dropped once they are sent.
    decoded_pictures: Option<Vec<Picture>>,
    picture_digests: Vec<PictureDigest>,
    picture_tokens: OnceCell<Vec<PictureTokens>>,
    cache_salt: Option<String>,
    prefix_keys: OnceCell<PrefixKeys>,
}

impl TextTaskState {
    pub fn new(id: TaskId, request: Request) -> Self {
        let Request {
            mut job,
            stop_condition,
            grammar,
            pictures,
            cache_salt,
            stalls_streams,
            scripted_drafts,
        } = request;
        let masks = grammar.map(|grammar| MaskState::new(RowMatchers::new(grammar, &mut job)));
        let held =
            job.images.iter().flat_map(|images| &images.pictures).filter(|_| pictures.is_none());
        Self {
            id,
            picture_digests: held.map(picture_digest).collect(),
            cache_salt,
            prefix_keys: OnceCell::new(),
            ended: vec![false; job.rows],
            job,
            stop_condition,
            steps_sent: 0,
            stale_steps: 0,
            shared_memory: false,
            suspicion: Suspicion::default(),
            stalls_streams,
            picture_tokens: OnceCell::new(),
            max_steps_sent: 0,
            token_log: TokenLog::default(),
            masks,
            drafts: TaskDrafts::new(scripted_drafts),
            logits: Vec::new(),
            source: pictures,
            decoded_pictures: None,
        }
    }

    /// The source of the task's pictures, if they must be decoded before its prefill.
    pub fn undecoded_source(&self) -> Option<&PictureSource> {
        self.source.as_ref().filter(|_| self.decoded_pictures.is_none())
    }

    pub fn has_decoded_pictures(&self) -> bool {
        self.decoded_pictures.is_some()
    }

    pub fn set_pictures(&mut self, Pictures { pictures, digests }: Pictures) {
        (self.decoded_pictures, self.picture_digests) = (Some(pictures), digests);
    }

    pub fn drop_decoded_pictures(&mut self) {
        self.decoded_pictures = None;
    }

    /// The pixels that a rank keeps for a running task, until its prefill has ended.
    pub fn pixels_on_ranks(&self) -> usize {
        if self.steps_sent == 0 { self.job.pixels() } else { 0 }
    }

    /// The job as the ranks get it. Its pictures must have been decoded.
    pub fn take_job(&mut self) -> Job {
        let mut job = self.job.clone();
        if let Some((images, pictures)) = job.images.as_mut().zip(self.decoded_pictures.take()) {
            images.pictures = pictures;
        }
        job
    }

    /// The same, without the pixels of pictures that end within the first `cached` tokens.
    pub fn take_job_after(&mut self, cached: usize, vision: Option<&Vision>) -> Job {
        let mut job = self.take_job();
        let pictures = job.images.iter_mut().flat_map(|images| &mut images.pictures);
        for (picture, tokens) in pictures.zip(self.picture_tokens(vision)) {
            if tokens.last < cached {
                picture.rgb = Vec::new();
            }
        }
        job
    }

    pub fn prefix_keys(&self, vision: Option<&Vision>) -> &PrefixKeys {
        self.prefix_keys.get_or_init(|| {
            let starts = self.picture_tokens(vision).iter().map(|tokens| tokens.first);
            let pictures = Vec::from_iter(starts.zip(self.picture_digests.iter().copied()));
            PrefixKeys::new(&self.job, self.cache_salt.as_deref(), &pictures)
        })
    }

    pub fn picture_tokens(&self, vision: Option<&Vision>) -> &[PictureTokens] {
        let Some((vision, images)) = vision.zip(self.job.images.as_ref()) else { return &[] };
        self.picture_tokens.get_or_init(|| {
            let all = vision.positions_by_picture(&self.job.prompt, &images.pictures);
            let all = all.expect("the engine checks a job's pictures when it is submitted");
            let tokens = |own: &Vec<usize>| PictureTokens {
                first: own[0],
                last: own[own.len() - 1],
                count: own.len(),
            };
            all.iter().map(tokens).collect()
        })
    }

    pub fn steps_done(&self) -> usize {
        self.token_log.steps_in_this_run()
    }

    /// `None` unless this run is behind an earlier one.
    pub fn replay(&self) -> Option<ReplayProgress> {
        let (replayed_tokens, tokens) = (self.steps_done(), self.token_log.steps());
        (replayed_tokens < tokens).then_some(ReplayProgress { tasks: 1, replayed_tokens, tokens })
    }

    pub fn steps_in_flight(&self) -> usize {
        self.steps_sent - self.steps_done()
    }

    pub fn on_steps_sent(&mut self, steps: usize) {
        self.steps_sent += steps;
        self.masks.iter_mut().for_each(|masks| masks.held_steps += steps);
    }

    /// How many of the steps in flight have yet to be sampled by another.
    pub(super) fn held_steps(&self) -> usize {
        self.masks.as_ref().map_or(0, |masks| masks.held_steps)
    }

    pub fn has_steps_left(&self) -> bool {
        self.steps_sent < self.job.max_new_tokens
    }

    /// Ranks of a pipeline that do not sample need the tokens of the last step.
    pub fn can_decode(&self, is_pipelined: bool) -> bool {
        let unfinished = if is_pipelined { self.steps_in_flight() } else { self.held_steps() };
        let awaits_drafts = self.drafts.awaits_drafter || !self.drafts.unchecked().is_empty();
        self.has_steps_left() && unfinished == 0 && !awaits_drafts
    }

    /// The position of the next generated input. The prefill must have been sent.
    pub fn next_position(&self) -> usize {
        self.job.prompt.len() + self.steps_sent - 1
    }

    /// How many positions come before the first that gives a new token, the prompt's last aside.
    pub fn known_positions(&self) -> usize {
        self.job.prompt.len() + self.token_log.steps().saturating_sub(1)
    }

    /// Whether the prefill and the replay have been sent.
    pub fn has_caught_up(&self) -> bool {
        self.steps_sent >= self.token_log.steps().max(1)
    }

    /// How many steps the task must run to get further than any run so far.
    pub fn steps_to_progress(&self) -> usize {
        self.max_steps_sent.max(self.steps_sent) + 1
    }

    /// The positions that those steps take, and at least one decode step's.
    pub fn positions_to_progress(&self) -> usize {
        (self.job.prompt.len() + self.steps_to_progress().max(2) - 1)
            .min(self.job.cached_positions())
    }

    /// The inputs of generated positions whose tokens are known, as `[positions, rows]`.
    pub fn inputs(&self, positions: &Range<usize>) -> Vec<Token> {
        let steps = positions.clone().map(|position| position - self.job.prompt.len());
        steps.flat_map(|step| self.token_log.tokens(step)).copied().collect()
    }

    /// The task's input to a decode step. Ranks that do not sample need the last step's tokens.
    pub fn decode_input(&self, with_last_tokens: bool) -> DecodeInput {
        let latest = self.token_log.latest().filter(|_| with_last_tokens).cloned();
        let (tokens, parents) = latest.map(|step| (step.tokens, step.parents)).unzip();
        let holds_logits = self.job.sampling.is_masked;
        DecodeInput { task: self.id, tokens, parents: parents.flatten(), holds_logits }
    }

    /// Abandons this run.
    pub fn rewind(&mut self) {
        self.stale_steps += self.steps_in_flight() - self.held_steps();
        self.masks.iter_mut().for_each(|masks| masks.held_steps = 0);
        self.max_steps_sent = self.max_steps_sent.max(std::mem::take(&mut self.steps_sent));
        self.token_log.rewind();
        self.drafts.rewind();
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
        // A position that a failed grammar had no masks for must not fail in another way.
        if let Some(error) = self.masks.as_ref().and_then(MaskState::error) {
            return vec![TaskUpdate::Failed(error.clone())];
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
        if let Some(Err(error)) = self.masks.as_mut().map(|masks| masks.on_tokens(&tokens)) {
            return vec![TaskUpdate::Failed(error)];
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
        if let Some(counts) = self.drafts.on_token(tokens[0], finish.is_some()) {
            let rejected = (counts.drafted_tokens - counts.accepted_tokens) as usize;
            (self.steps_sent, self.stale_steps) = (self.steps_sent - rejected, rejected);
            updates.push(TaskUpdate::Drafts(counts));
        }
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
