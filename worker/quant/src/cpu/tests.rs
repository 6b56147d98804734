use crynux_protocol::description::{Codes, DType, Format, Offset, Scale, TILE_ROWS};

use super::{Kernel, TILE_TOKENS};
use crate::random::{SAMPLE_FORMATS, fill};
use crate::{Row, Tiles};

/// Part of a block, part of a group, part of a run, and whole ones.
const DEPTHS: [usize; 5] = [32, 96, 384, 512, 576];

/// Relative to the largest input of a group: rounding it to 16 bits, and then float32's roundings.
const ERROR: f64 = 1.0 / (1 << 15) as f64 + 1.0 / (1 << 20) as f64;

struct Matrix {
    rows: Vec<Row>,
    tiles: Tiles,
}

impl Matrix {
    fn random(format: Format, tiles: usize, depth: usize) -> Self {
        let mut rows = vec![Row::new(format, depth); tiles * TILE_ROWS];
        (0..).zip(&mut rows).for_each(|(seed, row)| fill(row, seed));
        Self { rows, tiles: Tiles::new(format, depth) }
    }

    /// `[tokens, rows]`
    fn multiply(&self, values: &[f32], allows_avx2: bool) -> Vec<f32> {
        self.multiply_with(Kernel::new(self.tiles, allows_avx2), values)
    }

    fn multiply_with(&self, kernel: Kernel, values: &[f32]) -> Vec<f32> {
        let Self { rows, tiles } = self;
        let mut bytes = vec![0; rows.len() / TILE_ROWS * tiles.tile_bytes()];
        for (tile, rows) in bytes.chunks_mut(tiles.tile_bytes()).zip(rows.chunks(TILE_ROWS)) {
            rows.iter().enumerate().for_each(|(index, row)| tiles.pack(row, index, tile));
        }
        let factors = Vec::from_iter(rows.iter().map(|row| row.factor));
        let inputs = values.chunks(TILE_TOKENS * tiles.depth).map(|values| kernel.inputs(values));
        let mut sums = vec![0.0; values.len() / tiles.depth * rows.len()];
        kernel.multiply(&bytes, &factors, &Vec::from_iter(inputs), &mut sums, rows.len());
        sums
    }
}

/// Mostly within ±1, with an outlier now and then.
fn random_inputs(count: usize) -> Vec<f32> {
    let value = |index: usize| {
        let hash = (index as u64 + 1).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (hash >> 32) as i32 as f32 / 2f32.powi(if index % 211 == 7 { 25 } else { 31 })
    };
    (0..count).map(value).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// Checks each sum against the error that rounding its inputs to 16 bits can cause.
fn assert_close(matrix: &Matrix, values: &[f32], sums: &[f32]) {
    let Tiles { format, depth, .. } = matrix.tiles;
    let (group, mut weights) = (Kernel::new(matrix.tiles, false).group_columns, vec![0.0; depth]);
    for (output, row) in matrix.rows.iter().enumerate() {
        row.dequantize(&mut weights);
        for (token, values) in values.chunks(depth).enumerate() {
            let (mut exact, mut bound) = (0.0, 0.0);
            for (weights, values) in weights.chunks(group).zip(values.chunks(group)) {
                let largest = values.iter().fold(0f32, |largest, it| largest.max(it.abs()));
                for (&weight, &value) in weights.iter().zip(values) {
                    exact += f64::from(weight) * f64::from(value);
                    bound += f64::from(weight.abs()) * f64::from(largest) * ERROR;
                }
            }
            let sum = f64::from(sums[token * matrix.rows.len() + output]);
            assert!((sum - exact).abs() <= bound, "{format:?} at {depth}: {sum} for {exact}");
        }
    }
}

#[test]
fn packed_matmuls_are_close_to_float64_and_equal_in_every_instruction_set() {
    for (format, depth) in SAMPLE_FORMATS.into_iter().flat_map(|it| DEPTHS.map(|depth| (it, depth)))
    {
        let (matrix, values) = (Matrix::random(format, 2, depth), random_inputs(12 * depth));
        let portable = matrix.multiply(&values, false);
        assert_close(&matrix, &values, &portable);
        let best = Kernel::new(matrix.tiles, true);
        for kernel in [best, Kernel { uses_vnni: false, ..best }] {
            for tokens in 1..=12 {
                let fast = bits(&matrix.multiply_with(kernel, &values[..tokens * depth]));
                assert!(fast == bits(&portable[..fast.len()]), "{format:?}, {tokens} x {depth}");
            }
        }
    }
}

#[test]
fn a_packed_sum_depends_on_no_other_row_or_token() {
    for format in SAMPLE_FORMATS {
        let (mut matrix, values) = (Matrix::random(format, 7, 320), random_inputs(13 * 320));
        let (all, rows) = (matrix.multiply(&values, true), matrix.rows.len());
        matrix.rows.rotate_left(21);
        matrix.rows.truncate(5 * TILE_ROWS);
        for (token, values) in values.chunks(320).enumerate() {
            let alone = matrix.multiply(values, true);
            assert!(bits(&alone) == bits(&all[token * rows + 21..][..alone.len()]), "{format:?}");
        }
    }
}

#[test]
fn the_largest_codes_and_inputs_do_not_overflow() {
    let bits = Codes::Integer { bits: 8 };
    let format = Format::grouped(bits, 128, Scale::Float(DType::Float32), Offset::ZeroPoint);
    let mut matrix = Matrix::random(format, 1, 256);
    for (index, row) in matrix.rows.iter_mut().enumerate() {
        row.codes.fill([255, 0][index % 2]);
        row.offsets.fill([0.0, 255.0][index % 2]);
    }
    for value in [2f32.next_down(), -2f32.next_down(), 1e30, 1e-25, 0.0] {
        for (tokens, allows_avx2) in [(1, false), (1, true), (2, true), (13, true)] {
            let values = vec![value; tokens * 256];
            assert_close(&matrix, &values, &matrix.multiply(&values, allows_avx2));
        }
    }
}

#[test]
fn an_input_that_is_not_finite_spoils_its_own_token_only() {
    for format in SAMPLE_FORMATS {
        let matrix = Matrix::random(format, 1, 96);
        for (bad, allows_avx2) in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY]
            .into_iter()
            .flat_map(|bad| [(bad, false), (bad, true)])
        {
            let mut values = random_inputs(2 * 96);
            values[70] = bad;
            let both = matrix.multiply(&values, allows_avx2);
            let alone = matrix.multiply(&values[..96], allows_avx2);
            assert!(both[..TILE_ROWS].iter().chain(&alone).all(|sum| !sum.is_finite()));
            assert!(both[TILE_ROWS..].iter().all(|sum| sum.is_finite()));
        }
    }
}

#[test]
fn an_fp8_weight_that_is_nan_gives_nan() {
    let mut matrix = Matrix::random(Format::per_row(Codes::E4m3), 1, 64);
    (matrix.rows[3].codes[9], matrix.rows[12].codes[40]) = (0x7f, 0xff);
    for (tokens, allows_avx2) in [(1, false), (1, true), (2, true)] {
        let sums = matrix.multiply(&random_inputs(tokens * 64), allows_avx2);
        assert_eq!(Vec::from_iter((0..TILE_ROWS).filter(|&row| sums[row].is_nan())), [3, 12]);
    }
}
