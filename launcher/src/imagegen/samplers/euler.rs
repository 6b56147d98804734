//! Euler ancestral sampling, on latents that are the image plus `sigma` times noise.

use crynux_protocol::diffusion::{DenoiseStep, Noise};

use super::noise_schedule::{self, PredictionType, TimestepSpacing};
use super::{Schedule, ScheduleError, SchedulerConfig};

pub fn schedule(config: &SchedulerConfig, steps: usize) -> Result<Schedule, ScheduleError> {
    let train_sigmas = noise_schedule::sigmas(config)?;
    let prediction = PredictionType::of(config)?;
    let spacing = TimestepSpacing::of(config)?;
    let count = train_sigmas.len();
    let timesteps: Vec<f64> = match spacing {
        TimestepSpacing::Linspace => noise_schedule::linspace(0.0, (count - 1) as f64, steps)
            .rev()
            .map(noise_schedule::round_to_f32)
            .collect(),
        TimestepSpacing::Leading(offset) => {
            (0..steps).rev().map(|index| (index * (count / steps)) as f64 + offset as f64).collect()
        }
        TimestepSpacing::Trailing => noise_schedule::trailing(count, count as f64 / steps as f64),
    };
    let sigmas =
        timesteps.iter().map(|&timestep| noise_schedule::sigma_at(&train_sigmas, timestep));
    let sigmas: Vec<f64> = sigmas.chain([0.0]).collect();

    let step = |(&timestep, pair): (&f64, &[f64])| {
        let (sigma_from, sigma_to) = (pair[0], pair[1]);
        let input_scale = 1.0 / sigma_from.hypot(1.0);
        let [on_input, on_output] = prediction.image(input_scale, sigma_from * input_scale);
        // The step goes down to `sigma_to² / sigma_from`, and fresh noise brings it back up to
        // `sigma_to`.
        let kept = (sigma_to / sigma_from).powi(2);
        DenoiseStep {
            timestep,
            input_scale,
            estimate: [on_input * input_scale, on_output],
            limit: None,
            kept,
            from_estimates: vec![1.0 - kept],
            noise: Some(Noise { factor: sigma_to * (1.0 - kept).sqrt(), is_float32: false }),
        }
    };
    let is_leading = matches!(spacing, TimestepSpacing::Leading(_));
    Ok(Schedule {
        initial_sigma: if is_leading { sigmas[0].hypot(1.0) } else { sigmas[0] },
        steps: timesteps.iter().zip(sigmas.windows(2)).map(step).collect(),
    })
}
