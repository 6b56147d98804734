//! Functions of float32 rows. None calls the C library, whose bits vary between machines, and
//! none branches on a value, so the compiler vectorises them.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use crynux_protocol::description::{Activation, Norm, NormKind};

use super::simd::{LANES, total};

/// Within two units in the last place, but 0 below -87 and infinite above 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest whole number in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // The first part is so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    const TAYLOR: [f32; 8] =
        [1.0, 1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];

    let within = x.clamp(-87.0, 88.0);
    let shifted = within * LOG2_E + ROUNDER;
    let doublings = shifted - ROUNDER;
    let rest = within - doublings * LN_2[0] - doublings * LN_2[1];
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
        value = value * x + coefficients[power];
    }
    value
}

/// The normal distribution function, by Abramowitz and Stegun's 7.1.26.
#[inline(always)]
fn normal_below(x: f32) -> f32 {
    const FIT: [f32; 5] = [0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152_1, 1.061_405_4];
    let z = x.abs() * FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.327_591_1 * z);
    let tail = 0.5 * t * polynomial(FIT, t) * exp(-z * z);
    if x < 0.0 { tail } else { 1.0 - tail }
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
                *x *= normal_below(*x);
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
    }
}

/// Folds value `i` into lane `i % LANES`.
#[inline(always)]
fn fold_lanes(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for vector in vectors {
        for lane in 0..LANES {
            lanes[lane] = fold(lanes[lane], vector[lane]);
        }
    }
    for (lane, &value) in lanes.iter_mut().zip(rest) {
        *lane = fold(*lane, value);
    }
    lanes
}

/// Passes over NaN.
#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    fold_lanes(values, f32::NEG_INFINITY, larger).into_iter().fold(f32::NEG_INFINITY, larger)
}

#[inline(always)]
pub fn has_nan(values: &[f32]) -> bool {
    let mut found = false;
    for value in values {
        found |= value.is_nan();
    }
    found
}

#[inline(always)]
fn sum(values: &[f32]) -> f32 {
    total(fold_lanes(values, 0.0, |sum, value| sum + value))
}

/// A softmax but for its division. Returns the divisor.
#[inline(always)]
pub fn exponentiate(scores: &mut [f32]) -> f32 {
    let largest = largest(scores);
    for score in &mut *scores {
        *score = exp(*score - largest);
    }
    sum(scores)
}

#[inline(always)]
pub fn normalize(norm: Norm, scale: &[f32], values: &mut [f32]) {
    let count = values.len() as f32;
    if norm.kind == NormKind::Layer {
        let mean = sum(values) / count;
        for value in &mut *values {
            *value -= mean;
        }
    }
    let squares = total(fold_lanes(values, 0.0, |sum, value| sum + value * value));
    let factor = 1.0 / (squares / count + norm.epsilon as f32).sqrt();
    for (value, scale) in values.iter_mut().zip(scale) {
        *value = *value * factor * scale;
    }
}

/// Turns each value of a head's first half with its partner in the second. `turn` has the
/// cosines and then the sines.
#[inline(always)]
pub fn rotate(turn: &[f32], head: &mut [f32]) {
    let (cosines, sines) = turn.split_at(turn.len() / 2);
    let (first, second) = head.split_at_mut(cosines.len());
    for ((x, y), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
}
