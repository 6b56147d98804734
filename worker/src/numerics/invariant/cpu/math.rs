//! Functions of float32 rows. They use only operations that IEEE 754 fixes to the bit, and do not
//! branch on a value, so the compiler vectorises them.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use crynux_protocol::description::{Activation, Norm, NormKind};

use super::element::padded;
use super::simd::{Simd, total};

/// Accurate to two ULPs, but 0 below -87 and infinite above 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // The first part is so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    const TAYLOR: [f32; 8] =
        [1.0, 1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];

    let within = x.clamp(-87.0, 88.0);
    let shifted = within.mul_add(LOG2_E, ROUNDER);
    let doublings = shifted - ROUNDER;
    let rest = doublings.mul_add(-LN_2[1], doublings.mul_add(-LN_2[0], within));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    let value = polynomial(TAYLOR, rest) * power;
    let value = if x < -87.0 { 0.0 } else { value };
    if x > 88.0 { f32::INFINITY } else { value }
}

/// The coefficients start with the constant.
#[inline(always)]
fn polynomial<const N: usize>(coefficients: [f32; N], x: f32) -> f32 {
    let mut value = coefficients[N - 1];
    for power in (0..N - 1).rev() {
        value = value.mul_add(x, coefficients[power]);
    }
    value
}

/// The normal distribution function, by Abramowitz and Stegun's 7.1.26.
#[inline(always)]
fn normal_cdf(x: f32) -> f32 {
    const FIT: [f32; 5] = [0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152_1, 1.061_405_4];
    let z = x.abs() * FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.327_591_1 * z);
    let tail = 0.5 * t * polynomial(FIT, t) * exp(-z * z);
    if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// The one function here that calls the maths library, in float64, and is not for whole rows.
pub fn softplus(x: f32) -> f32 {
    let x = f64::from(x);
    (x.max(0.0) + (-x.abs()).exp().ln_1p()) as f32
}

#[inline(always)]
pub fn add_scaled(factor: f32, values: &[f32], sums: &mut [f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum = factor.mul_add(*value, *sum);
    }
}

#[inline(always)]
pub fn activate(activation: Activation, values: &mut [f32]) {
    match activation {
        Activation::Silu => {
            for x in values {
                *x /= 1.0 + exp(-*x);
            }
        }
        Activation::Gelu => {
            for x in values {
                *x *= normal_cdf(*x);
            }
        }
        // (1 + tanh u) / 2 is the logistic function of 2u.
        Activation::GeluNew | Activation::GeluTanh => {
            for x in values {
                let u = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (*x + 0.044715 * *x * *x * *x);
                *x /= 1.0 + exp(-2.0 * u);
            }
        }
        Activation::Relu => {
            for x in values {
                *x = if *x < 0.0 { 0.0 } else { *x };
            }
        }
        Activation::ClampedSwiglu { alpha, limit } => {
            for x in values {
                let gate = x.clamp(f32::NEG_INFINITY, limit as f32);
                *x = gate * sigmoid(alpha as f32 * gate);
            }
        }
    }
}

/// The activation of `gates`, times the second projection of a gated MLP.
#[inline(always)]
pub fn gate(activation: Activation, gates: &mut [f32], ups: &mut [f32]) {
    activate(activation, gates);
    if let Activation::ClampedSwiglu { limit, .. } = activation {
        for up in &mut *ups {
            *up = up.clamp(-limit as f32, limit as f32) + 1.0;
        }
    }
    for (gate, up) in gates.iter_mut().zip(ups) {
        *gate *= *up;
    }
}

/// `cap × tanh(x / cap)`
#[inline(always)]
pub fn soft_cap(cap: f32, values: &mut [f32]) {
    for x in values {
        *x = cap * (2.0 * sigmoid(2.0 * *x / cap) - 1.0);
    }
}

/// The largest value, ignoring NaN.
#[inline(always)]
pub fn largest<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let (vectors, rest) = values.as_chunks();
    let mut lanes = simd.splat(f32::NEG_INFINITY);
    for vector in vectors {
        lanes = simd.max(simd.load_f32(vector), lanes);
    }
    let larger = |best: f32, &value: &f32| if value > best { value } else { best };
    rest.iter().fold(simd.to_f32(lanes).iter().fold(f32::NEG_INFINITY, larger), larger)
}

#[inline(always)]
pub fn has_nan(values: &[f32]) -> bool {
    let mut found = false;
    for value in values {
        found |= value.is_nan();
    }
    found
}

/// The sum of the values or of their squares. Value `i` goes to lane `i % LANES`.
#[inline(always)]
fn sum<S: Simd, const OF_SQUARES: bool>(simd: S, values: &[f32]) -> f32 {
    let (vectors, rest) = values.as_chunks();
    let mut lanes = simd.splat(0.0);
    for vector in vectors.iter().chain([&padded(rest)]) {
        let vector = simd.load_f32(vector);
        lanes =
            if OF_SQUARES { simd.mul_add(vector, vector, lanes) } else { simd.add(vector, lanes) };
    }
    total(simd.to_f32(lanes))
}

/// A softmax without its division. Returns the largest score and the divisor.
#[inline(always)]
pub fn unnormalized_softmax<S: Simd>(simd: S, scores: &mut [f32]) -> (f32, f32) {
    // This stays finite, so that scores which are all masked become zeros.
    let largest = largest(simd, scores).max(f32::MIN);
    for score in &mut *scores {
        *score = exp(*score - largest);
    }
    (largest, sum::<S, false>(simd, scores))
}

#[inline(always)]
pub fn normalize<S: Simd>(simd: S, norm: Norm, scale: &[f32], values: &mut [f32]) {
    let count = values.len() as f32;
    if norm.kind == NormKind::Layer {
        let mean = sum::<S, false>(simd, values) / count;
        for value in &mut *values {
            *value -= mean;
        }
    }
    let squares = sum::<S, true>(simd, values);
    let factor = 1.0 / (squares / count + norm.epsilon as f32).sqrt();
    for (value, scale) in values.iter_mut().zip(scale) {
        *value = *value * factor * scale;
    }
}

#[inline(always)]
pub fn l2_normalize<S: Simd>(simd: S, epsilon: f32, values: &mut [f32]) {
    let factor = 1.0 / (sum::<S, true>(simd, values) + epsilon).sqrt();
    for value in values {
        *value *= factor;
    }
}

/// Rotates the first `cos_sin.len()` values of a head, pairing each in the first half with its
/// partner in the second. `cos_sin` has the cosines and then the sines.
#[inline(always)]
pub fn apply_rope(cos_sin: &[f32], head: &mut [f32]) {
    let (cosines, sines) = cos_sin.split_at(cos_sin.len() / 2);
    let (first, second) = head.split_at_mut(cosines.len());
    for ((x, y), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
}
