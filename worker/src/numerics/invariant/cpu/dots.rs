//! Products of a few inputs with rows that are read once, straight from memory.
//!
//! Term `i` of a sum goes to lane `i % LANES`, in order, and the lanes are totalled at the end.

use std::array::from_fn;

use super::element::{Element, padded};
use super::simd::{CACHE_LINE, LANES, Simd};

/// A tile's twelve sums and its operands fill the sixteen registers.
pub const TILE_ROWS: usize = 4;
const TILE_INPUTS: usize = 3;
/// The processor's own prefetcher loses track of a tile's interleaved rows.
pub const PREFETCH_BYTES: usize = 4096;

/// `rows` has `length` columns, and `inputs` has them padded with zeros to whole vectors. Input
/// `i`'s sums start at `sums[i * stride]`, and are followed by junk up to a whole tile.
pub fn dots<S: Simd, E: Element>(
    simd: S,
    rows: &[E],
    length: usize,
    inputs: &[f32],
    sums: &mut [f32],
    stride: usize,
) {
    let vectors = length.div_ceil(LANES);
    let inputs = inputs.as_chunks().0;
    let (row_count, input_count) = (rows.len() / length, inputs.len() / vectors);
    simd.vectorize(
        #[inline(always)]
        || {
            for first_row in (0..row_count).step_by(TILE_ROWS) {
                let row =
                    |row: usize| &rows[(first_row + row).min(row_count - 1) * length..][..length];
                let rows = [row(0), row(1), row(2), row(3)];
                for first in (0..input_count).step_by(TILE_INPUTS) {
                    let inputs = &inputs[first * vectors..];
                    let sums = &mut sums[first * stride + first_row..];
                    match input_count - first {
                        1 => tile::<S, E, 1>(simd, rows, inputs, sums, stride),
                        2 => tile::<S, E, 2>(simd, rows, inputs, sums, stride),
                        _ => tile::<S, E, TILE_INPUTS>(simd, rows, inputs, sums, stride),
                    }
                }
            }
        },
    );
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
fn tile<S: Simd, E: Element, const INPUTS: usize>(
    simd: S,
    rows: [&[E]; TILE_ROWS],
    inputs: &[[f32; LANES]],
    sums: &mut [f32],
    stride: usize,
) {
    let (whole, vectors) = (rows[0].len() / LANES, rows[0].len().div_ceil(LANES));
    let row_vectors: [_; TILE_ROWS] = from_fn(|row| &rows[row].as_chunks().0[..whole]);
    let input_vectors: [_; INPUTS] = from_fn(|input| &inputs[input * vectors..][..whole]);
    let step_bytes = TILE_ROWS * size_of::<[E; LANES]>();
    let ahead = rows[0].as_ptr().cast::<u8>();
    let ahead = ahead.wrapping_add(PREFETCH_BYTES + whole * step_bytes);

    let mut lanes = [[simd.splat(0.0); TILE_ROWS]; INPUTS];
    for step in 0..whole {
        for line in 0..step_bytes / CACHE_LINE {
            simd.prefetch(ahead.wrapping_add(step * step_bytes + line * CACHE_LINE));
        }
        for row in 0..TILE_ROWS {
            let weights = E::load(simd, &row_vectors[row][step]);
            for input in 0..INPUTS {
                let values = simd.load_f32(&input_vectors[input][step]);
                lanes[input][row] = simd.mul_add(weights, values, lanes[input][row]);
            }
        }
    }
    if whole < vectors {
        for row in 0..TILE_ROWS {
            let weights = E::load(simd, &padded(&rows[row][whole * LANES..]));
            for input in 0..INPUTS {
                let values = simd.load_f32(&inputs[input * vectors + whole]);
                lanes[input][row] = simd.mul_add(weights, values, lanes[input][row]);
            }
        }
    }
    for input in 0..INPUTS {
        sums[input * stride..][..TILE_ROWS].copy_from_slice(&simd.totals(lanes[input]));
    }
}
