//! A model's training noise schedule (betas, alphas and sigmas), and ways to pick timesteps from
//! it.
//!
//! Tables are rounded to float32 where diffusers' are: near timestep 0, `1 - alphas_cumprod` keeps
//! only four digits, and a more exact table would give another image.

use std::f64::consts::FRAC_PI_2;

use serde_json::Value;

use super::{SamplerKind, ScheduleError, SchedulerConfig};

const MAX_TIMESTEPS: usize = 100_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TimestepSpacing {
    Linspace,
    /// Multiples of a whole step ratio, plus this `steps_offset`.
    Leading(i64),
    Trailing,
}

/// What the UNet predicts.
#[derive(Clone, Copy)]
pub enum PredictionType {
    Epsilon,
    Velocity,
    Sample,
}

#[derive(Clone, Copy)]
enum BetaSchedule {
    Linear,
    ScaledLinear,
    SquaredCos,
}

impl TimestepSpacing {
    pub fn of(config: &SchedulerConfig) -> Result<Self, ScheduleError> {
        let leading =
            Self::Leading(config.get("steps_offset", "whole", Value::as_i64)?.unwrap_or(0));
        let choices =
            [("linspace", Self::Linspace), ("leading", leading), ("trailing", Self::Trailing)];
        config.choice("timestep_spacing", &choices)
    }
}

impl PredictionType {
    pub fn of(config: &SchedulerConfig) -> Result<Self, ScheduleError> {
        let all = [
            ("epsilon", Self::Epsilon),
            ("v_prediction", Self::Velocity),
            ("sample", Self::Sample),
        ];
        let known = if config.method == SamplerKind::EulerAncestral { &all[..2] } else { &all[..] };
        config.choice("prediction_type", known)
    }

    /// The factors on `latents = alpha * image + sigma * noise` and on the output that give the image.
    pub fn image(self, alpha: f64, sigma: f64) -> [f64; 2] {
        match self {
            Self::Epsilon => [1.0 / alpha, -sigma / alpha],
            Self::Velocity => [alpha, -sigma],
            Self::Sample => [0.0, 1.0],
        }
    }

    /// The factors on the latents and on the output that give the noise.
    pub fn noise(self, alpha: f64, sigma: f64) -> [f64; 2] {
        match self {
            Self::Epsilon => [0.0, 1.0],
            Self::Velocity => [sigma, alpha],
            Self::Sample => [1.0 / sigma, -alpha / sigma],
        }
    }
}

/// For each timestep, the share of the latents' variance that is the image's.
pub fn alphas_cumprod(config: &SchedulerConfig) -> Result<Vec<f32>, ScheduleError> {
    let mut alphas_cumprod = cumprod(betas(config)?.iter().map(|beta| 1.0 - beta));
    if config.flag("rescale_betas_zero_snr", false)? {
        let (first, last) =
            (alphas_cumprod[0].sqrt(), alphas_cumprod[alphas_cumprod.len() - 1].sqrt());
        let stretch =
            |alpha_prod: &f32| ((alpha_prod.sqrt() - last) * (first / (first - last))).powi(2);
        let stretched: Vec<f32> = alphas_cumprod.iter().map(stretch).collect();
        let before = [1.0].iter().chain(&stretched);
        alphas_cumprod = cumprod(stretched.iter().zip(before).map(|(now, before)| now / before));
        if config.method != SamplerKind::Lcm {
            // Keeps the largest sigma finite.
            alphas_cumprod[stretched.len() - 1] = 2_f32.powi(-24);
        }
    }
    Ok(alphas_cumprod)
}

/// For each timestep, the ratio of the noise's scale to the image's.
pub fn sigmas(config: &SchedulerConfig) -> Result<Vec<f64>, ScheduleError> {
    let sigma = |alpha_prod: f32| f64::from(((1.0 - alpha_prod) / alpha_prod).sqrt());
    Ok(alphas_cumprod(config)?.into_iter().map(sigma).collect())
}

fn betas(config: &SchedulerConfig) -> Result<Vec<f32>, ScheduleError> {
    let count = config.count("num_train_timesteps", 2..=MAX_TIMESTEPS, 1000)?;
    let listed = |value: &Value| -> Option<Vec<f32>> {
        let betas = value.as_array().filter(|betas| betas.len() == count)?;
        betas.iter().map(|beta| Some(beta.as_f64()? as f32)).collect()
    };
    if let Some(betas) = config.get("trained_betas", "a number for each timestep", listed)? {
        return Ok(betas);
    }

    let mut schedules = [
        ("linear", BetaSchedule::Linear),
        ("scaled_linear", BetaSchedule::ScaledLinear),
        ("squaredcos_cap_v2", BetaSchedule::SquaredCos),
    ];
    let mut default = (0.0001, 0.02);
    if config.method == SamplerKind::Lcm {
        schedules.swap(0, 1);
        default = (0.00085, 0.012);
    }
    let (start, end) =
        (config.number("beta_start", default.0)?, config.number("beta_end", default.1)?);
    let cosine =
        |index: usize| ((index as f64 / count as f64 + 0.008) / 1.008 * FRAC_PI_2).cos().powi(2);
    Ok(match config.choice("beta_schedule", &schedules)? {
        BetaSchedule::Linear => linspace_f32(start, end, count).collect(),
        BetaSchedule::ScaledLinear => {
            linspace_f32(start.sqrt(), end.sqrt(), count).map(|root| root * root).collect()
        }
        BetaSchedule::SquaredCos => {
            (0..count).map(|at| (1.0 - cosine(at + 1) / cosine(at)).min(0.999) as f32).collect()
        }
    })
}

fn linspace_f32(start: f64, end: f64, count: usize) -> impl Iterator<Item = f32> {
    linspace(start, end, count).map(|value| value as f32)
}

fn cumprod(factors: impl Iterator<Item = f32>) -> Vec<f32> {
    let multiply = |product: &mut f64, factor| {
        *product *= f64::from(factor);
        Some(*product as f32)
    };
    factors.scan(1.0, multiply).collect()
}

/// numpy's `linspace`, with its rounding, which decides timesteps that lie halfway.
pub fn linspace(start: f64, end: f64, count: usize) -> impl DoubleEndedIterator<Item = f64> {
    let step = (end - start) / (count as f64 - 1.0);
    (0..count).map(move |index| match index {
        0 => start,
        _ if index + 1 == count => end,
        _ => index as f64 * step + start,
    })
}

/// Timesteps down from `top - 1`. As in numpy, rounding now and then adds one at -1.
pub fn trailing(top: usize, step_ratio: f64) -> Vec<f64> {
    let top = top as f64;
    let step = (top - step_ratio) - top;
    let indices = 0..(top / step_ratio).ceil() as usize;
    indices.map(|index| (top + index as f64 * step).round_ties_even() - 1.0).collect()
}

/// The sigma at a timestep: interpolated between whole timesteps, and clamped at both ends.
pub fn sigma_at(sigmas: &[f64], timestep: f64) -> f64 {
    let timestep = timestep.clamp(0.0, (sigmas.len() - 1) as f64);
    let (low, high) = (sigmas[timestep as usize], sigmas[timestep.ceil() as usize]);
    round_to_f32(low + (high - low) * timestep.fract())
}

pub fn round_to_f32(value: f64) -> f64 {
    f64::from(value as f32)
}
