//! Samples one row's next token from its logits.

use std::borrow::Cow;
use std::collections::BTreeMap;

use crynux_protocol::job::{Job, LogitOffsets, Token};

use super::super::backend::Draw;
use super::filters::Candidates;
use super::math;
use super::noise::Noise;
use super::simd::Simd;
use crate::decoder::TokenConstraints;

/// What is kept of a row between steps.
#[cfg_attr(test, derive(Debug, PartialEq))]
pub struct Sampler {
    last: Token,
    has_ended: bool,
    /// The row's distinct tokens in order, if the job has a repetition penalty.
    seen: Vec<Token>,
    /// How often the row has generated each token, if the job's offsets count them.
    counts: BTreeMap<Token, u32>,
}

/// What the sampler needs for one step of one row.
pub struct SampleInput<'a> {
    pub job: &'a Job,
    pub row: usize,
    pub position: usize,
    pub constraints: &'a TokenConstraints,
    pub logits: &'a [f32],
}

impl Sampler {
    pub fn new(job: &Job, vocab: usize) -> Self {
        let mut seen = job.sampling.repetition_penalty.map_or(Vec::new(), |_| job.prompt.clone());
        seen.retain(|&token| (token as usize) < vocab);
        seen.sort_unstable();
        seen.dedup();
        Self { last: 0, has_ended: false, seen, counts: BTreeMap::new() }
    }

    pub fn last(&self) -> Token {
        self.last
    }

    /// A token for each of a span's positions. Those after a wrong draft, which is the next
    /// position's input, are not drawn.
    pub fn sample_span<S: Simd>(
        &mut self,
        simd: S,
        draw: Draw,
        inputs: &[SampleInput],
        drafts: &[Token],
    ) -> Vec<Option<Token>> {
        let mut tokens = vec![None; inputs.len()];
        for (offset, input) in inputs.iter().enumerate().filter(|_| draw != Draw::Skipped) {
            tokens[offset] = self.draw(simd, input);
            if let (Some(token), Draw::Recorded) = (tokens[offset], draw) {
                self.record(input.job, token);
            }
            if drafts.get(offset).is_some_and(|&draft| Some(draft) != tokens[offset]) {
                break;
            }
        }
        tokens
    }

    /// `None` for NaN logits, or a draw from probabilities that are not finite.
    pub fn draw<S: Simd>(&self, simd: S, input: &SampleInput) -> Option<Token> {
        let job = input.job;
        if self.has_ended {
            return Some(job.pad_token);
        }
        let scores = self.scores(input);
        simd.vectorize(
            #[inline(always)]
            || match &job.sampling.draw {
                None => greedy(simd, &scores),
                Some(draw) => {
                    let noise = Noise::new(job.seed, input.row, input.position);
                    Some(Candidates::filtered(simd, scores.into_owned(), draw)?.pick(noise))
                }
            },
        )
    }

    pub fn record(&mut self, job: &Job, token: Token) {
        self.last = token;
        if self.has_ended {
            return;
        }
        self.has_ended = job.eos_tokens.contains(&self.last);
        if job.sampling.repetition_penalty.is_some()
            && let Err(index) = self.seen.binary_search(&self.last)
        {
            self.seen.insert(index, self.last);
        }
        if job.sampling.offsets.counts_tokens() {
            *self.counts.entry(self.last).or_default() += 1;
        }
    }

    fn scores<'a>(&self, input: &SampleInput<'a>) -> Cow<'a, [f32]> {
        let mut scores = Cow::from(input.logits);
        if let Some(penalty) = input.job.sampling.repetition_penalty {
            for &token in &self.seen {
                let score = &mut scores.to_mut()[token as usize];
                *score =
                    if *score < 0.0 { *score * penalty as f32 } else { *score / penalty as f32 };
            }
        }
        let LogitOffsets { presence_penalty, frequency_penalty, bias } =
            &input.job.sampling.offsets;
        for (&token, &count) in &self.counts {
            scores.to_mut()[token as usize] -= count as f32 * frequency_penalty + presence_penalty;
        }
        bias.iter().for_each(|&(token, bias)| scores.to_mut()[token as usize] += bias);
        let TokenConstraints { mask, forced, banned } = input.constraints;
        if let Some(mask) = mask {
            for (score, is_allowed) in
                scores.to_mut().iter_mut().zip(mask.flags(input.logits.len()))
            {
                *score = if is_allowed { *score } else { f32::NEG_INFINITY };
            }
        }
        if !forced.is_empty() {
            scores = vec![f32::NEG_INFINITY; scores.len()].into();
        }
        forced.iter().for_each(|&token| scores.to_mut()[token as usize] = 0.0);
        banned.iter().for_each(|&token| scores.to_mut()[token as usize] = f32::NEG_INFINITY);
        scores
    }
}

/// The argmax, the lowest id of a tie, or `None` if any score is NaN.
#[inline(always)]
fn greedy<S: Simd>(simd: S, scores: &[f32]) -> Option<Token> {
    let largest = (!math::has_nan(scores)).then(|| math::largest(simd, scores))?;
    scores.iter().position(|&score| score == largest).map(|best| best as Token)
}
