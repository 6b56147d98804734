//! The prefill matmul: many inputs, with the weights laid out a panel at a time for the first-level
//! cache.
//!
//! A sum is taken in runs of [`DEPTH`] terms, each in order, and the runs are added in order.

use std::array::from_fn;

use super::element::{Element, padded};
use super::simd::{LANES, Simd};
use super::views::ZippedRows;

/// A tile's twelve sums and its operands fill the sixteen registers.
pub const TILE_INPUTS: usize = 6;
const TILE_VECTORS: usize = 2;
pub const PANEL_ROWS: usize = TILE_VECTORS * LANES;
const DEPTH: usize = 128;

/// For each term, the weights of [`PANEL_ROWS`] rows.
type Panel<S> = [[<S as Simd>::Vector; TILE_VECTORS]; DEPTH];

/// `rows` has `length` columns, and `inputs` has them padded to whole vectors, for whole tiles.
/// Input `i`'s sums are added to those from `sums[i * stride]`, and junk up to a whole panel.
pub fn gemm<S: Simd, E: Element>(
    simd: S,
    rows: &[E],
    length: usize,
    inputs: &[f32],
    sums: &mut [f32],
    stride: usize,
) {
    let input_stride = length.next_multiple_of(LANES);
    simd.vectorize(
        #[inline(always)]
        || {
            let mut panel = [[simd.splat(0.0); TILE_VECTORS]; DEPTH];
            for first_term in (0..length).step_by(DEPTH) {
                let depth = DEPTH.min(length - first_term);
                for (index, rows) in rows.chunks(PANEL_ROWS * length).enumerate() {
                    pack(simd, rows, length, first_term, &mut panel);
                    let inputs = inputs.chunks_exact(TILE_INPUTS * input_stride);
                    for (inputs, sums) in inputs.zip(sums.chunks_mut(TILE_INPUTS * stride)) {
                        let (inputs, sums) =
                            (&inputs[first_term..], &mut sums[index * PANEL_ROWS..]);
                        tile(simd, &panel[..depth], inputs, input_stride, sums, stride);
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn pack<S: Simd, E: Element>(
    simd: S,
    rows: &[E],
    length: usize,
    first_term: usize,
    panel: &mut Panel<S>,
) {
    let last_row = rows.len() / length - 1;
    for vector in 0..TILE_VECTORS {
        let rows: [_; LANES] =
            from_fn(|row| &rows[(vector * LANES + row).min(last_row) * length..][..length]);
        for (terms, first) in panel.chunks_exact_mut(LANES).zip((first_term..length).step_by(LANES))
        {
            let mut square = [simd.splat(0.0); LANES];
            for row in 0..LANES {
                simd.prefetch(rows[row].as_ptr().wrapping_add(first + DEPTH).cast());
                square[row] = E::load(simd, &padded(&rows[row][first..]));
            }
            for (term, weights) in terms.iter_mut().zip(simd.transpose(square)) {
                term[vector] = weights;
            }
        }
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices name registers")]
fn tile<S: Simd>(
    simd: S,
    panel: &[[S::Vector; TILE_VECTORS]],
    inputs: &[f32],
    input_stride: usize,
    sums: &mut [f32],
    stride: usize,
) {
    let inputs =
        ZippedRows::<_, TILE_INPUTS>::new(panel.len(), |input| &inputs[input * input_stride..]);
    let mut run = [[simd.splat(0.0); TILE_VECTORS]; TILE_INPUTS];
    for term in 0..panel.len() {
        for input in 0..TILE_INPUTS {
            let value = simd.splat(*inputs.at(input, term));
            for vector in 0..TILE_VECTORS {
                run[input][vector] = simd.mul_add(panel[term][vector], value, run[input][vector]);
            }
        }
    }
    for input in 0..TILE_INPUTS {
        let sums = sums[input * stride..][..PANEL_ROWS].as_chunks_mut().0;
        for vector in 0..TILE_VECTORS {
            sums[vector] = simd.to_f32(simd.add(simd.load_f32(&sums[vector]), run[input][vector]));
        }
    }
}
