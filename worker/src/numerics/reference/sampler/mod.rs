//! Samples tokens from logits. On a card the host does not wait for them, unless the job wants
//! the CPU's random numbers or its beam search.

mod filters;
mod host;
mod noise;
mod offsets;
#[cfg(test)]
mod tests;

use crynux_protocol::job::{Job, Sampling, SamplingFilters};
use crynux_protocol::plan::Transformers;
use tch::{Kind, Tensor};

use self::filters::filter;
use self::noise::Noise;
use self::offsets::Offsets;
pub use self::offsets::apply_masks;
use crate::decoder::{Rules, TokenConstraints, seen_tokens_mask};
use crate::device::Device;
use crate::error::Result;

const FILTERED: f64 = f64::NEG_INFINITY;

/// One task's state.
pub struct Sampler {
    /// Where tokens are chosen.
    device: Device,
    /// Where the logits are computed.
    model_device: Device,
    penalty: Option<Penalty>,
    offsets: Option<Offsets>,
    rules: Option<Rules>,
    draw: Option<(SamplingFilters, Noise)>,
    min_tokens_to_keep: i64,
    /// `None` for beams, and for a single row, whose end is the task's end.
    padding: Option<Padding>,
    /// Tokens in each row so far, prompt included.
    length: usize,
}

struct Penalty {
    factor: f64,
    /// The factor on the device, if the job wants the CPU's bits. A card divides by a tensor as the
    /// CPU does, but given a number it multiplies by the reciprocal.
    exact_divisor: Option<Tensor>,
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
    pub fn new(
        model_device: Device,
        job: &Job,
        vocab: usize,
        transformers: Transformers,
    ) -> Result<Self> {
        let Sampling { draw, beams, on_host, .. } = job.sampling;
        // Greedy decoding only multiplies, divides and compares, which a card does as the CPU does.
        let needs_host = on_host && (draw.is_some() || beams.is_some());
        let device = if needs_host { Device::Cpu { threads: 1 } } else { model_device };
        let rows = job.rows as i64;
        let penalty = job.sampling.repetition_penalty.map(|factor| -> Result<_> {
            let divisor = || Tensor::f_scalar_tensor(factor, (Kind::Float, device.torch()));
            Ok(Penalty {
                factor,
                exact_divisor: on_host.then(divisor).transpose()?,
                seen: seen_tokens_mask(&job.prompt, vocab, device)?.f_repeat([rows, 1])?,
            })
        });
        let offsets = Some(&job.sampling.offsets).filter(|&it| *it != Default::default());
        let offsets = offsets.map(|offsets| Offsets::new(offsets, rows, vocab, device.torch()));
        let draw = draw.map(|draw| -> Result<_> {
            let noise = match on_host {
                true => Noise::drawn_ahead(job.seed, job.rows * vocab)?,
                false => Noise::drawn_on(device, job.seed)?,
            };
            Ok((draw, noise))
        });
        let padding = job.feeds_padding().then(|| -> Result<_> {
            Ok(Padding {
                eos_tokens: device.upload(job.eos_tokens.iter().copied())?,
                pad_token: job.pad_token.into(),
                ended: Tensor::f_zeros([rows, 1], (Kind::Bool, device.torch()))?,
            })
        });
        Ok(Self {
            device,
            model_device,
            penalty: penalty.transpose()?,
            offsets: offsets.transpose()?,
            rules: Rules::of(job, vocab, transformers),
            draw: draw.transpose()?,
            min_tokens_to_keep: job.min_tokens_to_keep() as i64,
            padding: padding.transpose()?,
            length: job.prompt.len(),
        })
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// The logits on the device that chooses tokens. If that is the host, this waits for them.
    pub fn fetch(&self, logits: Tensor) -> Result<Tensor> {
        if logits.device() == self.device.torch() {
            return Ok(logits);
        }
        // A copy that does not block goes to pinned memory, which is the faster.
        let copy = logits.f_to_device_(self.device.torch(), Kind::Float, true, true)?;
        self.model_device.synchronize()?;
        Ok(copy)
    }

    pub fn choose(&mut self, logits: &Tensor) -> Result<NextTokens> {
        let mut scores = self.penalize(logits)?;
        if let Some(offsets) = &self.offsets {
            scores = offsets.apply(&scores)?;
        }
        let scores = self.apply_constraints(scores)?;
        let (mut tokens, is_nan) = match &mut self.draw {
            None => (scores.f_argmax(-1, true)?, None),
            Some((filters, noise)) => draw_one(&noise.next_like(&scores)?, scores, filters)?,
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

    /// If the task samples, returns keys whose top k are a draw without replacement.
    pub fn sampling_keys(&mut self, scores: &Tensor) -> Result<Option<Tensor>> {
        let Some((_, noise)) = &mut self.draw else { return Ok(None) };
        keys(scores, &noise.next_like(scores)?).map(Some)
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
        let Some(Penalty { factor, exact_divisor, seen }) = &self.penalty else {
            return Ok(scores.shallow_clone());
        };
        if scores.device() == tch::Device::Cpu {
            return host::penalize(scores, seen, *factor as f32);
        }
        let divided = match exact_divisor {
            Some(divisor) => scores.f_div(divisor)?,
            None => scores.f_div_scalar(*factor)?,
        };
        let multiplied = scores.f_mul_scalar(*factor)?;
        Ok(multiplied.f_where_self(&scores.f_lt(0)?, &divided)?.f_where_self(seen, scores)?)
    }

    fn apply_constraints(&self, scores: Tensor) -> Result<Tensor> {
        let Some(rules) = &self.rules else { return Ok(scores) };
        let scores = scores.f_internal_to_copy((Kind::Float, self.device.torch()), false)?;
        for (index, mut row) in scores.f_unbind(0)?.into_iter().enumerate() {
            let TokenConstraints { forced, banned, .. } = rules.next(index, self.length);
            if !forced.is_empty() {
                let _ = row.f_fill_(FILTERED)?.f_index_fill_(0, &self.device.upload(forced)?, 0)?;
            }
            let _ = row.f_index_fill_(0, &self.device.upload(banned)?, FILTERED)?;
        }
        Ok(scores)
    }

    pub fn remember(&mut self, tokens: &Tensor) -> Result<()> {
        self.length += 1;
        self.offsets.iter_mut().try_for_each(|offsets| offsets.count(tokens))?;
        if let Some(penalty) = &mut self.penalty {
            let _ = penalty.seen.f_scatter_value_(1, tokens, 1)?;
        }
        if let Some(rules) = self.rules.as_mut().filter(|rules| rules.reads_history()) {
            rules.push(&Vec::<i64>::try_from(tokens.f_view([-1])?)?);
        }
        Ok(())
    }
}

/// Each row's token, and whether its probabilities were not finite, unless they all are.
fn draw_one(
    noise: &Tensor,
    scores: Tensor,
    filters: &SamplingFilters,
) -> Result<(Tensor, Option<Tensor>)> {
    if scores.device() == tch::Device::Cpu
        && let Some(tokens) = host::draw(&scores, filters, noise)?
    {
        return Ok((tokens, None));
    }
    let (best, tokens) = keys(&filter(scores, filters, 1)?, noise)?.f_max_dim(-1, true)?;
    Ok((tokens, Some(best.f_isnan()?)))
}

/// This is `multinomial` spelled out, since its check for NaN is an assert on the card.
fn keys(scores: &Tensor, noise: &Tensor) -> Result<Tensor> {
    Ok(scores.f_softmax(-1, None)?.f_div_(noise)?)
}
