//! The codes and scales of [the FP8 cache](super::super::fp8_cache).

use std::slice::ChunksMut;

use crynux_quant::minifloat::to_e4m3;
use half::f16;
use tch::Kind;

use super::super::fp8_cache::EXPONENTS;
use super::element::Element;
use super::simd::{LANES, Simd};

const MANTISSA_BITS: u32 = 23;
const NOT_FINITE: u32 = 255;

/// An e4m3 code, which stands for 1/256 of its usual value.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Fp8(u8);

// SAFETY: any byte is a code.
unsafe impl Element for Fp8 {
    const KIND: Kind = Kind::Uint8;

    #[inline(always)]
    fn load<S: Simd>(simd: S, codes: &[Self; LANES]) -> S::Vector {
        let mut halves = [f16::ZERO; LANES];
        for (half, code) in halves.iter_mut().zip(codes) {
            *half = f16::from_bits((i16::from(code.0 as i8) << 7) as u16 & 0xbf80);
        }
        simd.load_f16(&halves)
    }

    #[inline(always)]
    fn round<S: Simd>(_: S, values: &[f32; LANES]) -> [Self; LANES] {
        let mut codes = [Self(0); LANES];
        for (code, value) in codes.iter_mut().zip(values) {
            code.0 = to_e4m3(value * 256.0);
        }
        codes
    }
}

#[inline(always)]
fn scale(exponent: u8) -> f32 {
    f32::from_bits(u32::from(exponent) << MANTISSA_BITS)
}

/// Divides a head by its scale, and returns the scale's exponent. The scale is infinite if any value
/// is not finite, so that the fault reaches the logits.
#[inline(always)]
pub fn divide_by_scale(head: &mut [f32]) -> u8 {
    let largest = head.iter().map(|value| value.abs().to_bits()).fold(0, Ord::max);
    let exponent = match largest >> MANTISSA_BITS {
        NOT_FINITE => NOT_FINITE,
        own => (own + 1).clamp(*EXPONENTS.start(), *EXPONENTS.end()),
    } as u8;
    let factor = scale(exponent).recip();
    for value in head {
        *value *= factor;
    }
    exponent
}

/// Multiplies a value for each position by that position's scale, in each of `rows`.
pub fn multiply_by_scales<S: Simd>(simd: S, rows: ChunksMut<f32>, exponents: &[u8]) {
    simd.vectorize(
        #[inline(always)]
        || {
            for row in rows {
                for (value, &exponent) in row.iter_mut().zip(exponents) {
                    *value *= scale(exponent);
                }
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use crynux_quant::minifloat::from_e4m3;

    use super::super::simd::Portable;
    use super::*;

    #[test]
    fn a_head_is_stored_as_e4m3_times_a_power_of_two() {
        for code in (0..=255).filter(|code| code & 0x7f != 0x7f) {
            let loaded = Fp8::load(Portable, &[Fp8(code); LANES]);
            assert_eq!(loaded[0].to_bits(), (from_e4m3(code) / 256.0).to_bits());
        }
        for (largest, expected_scale, stored) in [
            (-300.0, 512.0, -288.0),
            (4.0, 8.0, 4.0),
            (0.0, 1.0 / 16384.0, 0.0),
            (1e9, 32768.0, 57344.0),
        ] {
            let mut head = [largest; LANES];
            let scale = scale(divide_by_scale(&mut head));
            let loaded = Fp8::load(Portable, &Fp8::round(Portable, &head));
            assert_eq!((scale, loaded[0] * scale), (expected_scale, stored));
        }
    }
}
