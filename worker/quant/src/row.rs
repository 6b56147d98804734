//! One row of a quantised matrix, unpacked, and the definition of its values.

use crynux_protocol::description::{Codes, Format, Offset, RowFactor};
use half::f16;

use crate::minifloat::{E2M1_VALUES, from_e4m3};

/// By code.
pub const IQ4_VALUES: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Each number must be one that the format stores exactly. What the format lacks is empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub format: Format,
    /// One for each column.
    pub codes: Vec<u8>,
    /// One for each group. A nested scale is the integer alone.
    pub scales: Vec<f32>,
    /// Each group's zero point or minimum. A nested minimum is the integer alone.
    pub offsets: Vec<f32>,
    /// For each block, what its nested scales are multiplied by, and what its minimums are.
    pub multipliers: Vec<[f16; 2]>,
    pub factor: f32,
}

impl Row {
    /// A row of zeros.
    pub fn new(format: Format, depth: usize) -> Self {
        let groups = format.groups.map_or(0, |groups| depth.div_ceil(groups.columns));
        let blocks = depth.div_ceil(format.layout(depth).columns);
        Self {
            format,
            codes: vec![0; depth],
            scales: vec![0.0; groups],
            offsets: vec![0.0; if format.offset() == Offset::None { 0 } else { groups }],
            multipliers: vec![[f16::ZERO; 2]; if format.is_nested() { blocks } else { 0 }],
            factor: 1.0,
        }
    }

    /// Without groups, the row is one.
    pub fn group_columns(&self) -> usize {
        self.format.groups.map_or(self.codes.len(), |groups| groups.columns)
    }

    /// The values of the stored columns. Each operation rounds as in the formats' own packages.
    pub fn dequantize(&self, values: &mut [f32]) {
        let (columns, block) = (self.group_columns(), self.format.layout(self.codes.len()).columns);
        let groups = self.codes.chunks(columns).zip(values.chunks_mut(columns));
        for (group, (codes, values)) in groups.enumerate() {
            let multipliers = self.multipliers.get(group * columns / block);
            let [of_scale, of_minimum] = multipliers.map_or([1.0; 2], |both| both.map(f16::to_f32));
            let scale = self.scales.get(group).map_or(1.0, |scale| scale * of_scale);
            let scale = match self.format.row_factor {
                None => scale,
                Some(RowFactor::Multiplies) => scale * self.factor,
                Some(RowFactor::Divides) => scale / self.factor,
            };
            match (self.format.codes, self.format.offset()) {
                (Codes::Integer { bits }, Offset::None) => {
                    let zero = f32::from(1u8 << (bits - 1));
                    map(codes, values, |code| (f32::from(code) - zero) * scale);
                }
                (Codes::Integer { .. }, Offset::ZeroPoint) => {
                    let zero = self.offsets[group];
                    map(codes, values, |code| (f32::from(code) - zero) * scale);
                }
                (Codes::Integer { .. }, Offset::Minimum) => {
                    let minimum = self.offsets[group] * of_minimum;
                    map(codes, values, |code| f32::from(code) * scale + minimum);
                }
                (Codes::E4m3, _) => map(codes, values, |code| from_e4m3(code) * scale),
                (Codes::E2m1, _) => {
                    map(codes, values, |code| E2M1_VALUES[usize::from(code & 15)] * scale);
                }
                (Codes::Iq4, _) => {
                    map(codes, values, |code| {
                        f32::from(IQ4_VALUES[usize::from(code & 15)]) * scale
                    });
                }
            }
        }
    }
}

#[inline(always)]
fn map(codes: &[u8], values: &mut [f32], value_of: impl Fn(u8) -> f32) {
    values.iter_mut().zip(codes).for_each(|(value, &code)| *value = value_of(code));
}
