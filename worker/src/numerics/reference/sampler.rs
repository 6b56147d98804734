//! Samples tokens from logits on the device, without the host waiting for them.

use crynux_protocol::job::{Job, SamplingFilters};
use tch::{Kind, Tensor};

use crate::decoder::{Rules, TokenConstraints, seen_tokens_mask};
use crate::device::Device;
use crate::error::Result;
use crate::sys::torch::Generator;

const FILTERED: f64 = f64::NEG_INFINITY;

/// One task's state.
pub struct Sampler {
    device: Device,
    penalty: Option<Penalty>,
    rules: Option<Rules>,
    draw: Option<(SamplingFilters, Generator)>,
    min_tokens_to_keep: i64,
    /// `None` for beams, and for a single row, whose end is the task's end.
    padding: Option<Padding>,
    /// Tokens in each row so far, prompt included.
    length: usize,
}

struct Penalty {
    factor: f64,
    /// `[rows, vocab]`
    seen: Tensor,
}

struct Padding {
    eos_tokens: Tensor,
    pad_token: i64,
    /// `[rows, 1]`
    ended: Tensor,
}

/// Both are `[rows, 1]`.
pub struct NextTokens {
    /// These are always in the vocabulary.
    pub tokens: Tensor,
    /// The same, with -1 for a row whose probabilities were not finite.
    pub checked: Tensor,
}

impl Sampler {
    pub fn new(device: Device, job: &Job, vocab: usize) -> Result<Self> {
        let rows = job.rows as i64;
        let penalty = job.sampling.repetition_penalty.map(|factor| -> Result<_> {
            Ok(Penalty {
                factor,
                seen: seen_tokens_mask(&job.prompt, vocab, device)?.f_repeat([rows, 1])?,
            })
        });
        let draw = job
            .sampling
            .draw
            .map(|draw| -> Result<_> { Ok((draw, Generator::new(device.torch(), job.seed)?)) });
        let padding = job.feeds_padding().then(|| -> Result<_> {
            Ok(Padding {
                eos_tokens: device.upload(job.eos_tokens.iter().copied())?,
                pad_token: job.pad_token.into(),
                ended: Tensor::f_zeros([rows, 1], (Kind::Bool, device.torch()))?,
            })
        });
        Ok(Self {
            device,
            penalty: penalty.transpose()?,
            rules: Rules::of(job, vocab),
            draw: draw.transpose()?,
            min_tokens_to_keep: job.min_tokens_to_keep() as i64,
            padding: padding.transpose()?,
            length: job.prompt.len(),
        })
    }

    pub fn choose(&mut self, logits: &Tensor) -> Result<NextTokens> {
        let scores = self.process(logits)?;
        let (mut tokens, is_nan) = match self.sampling_keys(&scores)? {
            None => (scores.f_argmax(-1, true)?, None),
            Some(ranking) => {
                let (best, tokens) = ranking.f_max_dim(-1, true)?;
                (tokens, Some(best.f_isnan()?))
            }
        };
        if let Some(Padding { eos_tokens, pad_token, ended }) = &mut self.padding {
            tokens = tokens.f_masked_fill(ended, *pad_token)?;
            *ended = ended.f_logical_or(&tokens.f_eq_tensor(eos_tokens)?.f_any_dim(1, true)?)?;
        }
        self.remember(&tokens)?;
        let checked = match is_nan {
            Some(is_nan) => tokens.f_masked_fill(&is_nan, -1)?,
            None => tokens.shallow_clone(),
        };
        Ok(NextTokens { tokens, checked })
    }

    /// Applies the penalty, the rules and the filters.
    pub fn process(&self, scores: &Tensor) -> Result<Tensor> {
        let scores = self.apply_constraints(self.penalize(scores)?)?;
        match &self.draw {
            Some((draw, _)) => filter(scores, draw, self.min_tokens_to_keep),
            None => Ok(scores),
        }
    }

    /// If the task samples, returns keys whose top k are a draw without replacement. This is
    /// `multinomial` spelled out, since its check for NaN is an assert on the card.
    pub fn sampling_keys(&mut self, scores: &Tensor) -> Result<Option<Tensor>> {
        let Some((_, generator)) = &mut self.draw else { return Ok(None) };
        let probabilities = scores.f_softmax(-1, None)?;
        let mut noise = probabilities.f_empty_like()?;
        generator.exponential(&mut noise)?;
        Ok(Some(probabilities.f_div(&noise)?))
    }

    /// Each row takes over what its parent has seen.
    pub fn reorder(&mut self, parents: &Tensor) -> Result<()> {
        if let Some(penalty) = &mut self.penalty {
            penalty.seen = penalty.seen.f_index_select(0, parents)?;
        }
        if let Some(rules) = self.rules.as_mut().filter(|rules| rules.reads_history()) {
            rules.reorder(&Vec::<i64>::try_from(parents)?);
        }
        Ok(())
    }

