//! The noise levels that a model was trained on, and ways to pick among them.
//!
//! Tables are rounded to float32 where diffusers' are: near timestep 0, `1 - signal` keeps only
//! four digits, and a more exact table would give another image.

use std::f64::consts::FRAC_PI_2;

use serde_json::Value;

use super::{Method, ScheduleError, Settings};

const MAX_TIMESTEPS: usize = 100_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spacing {
    Even,
    /// Whole strides up from this offset.
    Leading(i64),
    Trailing,
}

/// What the UNet's output stands for.
#[derive(Clone, Copy)]
pub enum Prediction {
    Noise,
    Velocity,
    Image,
}

#[derive(Clone, Copy)]
enum Curve {
    Linear,
    Squared,
    Cosine,
}

impl Spacing {
    pub fn of(settings: &Settings) -> Result<Self, ScheduleError> {
        let leading =
            Self::Leading(settings.get("steps_offset", "whole", Value::as_i64)?.unwrap_or(0));
        let choices =
            [("linspace", Self::Even), ("leading", leading), ("trailing", Self::Trailing)];
        settings.choice("timestep_spacing", &choices)
    }
}

impl Prediction {
    pub fn of(settings: &Settings) -> Result<Self, ScheduleError> {
        let all =
            [("epsilon", Self::Noise), ("v_prediction", Self::Velocity), ("sample", Self::Image)];
        let known = if settings.method == Method::EulerAncestral { &all[..2] } else { &all[..] };
        settings.choice("prediction_type", known)
    }

    /// The factors on `latents = alpha * image + sigma * noise` and on the output that give the image.
    pub fn image(self, alpha: f64, sigma: f64) -> [f64; 2] {
        match self {
            Self::Noise => [1.0 / alpha, -sigma / alpha],
            Self::Velocity => [alpha, -sigma],
            Self::Image => [0.0, 1.0],
        }
    }

    /// And those that give the noise.
    pub fn noise(self, alpha: f64, sigma: f64) -> [f64; 2] {
        match self {
            Self::Noise => [0.0, 1.0],
            Self::Velocity => [sigma, alpha],
            Self::Image => [1.0 / sigma, -alpha / sigma],
        }
    }
}

/// For each timestep, the share of the latents' variance that is the image's.
pub fn signals(settings: &Settings) -> Result<Vec<f32>, ScheduleError> {
    let mut signals = running_product(betas(settings)?.iter().map(|beta| 1.0 - beta));
    if settings.flag("rescale_betas_zero_snr", false)? {
        let (first, last) = (signals[0].sqrt(), signals[signals.len() - 1].sqrt());
        let stretch = |signal: &f32| ((signal.sqrt() - last) * (first / (first - last))).powi(2);
        let stretched: Vec<f32> = signals.iter().map(stretch).collect();
        let before = [1.0].iter().chain(&stretched);
        signals = running_product(stretched.iter().zip(before).map(|(now, before)| now / before));
        if settings.method != Method::Lcm {
            // Keeps the largest sigma finite.
            signals[stretched.len() - 1] = 2_f32.powi(-24);
        }
    }
    Ok(signals)
}

/// For each timestep, the noise's size beside the image's.
pub fn sigmas(settings: &Settings) -> Result<Vec<f64>, ScheduleError> {
    let sigma = |signal: f32| f64::from(((1.0 - signal) / signal).sqrt());
    Ok(signals(settings)?.into_iter().map(sigma).collect())
}

fn betas(settings: &Settings) -> Result<Vec<f32>, ScheduleError> {
    let count = settings.count("num_train_timesteps", 2..=MAX_TIMESTEPS, 1000)?;
    let listed = |value: &Value| -> Option<Vec<f32>> {
        let betas = value.as_array().filter(|betas| betas.len() == count)?;
        betas.iter().map(|beta| Some(beta.as_f64()? as f32)).collect()
    };
    if let Some(betas) = settings.get("trained_betas", "a number for each timestep", listed)? {
        return Ok(betas);
    }

    let mut curves = [
        ("linear", Curve::Linear),
        ("scaled_linear", Curve::Squared),
        ("squaredcos_cap_v2", Curve::Cosine),
    ];
    let mut usual = (0.0001, 0.02);
    if settings.method == Method::Lcm {
        curves.swap(0, 1);
        usual = (0.00085, 0.012);
    }
    let (start, end) =
        (settings.number("beta_start", usual.0)?, settings.number("beta_end", usual.1)?);
    let cosine =
        |index: usize| ((index as f64 / count as f64 + 0.008) / 1.008 * FRAC_PI_2).cos().powi(2);
    Ok(match settings.choice("beta_schedule", &curves)? {
        Curve::Linear => narrow_ramp(start, end, count).collect(),
        Curve::Squared => {
            narrow_ramp(start.sqrt(), end.sqrt(), count).map(|root| root * root).collect()
        }
        Curve::Cosine => {
            (0..count).map(|at| (1.0 - cosine(at + 1) / cosine(at)).min(0.999) as f32).collect()
        }
    })
}

fn narrow_ramp(start: f64, end: f64, count: usize) -> impl Iterator<Item = f32> {
    ramp(start, end, count).map(|value| value as f32)
}

fn running_product(factors: impl Iterator<Item = f32>) -> Vec<f32> {
    let multiply = |product: &mut f64, factor| {
        *product *= f64::from(factor);
        Some(*product as f32)
    };
    factors.scan(1.0, multiply).collect()
}

/// Evenly from `start` to `end`, with numpy's rounding, which decides timesteps that lie halfway.
pub fn ramp(start: f64, end: f64, count: usize) -> impl DoubleEndedIterator<Item = f64> {
    let step = (end - start) / (count as f64 - 1.0);
    (0..count).map(move |index| match index {
        0 => start,
        _ if index + 1 == count => end,
        _ => index as f64 * step + start,
    })
}

/// Timesteps down from `top - 1`. As in numpy, rounding now and then adds one at -1.
pub fn trailing(top: usize, stride: f64) -> Vec<f64> {
    let top = top as f64;
    let step = (top - stride) - top;
    let indices = 0..(top / stride).ceil() as usize;
    indices.map(|index| (top + index as f64 * step).round_ties_even() - 1.0).collect()
}

/// Between timesteps it is interpolated, and beyond them it is the nearest one's.
pub fn sigma_at(sigmas: &[f64], timestep: f64) -> f64 {
    let timestep = timestep.clamp(0.0, (sigmas.len() - 1) as f64);
    let (low, high) = (sigmas[timestep as usize], sigmas[timestep.ceil() as usize]);
    narrow(low + (high - low) * timestep.fract())
}

pub fn narrow(value: f64) -> f64 {
    f64::from(value as f32)
}
