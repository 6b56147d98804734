//! RoPE's inverse frequencies. They are computed on the CPU, in float32 and in the order of
//! transformers, since every rounding here reaches the logits.

use std::f64::consts::TAU;

use crynux_protocol::description::{Rope, RopeScaling};
use tch::{Device, Kind, Tensor};

use crate::error::Result;

pub struct RopeFrequencies {
    /// Radians per position, for each pair of the dimensions that rotate.
    pub inv_freq: Tensor,
    /// The factor on cosines and sines.
    pub mscale: f64,
}

const FLOAT: (Kind, Device) = (Kind::Float, Device::Cpu);

impl RopeFrequencies {
    /// Chooses LongRoPE's long factors if the job's `uses_long_rope` says so.
    pub fn new(rope: &Rope, uses_long_rope: bool, device: Device) -> Result<Self> {
        let dimensions = rope.dimensions;
        let periods_on = |device, end: usize| {
            let pairs = Tensor::f_arange_start_step(0, end as i64, 2, (Kind::Float, device))?;
            Tensor::f_pow_scalar(rope.theta, &pairs.f_div_scalar(dimensions as i64)?)
        };
        let periods = periods_on(Device::Cpu, dimensions)?;
        let plain = periods.f_reciprocal()?;
        let mut mscale = 1.0;
        let inv_freq = match rope.scaling {
            RopeScaling::None => plain,
            RopeScaling::Linear { factor } => plain.f_div_scalar(factor)?,
            RopeScaling::Proportional { factor, pairs } => {
                // libtorch's last bit depends on how many powers it takes at once.
                let turning = periods_on(Device::Cpu, 2 * pairs)?.f_reciprocal()?;
                let still = (dimensions / 2 - pairs) as i64;
                turning.f_constant_pad_nd([0, still])?.f_div_scalar(factor)?
            }
            RopeScaling::Llama3 {
                factor,
                low_freq_factor,
                high_freq_factor,
                original_positions,
            } => llama3(
                &plain,
                factor,
                low_freq_factor,
                high_freq_factor,
                original_positions as f64,
            )?,
            RopeScaling::Long { ref short, ref long, attention_factor, .. } => {
                mscale = attention_factor;
                // transformers computes the long ones during a pass, and so on the device.
                let (factors, factors_device) =
                    if uses_long_rope { (long, device) } else { (short, Device::Cpu) };
                let factors =
                    Tensor::f_from_slice(factors)?.f_to_kind(Kind::Float)?.f_to(factors_device)?;
                factors.f_mul(&periods_on(factors_device, dimensions)?)?.f_reciprocal()?
            }
            RopeScaling::Yarn {
                factor,
                attention_factor,
                beta_fast,
                beta_slow,
                truncate,
                original_positions,
            } => {
                mscale = attention_factor;
                // The pair that turns so many times over the original context.
                let pair = |turns: f64| {
                    dimensions as f64 * (original_positions as f64 / (turns * TAU)).ln()
                        / (2.0 * rope.theta.ln())
                };
                let (mut first, mut last) = (pair(beta_fast), pair(beta_slow));
                if truncate {
                    (first, last) = (first.floor(), last.ceil());
                }
                let stretched = periods.f_mul_scalar(factor)?.f_reciprocal()?;
                yarn(&plain, &stretched, first.max(0.0), last.min(dimensions as f64 - 1.0))?
            }
        };
        Ok(Self { inv_freq: inv_freq.f_to(device)?, mscale })
    }
}

/// Long waves are stretched, short ones are kept, and those between are blended.
fn llama3(plain: &Tensor, factor: f64, low: f64, high: f64, original: f64) -> Result<Tensor> {
    // Python divides a number by a tensor through the reciprocal.
    let wavelength = plain.f_reciprocal()?.f_mul_scalar(TAU)?;
    let turns = wavelength.f_reciprocal()?.f_mul_scalar(original)?;
    let kept = turns.f_sub_scalar(low)?.f_div_scalar(high - low)?;
    let blended =
        one_minus(&kept)?.f_mul(plain)?.f_div_scalar(factor)?.f_add(&kept.f_mul(plain)?)?;
    let shorter = plain.f_where_self(&wavelength.f_lt(original / high)?, &blended)?;
    Ok(plain.f_div_scalar(factor)?.f_where_self(&wavelength.f_gt(original / low)?, &shorter)?)
}

/// Pairs before `first` are kept, those after `last` are stretched, and a ramp joins them.
fn yarn(plain: &Tensor, stretched: &Tensor, first: f64, last: f64) -> Result<Tensor> {
    let last = if last == first { last + 0.001 } else { last };
    let pairs = Tensor::f_arange(plain.numel() as i64, FLOAT)?;
    let ramp = pairs.f_sub_scalar(first)?.f_div_scalar(last - first)?.f_clamp(0, 1)?;
    let kept = one_minus(&ramp)?;
    Ok(stretched.f_mul(&one_minus(&kept)?)?.f_add(&plain.f_mul(&kept)?)?)
}

fn one_minus(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_rsub_scalar(1)?)
}
