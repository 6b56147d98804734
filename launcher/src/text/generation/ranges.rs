//! The sampling values that the HTTP APIs and the command line accept. Crynux tasks have the stock
//! worker's limits instead.

use std::ops::RangeInclusive;

/// Below this a division overflows, and a draw would be the likeliest token anyway.
pub const MIN_TEMPERATURE: f64 = 1e-5;

pub const TEMPERATURE: RangeInclusive<f64> = 0.0..=2.0;
pub const TOP_P: RangeInclusive<f64> = 0.0..=1.0;
pub const MIN_P: RangeInclusive<f64> = 0.0..=1.0;
pub const TYPICAL_P: RangeInclusive<f64> = 0.001..=1.0;
pub const REPETITION_PENALTY: RangeInclusive<f64> = 0.01..=100.0;
pub const PRESENCE_PENALTY: RangeInclusive<f64> = -2.0..=2.0;
pub const FREQUENCY_PENALTY: RangeInclusive<f64> = -2.0..=2.0;

/// A `logit_bias` lies between this and its negative, which bans the token.
pub const MAX_BIAS: f32 = 100.0;
pub const MAX_BIASED_TOKENS: usize = 16_384;