    fn penalize(&self, scores: &Tensor) -> Result<Tensor> {
        let Some(Penalty { factor, seen }) = &self.penalty else {
            return Ok(scores.shallow_clone());
        };
        let (multiplied, divided) = (scores.f_mul_scalar(*factor)?, scores.f_div_scalar(*factor)?);
        Ok(multiplied.f_where_self(&scores.f_lt(0)?, &divided)?.f_where_self(seen, scores)?)
    }

    fn apply_constraints(&self, scores: Tensor) -> Result<Tensor> {
        let Some(rules) = &self.rules else { return Ok(scores) };
        let scores = scores.f_internal_to_copy((Kind::Float, self.device.torch()), false)?;
        for (index, mut row) in scores.f_unbind(0)?.into_iter().enumerate() {
            let TokenConstraints { forced, banned } = rules.next(index, self.length);
            if !forced.is_empty() {
                let _ = row.f_fill_(FILTERED)?.f_index_fill_(0, &self.device.upload(forced)?, 0)?;
            }
            let _ = row.f_index_fill_(0, &self.device.upload(banned)?, FILTERED)?;
        }
        Ok(scores)
    }

    pub fn remember(&mut self, tokens: &Tensor) -> Result<()> {
        self.length += 1;
        if let Some(penalty) = &mut self.penalty {
            let _ = penalty.seen.f_scatter_value_(1, tokens, 1)?;
        }
        if let Some(rules) = self.rules.as_mut().filter(|rules| rules.reads_history()) {
            rules.push(&Vec::<i64>::try_from(tokens.f_view([-1])?)?);
        }
        Ok(())
    }
}

/// Each filter leaves at least `min_keep` tokens.
fn filter(mut scores: Tensor, draw: &SamplingFilters, min_keep: i64) -> Result<Tensor> {
    // In full, so that a new filter cannot be left out.
    let SamplingFilters { temperature, top_k, top_p, min_p, typical_p } = *draw;
    if let Some(temperature) = temperature {
        scores = scores.f_div_scalar(temperature)?;
    }
    if let Some(k) = top_k {
        let k = (k as i64).max(min_keep).min(scores.size2()?.1);
        let smallest_kept = scores.f_topk(k, -1, true, true)?.0.f_narrow(1, k - 1, 1)?;
        scores = scores.f_masked_fill(&scores.f_lt_tensor(&smallest_kept)?, FILTERED)?;
    }
    if let Some(p) = top_p {
        scores = scores.f_masked_fill(&outside_top_p(&scores, p, min_keep)?, FILTERED)?;
    }
    if let Some(p) = min_p {
        let probabilities = scores.f_softmax(-1, None)?;
        let floor = probabilities.f_amax(-1, true)?.f_mul_scalar(p)?;
        let mut unlikely = probabilities.f_lt_tensor(&floor)?;
        if min_keep > 1 {
            let top = probabilities.f_topk(min_keep, -1, true, true)?.1;
            let _ = unlikely.f_scatter_value_(1, &top, 0)?;
        }
        scores = scores.f_masked_fill(&unlikely, FILTERED)?;
    }
    if let Some(p) = typical_p {
        scores = scores.f_masked_fill(&atypical(&scores, p, min_keep)?, FILTERED)?;
    }
    Ok(scores)
}

fn outside_top_p(scores: &Tensor, p: f64, min_keep: i64) -> Result<Tensor> {
    let (ascending, order) = scores.f_sort(-1, false)?;
    let outside = ascending.f_softmax(-1, None)?.f_cumsum(-1, None)?.f_le(1.0 - p)?;
    let _ = outside.f_narrow(1, -min_keep, min_keep)?.f_fill_(0)?;
    Ok(outside.f_scatter(1, &order, &outside)?)
}

fn atypical(scores: &Tensor, p: f64, min_keep: i64) -> Result<Tensor> {
    let log_p = scores.f_log_softmax(-1, None)?;
    let entropy = log_p.f_mul(&log_p.f_exp()?)?.f_nansum(-1, true, None)?.f_neg()?;
    let distance = log_p.f_neg()?.f_sub(&entropy)?.f_abs()?;
    let (nearest_first, order) = distance.f_sort(-1, false)?;
    let mass = scores.f_gather(-1, &order, false)?.f_softmax(-1, None)?.f_cumsum(-1, None)?;
    let cut = mass.f_lt(p)?.f_sum_dim_intlist(1, true, None)?.f_clamp_max(scores.size2()?.1 - 1)?;
    let mut too_far = distance.f_gt_tensor(&nearest_first.f_gather(1, &cut, false)?)?;
    if min_keep > 1 {
        let _ = too_far.f_scatter_value_(1, &order.f_narrow(1, 0, min_keep)?, 0)?;
    }
    Ok(too_far)
}
