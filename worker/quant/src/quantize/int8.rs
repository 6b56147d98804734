//! Symmetric 8-bit groups, each with a bfloat16 scale.

use super::{LANES, ROUNDER, clamp, lanes, largest_bits, nearest};
use crate::row::Row;

/// How many scales are tried. Neighbours differ by under 1%, but round quite differently.
const CANDIDATES: u32 = 4;
/// From one bfloat16 to the next, in a float32's bits.
const BF16_STEP: u32 = 1 << 16;
/// Within this range every candidate and its reciprocal are normal, and any code's value is finite.
const SCALES: [f32; 2] = [1e-37, 2.5e36];

#[inline(always)]
pub fn quantize(values: &[f32], row: &mut Row) {
    let columns = row.group_columns();
    let groups = values.chunks(columns).zip(row.codes.chunks_mut(columns));
    for ((values, codes), scale) in groups.zip(&mut row.scales) {
        *scale = best_scale(values);
        let inverse = 1.0 / *scale;
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (clamp(value * inverse, -127.0, 127.0) + (ROUNDER + 128.0)).to_bits() as u8;
        }
    }
}

#[inline(always)]
fn best_scale(values: &[f32]) -> f32 {
    let largest = f32::from_bits(largest_bits(values));
    if !largest.is_finite() {
        return f32::NAN;
    }
    // The smallest scale at which the largest value still rounds to 127.
    let least = clamp(largest / 127.49, SCALES[0], SCALES[1]).to_bits().next_multiple_of(BF16_STEP);
    let (mut best, mut least_error) = (0.0, f32::INFINITY);
    for candidate in 0..CANDIDATES {
        let scale = f32::from_bits(least + candidate * BF16_STEP);
        let (inverse, mut squares) = (1.0 / scale, [0.0; LANES]);
        for values in values.as_chunks::<LANES>().0 {
            let errors = lanes(|lane| values[lane] * inverse - nearest(values[lane] * inverse));
            squares = lanes(|lane| squares[lane] + errors[lane] * errors[lane]);
        }
        let step = scale / f32::from_bits(least);
        let error = squares.into_iter().sum::<f32>() * step * step;
        if error < least_error {
            (best, least_error) = (scale, error);
        }
    }
    best
}
