//! Latent consistency sampling: each step estimates the image, and noises it to the next level.

use crynux_protocol::diffusion::{Clamp, DenoiseStep, Noise};

use super::noise_schedule::{self, Prediction};
use super::{Schedule, ScheduleError, Settings};

/// The deviation of clean latents that the boundary condition assumes.
const SIGMA_DATA: f64 = 0.5;

pub fn schedule(settings: &Settings, steps: usize) -> Result<Schedule, ScheduleError> {
    let signals = noise_schedule::signals(settings)?;
    let prediction = Prediction::of(settings)?;
    let scaling = settings.number("timestep_scaling", 10.0)?;
    let limit = match settings.threshold()? {
        None if settings.flag("clip_sample", false)? => {
            Some(Clamp::Clip(settings.positive("clip_sample_range", 1.0)?))
        }
        threshold => threshold,
    };
    let distilled = settings.count("original_inference_steps", 1..=signals.len(), 50)?;
    if distilled > signals.len() {
        return Err(ScheduleError::Unsupported(
            "more original_inference_steps than num_train_timesteps",
        ));
    }
    if steps > distilled {
        return Err(ScheduleError::PastDistilled { steps, distilled });
    }

    let timestep = |index: usize| {
        let skipped = (index as f64 * (distilled as f64 / steps as f64)) as usize;
        (distilled - skipped) * (signals.len() / distilled) - 1
    };
    let level = |index| {
        let signal = f64::from(signals[timestep(index)]);
        (signal.sqrt(), (1.0 - signal).sqrt())
    };
    let stride = |index: usize| {
        let (alpha, sigma) = level(index);
        let next = (index + 1 < steps).then(|| level(index + 1));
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
    Ok(Schedule { initial_sigma: 1.0, strides: (0..steps).map(stride).collect() })
}
