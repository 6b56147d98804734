//! Random rows, for benchmarks and tests.

use crynux_protocol::description::{Codes, DType, Format, Offset, RowFactor, Scale};
use half::{bf16, f16};

use crate::minifloat::{from_e4m3, from_e8m0, to_e4m3, to_e8m0};
use crate::row::Row;

/// The standard deviation that the weights have, roughly.
const SPREAD: f32 = 0.02;

/// One format of each kind that the kernels treat apart.
pub const SAMPLE_FORMATS: [Format; 19] = {
    const fn integer(bits: u8, columns: usize, scale: Scale, offset: Offset) -> Format {
        Format::grouped(Codes::Integer { bits }, columns, scale, offset)
    }
    let [f32, f16, bf16] =
        [Scale::Float(DType::Float32), Scale::Float(DType::Float16), Scale::Float(DType::BFloat16)];
    let nvfp4 = Format::grouped(Codes::E2m1, 16, Scale::E4m3, Offset::None);
    [
        integer(4, 128, f16, Offset::ZeroPoint),
        integer(4, 32, f16, Offset::None),
        integer(4, 32, Scale::Nested, Offset::Minimum),
        integer(4, 16, bf16, Offset::ZeroPoint),
        integer(2, 16, Scale::NestedNibble, Offset::Minimum),
        integer(3, 16, Scale::Nested, Offset::None),
        integer(5, 32, f16, Offset::Minimum),
        integer(6, 16, Scale::Nested, Offset::None),
        integer(8, 32, f16, Offset::None),
        integer(8, 64, f32, Offset::ZeroPoint),
        Format::per_row(Codes::Integer { bits: 8 }),
        Format::per_row(Codes::Integer { bits: 4 }),
        Format::per_row(Codes::E4m3),
        Format::grouped(Codes::E4m3, 128, bf16, Offset::None),
        Format { row_factor: Some(RowFactor::Multiplies), ..nvfp4 },
        Format { row_factor: Some(RowFactor::Divides), ..nvfp4 },
        Format::grouped(Codes::Iq4, 32, f16, Offset::None),
        Format::grouped(Codes::Iq4, 32, Scale::Nested, Offset::None),
        Format::MXFP4,
    ]
};

/// Fills `row` with values that depend on `seed` alone.
pub fn fill(row: &mut Row, seed: u64) {
    let (format, mut random) = (row.format, SplitMix(seed));
    let (codes, bits) = (format.codes, format.codes.bits());
    for chunk in row.codes.chunks_mut(8) {
        for (code, byte) in chunk.iter_mut().zip(random.next().to_le_bytes()) {
            let is_nan = codes == Codes::E4m3 && byte & 0x7f == 0x7f;
            *code = (byte - u8::from(is_nan)) >> (8 - bits);
        }
    }
    let middle = (1 << (bits - 1)) as f32;
    let step = SPREAD
        / match codes {
            Codes::Integer { .. } => middle / 2.0,
            Codes::E4m3 | Codes::Iq4 => 80.0,
            Codes::E2m1 => 3.0,
        };
    // The integer or FP8 part of a scale is about this large, and something else makes it small.
    let inner = match format.groups.map(|groups| groups.scale) {
        Some(Scale::Float(_)) => step,
        // Rounding down gives the powers of two on either side of the step.
        Some(Scale::E8m0) => 1.25 * step,
        Some(Scale::Nested) => 48.0,
        Some(Scale::NestedNibble | Scale::E4m3) => 10.0,
        None => 1.0,
    };
    for (group, scale) in row.scales.iter_mut().enumerate() {
        let stored = |value: f32| match format.groups.map(|groups| groups.scale) {
            Some(Scale::Float(DType::Float16)) => f16::from_f32(value).to_f32(),
            Some(Scale::Float(DType::BFloat16)) => bf16::from_f32(value).to_f32(),
            Some(Scale::Float(DType::Float32)) | None => value,
            Some(Scale::E8m0) => from_e8m0(to_e8m0(value)),
            Some(Scale::E4m3) => from_e4m3(to_e4m3(value)),
            Some(Scale::Nested | Scale::NestedNibble) => value.round(),
        };
        *scale = stored(inner * random.near_one());
        match format.offset() {
            Offset::None => {}
            Offset::ZeroPoint => row.offsets[group] = middle - (random.next() % 2) as f32,
            Offset::Minimum if format.is_nested() => {
                row.offsets[group] = stored(inner * random.near_one());
            }
            Offset::Minimum => row.offsets[group] = stored(-*scale * (middle - 0.5)),
        }
    }
    for [of_scales, of_minimums] in &mut row.multipliers {
        *of_scales = f16::from_f32(step / inner * random.near_one());
        if format.offset() == Offset::Minimum {
            *of_minimums = f16::from_f32(-of_scales.to_f32() * (middle - 0.5));
        }
    }
    row.factor = match format.row_factor {
        None => 1.0,
        Some(RowFactor::Multiplies) => step / inner * random.near_one(),
        Some(RowFactor::Divides) => inner / step * random.near_one(),
    };
}

struct SplitMix(u64);

impl SplitMix {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// From 0.75 to 1.25.
    fn near_one(&mut self) -> f32 {
        0.75 + (self.next() >> 48) as f32 / (1 << 17) as f32
    }
}
