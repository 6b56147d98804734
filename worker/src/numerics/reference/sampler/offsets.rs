//! OpenAI's penalties and biases, and a grammar's masks. transformers has none of them, so a job
//! that it could run never comes here.

use crynux_protocol::job::LogitOffsets;
use crynux_protocol::mask::TokenMask;
use tch::{Device, Kind, Tensor};

use super::FILTERED;
use crate::error::Result;

pub struct Offsets {
    presence_penalty: f64,
    frequency_penalty: f64,
    /// How often each row has generated each token, as `[rows, vocab]`.
    counts: Tensor,
    /// `[vocab]`
    bias: Tensor,
}

impl Offsets {
    pub fn new(offsets: &LogitOffsets, rows: i64, vocab: usize, device: Device) -> Result<Self> {
        let mut bias = vec![0.0; vocab];
        offsets.bias.iter().for_each(|&(token, value)| bias[token as usize] = value);
        Ok(Self {
            presence_penalty: offsets.presence_penalty.into(),
            frequency_penalty: offsets.frequency_penalty.into(),
            counts: Tensor::f_zeros([rows, vocab as i64], (Kind::Float, device))?,
            bias: Tensor::f_from_slice(&bias)?.f_to(device)?,
        })
    }

    pub fn apply(&self, scores: &Tensor) -> Result<Tensor> {
        let presence = self.counts.f_sign()?.f_mul_scalar(self.presence_penalty)?;
        let penalties = self.counts.f_mul_scalar(self.frequency_penalty)?.f_add(&presence)?;
        Ok(scores.f_sub(&penalties)?.f_add(&self.bias)?)
    }

    /// `tokens` is `[rows, 1]`.
    pub fn count(&mut self, tokens: &Tensor) -> Result<()> {
        let counted = self.counts.f_gather(1, tokens, false)?.f_add_scalar(1)?;
        Ok(self.counts.f_scatter_(1, tokens, &counted).map(drop)?)
    }
}

/// Removes the tokens that each row's mask does not allow.
pub fn apply_masks(scores: &Tensor, masks: &[TokenMask]) -> Result<Tensor> {
    let (rows, vocab) = scores.size2()?;
    let allowed = masks.iter().flat_map(|mask| mask.flags(vocab as usize));
    let removed = Tensor::f_from_slice(&Vec::from_iter(allowed.map(|is_allowed| !is_allowed)))?;
    Ok(scores.f_masked_fill(&removed.f_view([rows, vocab])?.f_to(scores.device())?, FILTERED)?)
}
