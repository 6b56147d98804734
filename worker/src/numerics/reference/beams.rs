//! Beam search on the sampler's device. On a card the host does not wait for it.
//!
//! Which of two equal scores `topk` prefers depends on the device and on the whole tensor, so each
//! call sees the values that transformers' does, losers included. No sequence is kept here: a step
//! names each beam's parent, and the launcher traces the hypotheses back.

use crynux_protocol::job::{Beams, EarlyStopping, Job};
use tch::{Kind, Tensor};

use super::sampler::{NextTokens, Sampler};
use crate::device::Device;
use crate::error::Result;

/// Added to a score to rule it out. In float32 it swallows most scores whole.
const MASK_SCORE: f64 = -1e9;

/// One task's search. Unless said otherwise, a tensor is `[1, beams]`.
pub struct BeamSearch {
    settings: Beams,
    beams: i64,
    /// How many continuations a step considers: enough that `beams` of them do not end.
    candidates: i64,
    eos_tokens: Tensor,
    /// New tokens in each beam so far.
    length: usize,
    max_length: usize,
    running_scores: Tensor,
    /// The scores of the best hypotheses so far. Until enough beams have ended, some are only
    /// placeholders.
    hypothesis_scores: Tensor,
    hypothesis_is_real: Tensor,
    /// `[beams, 3]`: each hypothesis's length, and the parent and the token of its last step.
    hypotheses: Tensor,
}

/// All are `[1, candidates]`.
struct Candidates {
    scores: Tensor,
    parents: Tensor,
    tokens: Tensor,
    ended: Tensor,
}

impl BeamSearch {
    pub fn new(device: Device, job: &Job, settings: Beams) -> Result<Self> {
        let (beams, torch_device) = (job.rows as i64, device.torch());
        let masked = || Tensor::f_full([1, beams], MASK_SCORE, (Kind::Float, torch_device));
        // The beams start out alike, so only the first one counts.
        let running_scores = masked()?;
        let _ = running_scores.f_narrow(1, 0, 1)?.f_fill_(0)?;
        Ok(Self {
            settings,
            beams,
            candidates: beams * job.min_tokens_to_keep() as i64,
            eos_tokens: device.upload(job.eos_tokens.iter().copied())?,
            length: 0,
            max_length: job.max_new_tokens,
            running_scores,
            hypothesis_scores: masked()?,
            hypothesis_is_real: Tensor::f_zeros([1, beams], (Kind::Bool, torch_device))?,
            hypotheses: Tensor::f_zeros([beams, 3], (Kind::Int64, torch_device))?,
        })
    }

    /// Chooses the next tokens. It also returns the step's record, as
    /// [`crate::decoder::SampledTokens::beams`] lays it out.
    pub fn step(&mut self, sampler: &mut Sampler, logits: &Tensor) -> Result<(NextTokens, Tensor)> {
        self.length += 1;
        let scores = sampler.process(&logits.f_log_softmax(-1, None)?)?;
        let totals = scores.f_add(&self.running_scores.f_view([-1, 1])?)?.f_view([1, -1])?;
        let ranking = sampler.sampling_keys(&totals)?;
        let (ranks, indices) =
            ranking.as_ref().unwrap_or(&totals).f_topk(self.candidates, -1, true, true)?;
        let candidates = self.candidates_at(&totals, &indices, logits.size2()?.1)?;

        let running = mask_out(&candidates.scores, &candidates.ended)?;
        let (running_scores, chosen) = running.f_topk(self.beams, -1, true, true)?;
        self.running_scores = running_scores;
        let column = |all: &Tensor| all.f_gather(1, &chosen, false)?.f_view([-1, 1]);
        let (parents, tokens) = (column(&candidates.parents)?, column(&candidates.tokens)?);
        sampler.reorder(&parents.f_view([-1])?)?;
        sampler.remember(&tokens)?;

        self.keep_best_hypotheses(&candidates)?;
        let is_over = self.is_over(&candidates)?.f_to_kind(Kind::Int64)?;
        let is_over = is_over.f_expand([self.beams, 1], false)?;
        let record = Tensor::f_cat(&[&parents, &is_over, &self.hypotheses], 1)?;
        let checked = match ranking {
            Some(_) => tokens.f_masked_fill(&ranks.f_isnan()?.f_any()?, -1)?,
            None => tokens.shallow_clone(),
        };
        Ok((NextTokens { tokens, checked }, record))
    }

