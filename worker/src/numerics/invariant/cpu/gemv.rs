//! The decode matmul: a few inputs, with weight rows that are read once, straight from memory.
//!
//! Term `i` of a sum goes to lane `i % LANES`, in order, and the lanes are totalled at the end.

use super::element::{Element, padded};
use super::simd::{LANES, Simd};
use super::views::ZippedRows;

/// A tile has at most eight sums, which keeps both multipliers busy and spills no register.
const TILE_ROWS: usize = 4;
const TILE_INPUTS: usize = 2;

/// `rows` has `length` columns, and `inputs` has them padded with zeros to whole vectors. Input
/// `i`'s sums start at `sums[i * stride]`, and are followed by junk up to a whole tile.
pub fn gemv<S: Simd, E: Element>(
    simd: S,
    rows: &[E],
    length: usize,
    inputs: &[f32],
    sums: &mut [f32],
    stride: usize,
) {
    let (inputs, vectors) = (inputs.as_chunks().0, length.div_ceil(LANES));
    let (row_count, input_count) = (rows.len() / length, inputs.len() / vectors);
    // A tile takes a row from each quarter, since a core reads four long streams almost twice as
    // fast as it reads one.
    let apart = row_count.div_ceil(TILE_ROWS);
    simd.vectorize(
        #[inline(always)]
        || {
            for first_row in 0..apart {
                let row = |row: usize| {
                    &rows[(first_row + row * apart).min(row_count - 1) * length..][..length]
                };
                let tile = Tile { rows: [row(0), row(1), row(2), row(3)], apart, stride };
                for first in (0..input_count).step_by(TILE_INPUTS) {
                    let inputs = &inputs[first * vectors..];
                    let sums = &mut sums[first * stride + first_row..];
                    match input_count - first {
                        1 => tile.compute::<S, 1>(simd, inputs, sums),
                        _ => tile.compute::<S, TILE_INPUTS>(simd, inputs, sums),
                    }
                }
            }
        },
    );
}

struct Tile<'a, E> {
    rows: [&'a [E]; TILE_ROWS],
    /// The distance from the sum of one row to that of the next.
    apart: usize,
    /// The distance from the sum of one input to that of the next.
    stride: usize,
}

impl<E: Element> Tile<'_, E> {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices name registers")]
    fn compute<S: Simd, const INPUTS: usize>(
        &self,
        simd: S,
        inputs: &[[f32; LANES]],
        sums: &mut [f32],
    ) {
        let (whole, vectors) = (self.rows[0].len() / LANES, self.rows[0].len().div_ceil(LANES));
        let row_vectors =
            ZippedRows::<_, TILE_ROWS>::new(whole, |row| self.rows[row].as_chunks().0);
        let input_vectors = ZippedRows::<_, INPUTS>::new(whole, |input| &inputs[input * vectors..]);
        let mut lanes = [[simd.splat(0.0); TILE_ROWS]; INPUTS];
        for step in 0..whole {
            for row in 0..TILE_ROWS {
                let weights = E::load(simd, row_vectors.at(row, step));
                for input in 0..INPUTS {
                    let values = simd.load_f32(input_vectors.at(input, step));
                    lanes[input][row] = simd.mul_add(weights, values, lanes[input][row]);
                }
            }
        }
        if whole < vectors {
            for row in 0..TILE_ROWS {
                let weights = E::load(simd, &padded(&self.rows[row][whole * LANES..]));
                for input in 0..INPUTS {
                    let values = simd.load_f32(&inputs[input * vectors + whole]);
                    lanes[input][row] = simd.mul_add(weights, values, lanes[input][row]);
                }
            }
        }
        for input in 0..INPUTS {
            for (row, total) in simd.totals(lanes[input]).into_iter().enumerate() {
                sums[input * self.stride + row * self.apart] = total;
            }
        }
    }
}
