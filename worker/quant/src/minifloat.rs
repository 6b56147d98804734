//! FP8 (e4m3), FP4 (e2m1), and the scales of MX formats (e8m0).

/// The largest finite e4m3.
pub const E4M3_MAX: f32 = 448.0;
const E4M3_NAN: u8 = 0x7f;

/// By code.
pub const E2M1_VALUES: [f32; 16] =
    [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];

#[inline(always)]
pub fn from_e4m3(code: u8) -> f32 {
    let (sign, magnitude) = (u32::from(code & 0x80) << 24, code & 0x7f);
    let value = match magnitude {
        ..8 => f32::from(magnitude) / 512.0,
        E4M3_NAN => f32::NAN,
        _ => f32::from_bits((u32::from(magnitude) << 20) + (120 << 23)),
    };
    f32::from_bits(value.to_bits() | sign)
}

/// Rounds to nearest, ties to even, and saturates.
#[inline(always)]
pub fn to_e4m3(value: f32) -> u8 {
    let (sign, magnitude) = ((value.to_bits() >> 24) as u8 & 0x80, value.abs());
    let bits = magnitude.min(E4M3_MAX).to_bits();
    sign | match magnitude {
        _ if magnitude.is_nan() => E4M3_NAN,
        ..0.015625 => (magnitude * 512.0).round_ties_even() as u8,
        _ => (((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - (120 << 3)) as u8,
    }
}

/// The bits of 2^-127, which is the smallest e8m0, and subnormal in float32.
pub const E8M0_SMALLEST: u32 = 1 << 22;

/// The code 255, which stands for no number, gives infinity.
#[inline(always)]
pub fn from_e8m0(code: u8) -> f32 {
    f32::from_bits((u32::from(code) << 23).max(E8M0_SMALLEST))
}

/// Rounds down to a power of two.
#[inline(always)]
pub fn to_e8m0(value: f32) -> u8 {
    (value.to_bits() >> 23) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_e8m0_is_its_power_of_two() {
        for code in 0..255 {
            assert_eq!(f64::from(from_e8m0(code)), 2f64.powi(i32::from(code) - 127));
            assert_eq!(to_e8m0(from_e8m0(code)), code);
        }
    }

    #[test]
    fn every_code_survives_and_ties_go_to_the_even_one() {
        assert_eq!([0x01, 0x38, 0xfe].map(from_e4m3), [1.0 / 512.0, 1.0, -448.0]);
        assert!((0..=255).all(|code| to_e4m3(from_e4m3(code)) == code));
        for code in 0..0x7e {
            let middle = (from_e4m3(code) + from_e4m3(code + 1)) / 2.0;
            let rounded = [middle.next_down(), middle, middle.next_up()].map(to_e4m3);
            assert_eq!(rounded, [code, code + code % 2, code + 1]);
        }
        assert_eq!([1e9, f32::NEG_INFINITY].map(to_e4m3), [0x7e, 0xfe]);
    }
}
