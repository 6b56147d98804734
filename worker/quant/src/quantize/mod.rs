//! Quantises 16-bit weights as they load, searching each group for the scale with the least
//! squared error.
//!
//! A row's result depends on that row alone. The arithmetic is plain IEEE 754 in a fixed order, so
//! it is the same in every instruction set.

mod int4;
mod int8;
#[cfg(test)]
mod tests;

use crynux_protocol::description::Offset;

use crate::row::Row;

/// How many values are computed side by side.
const LANES: usize = 8;
/// Adding this leaves the nearest integer in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32;

type Lanes = [f32; LANES];

/// Fills `row`, whose format is one of `Quantize::format`'s. A value that is not finite turns the
/// weights that share its scale into NaN, and one beyond the format's range saturates.
pub fn quantize(values: &[f32], row: &mut Row) {
    #[target_feature(enable = "avx2")]
    fn vectorized(values: &[f32], row: &mut Row) {
        portable(values, row);
    }
    match is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        true => unsafe { vectorized(values, row) },
        false => portable(values, row),
    }
}

#[inline(always)]
fn portable(values: &[f32], row: &mut Row) {
    match row.format.offset() {
        Offset::None => int8::quantize(values, row),
        Offset::Minimum | Offset::ZeroPoint => int4::quantize(values, row),
    }
}

#[inline(always)]
fn lanes(value: impl Fn(usize) -> f32) -> Lanes {
    let mut lanes = [0.0; LANES];
    for (lane, own) in lanes.iter_mut().enumerate() {
        *own = value(lane);
    }
    lanes
}

/// For magnitudes below 2²².
#[inline(always)]
fn nearest(value: f32) -> f32 {
    value + ROUNDER - ROUNDER
}

/// `low` for NaN. Unlike `f32::clamp`, this is two instructions.
#[inline(always)]
fn clamp(value: f32, low: f32, high: f32) -> f32 {
    let value = if value > low { value } else { low };
    if value < high { value } else { high }
}

/// The bits of the largest magnitude, which are infinity's or more unless all values are finite.
#[inline(always)]
fn largest_bits(values: &[f32]) -> u32 {
    values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max)
}
