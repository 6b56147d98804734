//! The random numbers of one draw, which has one for each token. They use only operations that
//! IEEE 754 fixes to the bit, so they are the same on every machine.

use std::f64::consts::{LN_2, SQRT_2};

use crynux_protocol::job::Token;

const MANTISSA_BITS: u32 = f64::MANTISSA_DIGITS - 1;

/// A hash of the seed, the row and the position.
#[derive(Clone, Copy)]
pub struct Noise(u64);

impl Noise {
    pub fn new(seed: u64, row: usize, position: usize) -> Self {
        Self([seed, row as u64, position as u64].into_iter().fold(0, mix))
    }

    /// Strictly between 0 and 1. Its 52 bits are more than the 40 of a token's mass, so that even
    /// the rarest token wins as often as it should.
    #[inline(always)]
    pub fn uniform(self, token: Token) -> f64 {
        let steps = (mix(self.0, token.into()) >> (u64::BITS - MANTISSA_BITS)) as i64;
        (steps as f64 + 0.5) * f64::EPSILON
    }
}

/// A round of SplitMix64.
#[inline(always)]
fn mix(state: u64, word: u64) -> u64 {
    let bits = state.wrapping_add(word.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// `-ln(1 - uniform)`, which is exponentially distributed. The subtraction is exact.
pub fn exponential(uniform: f64) -> f64 {
    // 1 - uniform is a power of two times `rest`, which is within a factor of √2 of 1.
    let halvings = 1023 - (((1.0 - uniform) * SQRT_2).to_bits() >> MANTISSA_BITS);
    let rest = (1.0 - uniform) * (1u64 << halvings) as f64;
    // Its logarithm is twice the inverse hyperbolic tangent of this.
    let x = (rest - 1.0) / (rest + 1.0);
    let series = (0..11).rev().fold(0.0, |sum, term| sum * x * x + 1.0 / f64::from(2 * term + 1));
    halvings as f64 * LN_2 - 2.0 * x * series
}