    fn candidates_at(&self, totals: &Tensor, indices: &Tensor, vocab: i64) -> Result<Candidates> {
        let tokens = indices.f_remainder(vocab)?;
        let mut ended =
            tokens.f_unsqueeze(2)?.f_eq_tensor(&self.eos_tokens)?.f_any_dim(2, false)?;
        if self.length >= self.max_length {
            let _ = ended.f_fill_(1)?;
        }
        let parents = indices.f_floor_divide_scalar(vocab)?;
        Ok(Candidates { scores: totals.f_gather(1, indices, false)?, parents, tokens, ended })
    }

    fn keep_best_hypotheses(&mut self, candidates: &Candidates) -> Result<()> {
        let Candidates { scores, parents, tokens, ended } = candidates;
        // The candidates past the first `beams` are only spares for the running beams.
        let mut spares = ended.f_zeros_like()?;
        let _ = spares.f_narrow(1, self.beams, self.candidates - self.beams)?.f_fill_(1)?;
        let not_finished = spares.f_logical_or_(&ended.f_logical_not()?)?;
        let scores = mask_out(&self.length_normalized(scores, self.length)?, &not_finished)?;
        let lengths = tokens.f_full_like(self.length as i64)?;
        let hypotheses = Tensor::f_stack(&[&lengths, parents, tokens], 2)?.f_view([-1, 3])?;

        let scores = Tensor::f_cat(&[&self.hypothesis_scores, &scores], 1)?;
        let is_real =
            Tensor::f_cat(&[&self.hypothesis_is_real, &not_finished.f_logical_not()?], 1)?;
        let hypotheses = Tensor::f_cat(&[&self.hypotheses, &hypotheses], 0)?;
        let (best_scores, best) = scores.f_topk(self.beams, -1, true, true)?;
        self.hypothesis_scores = best_scores;
        self.hypothesis_is_real = is_real.f_gather(1, &best, false)?;
        self.hypotheses = hypotheses.f_index_select(0, &best.f_view([-1])?)?;
        Ok(())
    }

    /// Whether the search is over, as a single boolean on the device.
    fn is_over(&self, candidates: &Candidates) -> Result<Tensor> {
        let Beams { early_stopping, length_penalty, .. } = self.settings;
        let best_length = match early_stopping {
            EarlyStopping::Never { longest } if length_penalty > 0.0 => longest,
            _ => self.length,
        };
        let best_possible =
            self.length_normalized(&self.running_scores.f_narrow(1, 0, 1)?, best_length)?;
        let worst = self.hypothesis_scores.f_min()?.f_expand([1, self.beams], false)?;
        let to_beat = worst.f_masked_fill(&self.hypothesis_is_real.f_logical_not()?, MASK_SCORE)?;
        let cannot_improve = best_possible.f_gt_tensor(&to_beat)?.f_any()?.f_logical_not()?;
        let is_over = cannot_improve.f_logical_or(&candidates.ended.f_all()?)?;
        Ok(match early_stopping {
            EarlyStopping::WhenFull => is_over.f_logical_or(&self.hypothesis_is_real.f_all()?)?,
            _ => is_over,
        })
    }

    fn length_normalized(&self, scores: &Tensor, length: usize) -> Result<Tensor> {
        Ok(scores.f_div_scalar((length as f64).powf(self.settings.length_penalty))?)
    }
}

fn mask_out(scores: &Tensor, which: &Tensor) -> Result<Tensor> {
    Ok(scores.f_add(&which.f_to_kind(Kind::Float)?.f_mul_scalar(MASK_SCORE)?)?)
}
