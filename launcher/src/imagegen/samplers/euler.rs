//! Euler's method with ancestral sampling, on latents that are the image plus `sigma` times noise.

use crynux_protocol::diffusion::{DenoiseStep, Noise};

use super::noise_schedule::{self, Prediction, Spacing};
use super::{Schedule, ScheduleError, Settings};

pub fn schedule(settings: &Settings, steps: usize) -> Result<Schedule, ScheduleError> {
    let trained = noise_schedule::sigmas(settings)?;
    let prediction = Prediction::of(settings)?;
    let spacing = Spacing::of(settings)?;
    let count = trained.len();
    let timesteps: Vec<f64> = match spacing {
        Spacing::Even => noise_schedule::ramp(0.0, (count - 1) as f64, steps)
            .rev()
            .map(noise_schedule::narrow)
            .collect(),
        Spacing::Leading(offset) => {
            (0..steps).rev().map(|index| (index * (count / steps)) as f64 + offset as f64).collect()
        }
        Spacing::Trailing => noise_schedule::trailing(count, count as f64 / steps as f64),
    };
    let sigmas = timesteps.iter().map(|&timestep| noise_schedule::sigma_at(&trained, timestep));
    let sigmas: Vec<f64> = sigmas.chain([0.0]).collect();

    let stride = |(&timestep, pair): (&f64, &[f64])| {
        let (from, to) = (pair[0], pair[1]);
        let input_scale = 1.0 / from.hypot(1.0);
        let [on_input, on_output] = prediction.image(input_scale, from * input_scale);
        // The step goes down to `to² / from`, and fresh noise brings it back up to `to`.
        let kept = (to / from).powi(2);
        DenoiseStep {
            timestep,
            input_scale,
            estimate: [on_input * input_scale, on_output],
            limit: None,
            kept,
            from_estimates: vec![1.0 - kept],
            noise: Some(Noise { factor: to * (1.0 - kept).sqrt(), is_float32: false }),
        }
    };
    let is_leading = matches!(spacing, Spacing::Leading(_));
    Ok(Schedule {
        initial_sigma: if is_leading { sigmas[0].hypot(1.0) } else { sigmas[0] },
        strides: timesteps.iter().zip(sigmas.windows(2)).map(stride).collect(),
    })
}
