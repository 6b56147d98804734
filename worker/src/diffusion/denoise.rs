//! Denoises one image's latents a step at a time, in float32 whatever the UNet's dtype.

use std::collections::VecDeque;

use crynux_protocol::diffusion::{Clamp, DenoiseStep, ImageJob};
use tch::Tensor;

use crate::error::{Error, Result};

pub struct DenoiseState {
    pub latents: Tensor,
    /// Earlier steps' estimates, the newest first.
    estimates: VecDeque<Tensor>,
    /// The most estimates that any step uses.
    history_length: usize,
    guidance: f64,
}

impl DenoiseState {
    pub fn new(job: &ImageJob, noise: &Tensor) -> Result<Self> {
        Ok(Self {
            latents: noise.f_mul_scalar(job.initial_sigma)?,
            estimates: VecDeque::new(),
            history_length: job
                .steps
                .iter()
                .map(|step| step.from_estimates.len())
                .max()
                .unwrap_or(0),
            guidance: job.guidance,
        })
    }

    /// `predictions` has a row for each prompt, and `noise` is present if the step adds any.
    pub fn advance(
        &mut self,
        step: &DenoiseStep,
        predictions: &Tensor,
        noise: Option<Tensor>,
    ) -> Result<()> {
        let prediction = match &predictions.f_split(1, 0)?[..] {
            [negative, positive] => add(negative, &positive.f_sub(negative)?, self.guidance)?,
            _ => predictions.shallow_clone(),
        };
        let [of_latents, of_prediction] = step.estimate;
        let estimate = add(&self.latents.f_mul_scalar(of_latents)?, &prediction, of_prediction)?;
        self.estimates.push_front(clamped(estimate, step.limit)?);
        self.estimates.truncate(self.history_length);

        let mut next = self.latents.f_mul_scalar(step.kept)?;
        for (age, &factor) in step.from_estimates.iter().enumerate() {
            let estimate = self.estimates.get(age);
            let estimate = estimate.ok_or_else(|| {
                Error::fault("a denoising step uses more estimates than there are")
            })?;
            next = add(&next, estimate, factor)?;
        }
        if let Some((noise, wanted)) = noise.zip(step.noise) {
            next = add(&next, &noise, wanted.factor)?;
        }
        self.latents = next;
        Ok(())
    }
}

fn add(sum: &Tensor, term: &Tensor, factor: f64) -> Result<Tensor> {
    Ok(sum.f_add(&term.f_mul_scalar(factor)?)?)
}

fn clamped(estimate: Tensor, limit: Option<Clamp>) -> Result<Tensor> {
    Ok(match limit {
        None => estimate,
        Some(Clamp::Clip(most)) => estimate.f_clamp(-most, most)?,
        Some(Clamp::Threshold { quantile, most }) => {
            let bound = estimate.f_abs()?.f_quantile_scalar(quantile, None, false, "linear")?;
            let bound = bound.f_clamp(1.0, most)?;
            estimate.f_clamp_tensor(Some(&bound.f_neg()?), Some(&bound))?.f_div(&bound)?
        }
    })
}
