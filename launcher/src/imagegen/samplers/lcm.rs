//! Latent consistency sampling: each step estimates the image, and adds the next timestep's noise.

use crynux_protocol::diffusion::{Clamp, DenoiseStep, Noise};

use super::noise_schedule::{self, PredictionType};
use super::{Schedule, ScheduleError, SchedulerConfig};

/// The standard deviation of clean latents that the boundary condition assumes.
const SIGMA_DATA: f64 = 0.5;

pub fn schedule(config: &SchedulerConfig, steps: usize) -> Result<Schedule, ScheduleError> {
    let alphas_cumprod = noise_schedule::alphas_cumprod(config)?;
    let prediction = PredictionType::of(config)?;
    let scaling = config.number("timestep_scaling", 10.0)?;
    let limit = match config.threshold()? {
        None if config.flag("clip_sample", false)? => {
            Some(Clamp::Clip(config.positive("clip_sample_range", 1.0)?))
        }
        threshold => threshold,
    };
    let distilled = config.count("original_inference_steps", 1..=alphas_cumprod.len(), 50)?;
    if distilled > alphas_cumprod.len() {
        return Err(ScheduleError::Unsupported(
            "more original_inference_steps than num_train_timesteps",
        ));
    }
    if steps > distilled {
        return Err(ScheduleError::TooManyLcmSteps { steps, distilled });
    }

    let timestep = |index: usize| {
        let skipped = (index as f64 * (distilled as f64 / steps as f64)) as usize;
        (distilled - skipped) * (alphas_cumprod.len() / distilled) - 1
    };
    let alpha_sigma = |index| {
        let alpha_prod = f64::from(alphas_cumprod[timestep(index)]);
        (alpha_prod.sqrt(), (1.0 - alpha_prod).sqrt())
    };
    let step = |index: usize| {
        let (alpha, sigma) = alpha_sigma(index);
        let next = (index + 1 < steps).then(|| alpha_sigma(index + 1));
        let next_alpha = next.map_or(1.0, |(alpha, _)| alpha);
        let time = timestep(index) as f64 * scaling;
        let norm = time.hypot(SIGMA_DATA);
        DenoiseStep {
            timestep: timestep(index) as f64,
            input_scale: 1.0,
            estimate: prediction.image(alpha, sigma),
            limit,
            kept: next_alpha * (SIGMA_DATA / norm).powi(2),
            from_estimates: vec![next_alpha * time / norm],
            noise: next.map(|(_, factor)| Noise { factor, is_float32: false }),
        }
    };
    Ok(Schedule { initial_sigma: 1.0, steps: (0..steps).map(step).collect() })
}
