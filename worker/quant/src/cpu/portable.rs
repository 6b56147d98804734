//! The plain Rust that defines a sum's bits.

use crynux_protocol::description::{Codes, Offset, TILE_ROWS};
use half::f16;

use super::Kernel;
use super::inputs::{Inputs, Run, run_columns, scale_and_inverse, stored_column};
use crate::minifloat::{E2M1_VALUES, from_e4m3};
use crate::row::{IQ4_VALUES, Row};

/// Some columns of a row that are summed before they are scaled.
struct Group {
    /// In the inputs' order.
    weights: Vec<f32>,
    scale: f32,
    minimum: Option<f32>,
}

pub fn round(values: &[f32], integers: &mut [[u8; 2]]) -> (f32, i32) {
    let largest = values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max);
    let ((scale, inverse), mut sum) = (scale_and_inverse(largest), 0);
    for (bytes, value) in integers.iter_mut().zip(values) {
        let integer = (value * inverse).round_ties_even() as i16;
        *bytes = integer.to_le_bytes();
        sum += i32::from(integer);
    }
    (scale, sum)
}

pub fn multiply(kernel: &Kernel, tiles: &[u8], inputs: &[Inputs], sums: &mut [f32], stride: usize) {
    let mut row = Row::new(kernel.tiles.format, kernel.tiles.depth);
    let groups_per_run = run_columns(kernel.is_fp8()) / kernel.group_columns;
    let rows = tiles.chunks(kernel.tiles.tile_bytes()).flat_map(|tile| [tile; TILE_ROWS]);
    for (output, tile) in rows.enumerate() {
        kernel.tiles.unpack(tile, output % TILE_ROWS, &mut row);
        for (number, first) in (0..kernel.tiles.depth).step_by(kernel.group_columns).enumerate() {
            let group = Group::new(kernel, &row, first);
            let runs = inputs.iter().flat_map(|inputs| inputs.runs(number / groups_per_run));
            for (token, run) in runs.enumerate() {
                group.add(kernel, run, number % groups_per_run, &mut sums[token * stride + output]);
            }
        }
    }
}

impl Group {
    fn new(kernel: &Kernel, row: &Row, first: usize) -> Self {
        let (format, group) = (row.format, first / row.group_columns());
        let multipliers = row.multipliers.get(first / kernel.tiles.layout.columns);
        let [of_scale, of_minimum] = multipliers.map_or([1.0; 2], |both| both.map(f16::to_f32));
        let value = |code: u8| match (format.codes, format.offset()) {
            (Codes::Integer { bits }, Offset::None) => {
                f32::from(code) - f32::from(1u8 << (bits - 1))
            }
            (Codes::Integer { .. }, Offset::ZeroPoint) => f32::from(code) - row.offsets[group],
            (Codes::Integer { .. }, Offset::Minimum) => code.into(),
            (Codes::E4m3, _) => from_e4m3(code),
            (Codes::E2m1, _) => E2M1_VALUES[usize::from(code)],
            (Codes::Iq4, _) => IQ4_VALUES[usize::from(code)].into(),
        };
        let columns = (first..row.codes.len().min(first + kernel.group_columns))
            .map(|index| stored_column(kernel.tiles.has_groups_of_16(), index));
        Self {
            weights: columns.map(|column| value(row.codes[column]) / kernel.unit()).collect(),
            scale: row.scales.get(group).map_or(1.0, |scale| scale * of_scale),
            minimum: (format.offset() == Offset::Minimum).then(|| row.offsets[group] * of_minimum),
        }
    }

    /// Adds its product with the group at `index` of `run`.
    fn add(&self, kernel: &Kernel, run: &Run, index: usize, sum: &mut f32) {
        let (weights, first) = (self.weights.iter(), index * kernel.group_columns);
        let products = if kernel.is_fp8() {
            let terms = weights.zip(&run.terms[first..]);
            terms.fold(0.0, |sum, (weight, &input)| weight.mul_add(f32::from_le_bytes(input), sum))
        } else {
            let terms = weights.zip(&run.terms.as_flattened().as_chunks().0[first..]);
            let product = |(&weight, &input)| weight as i32 * i32::from(i16::from_le_bytes(input));
            terms.map(product).sum::<i32>() as f32
        };
        *sum = products.mul_add(self.scale * run.scales[index], *sum);
        if let Some(minimum) = self.minimum {
            *sum = minimum.mul_add(run.totals[index], *sum);
        }
    }
}
