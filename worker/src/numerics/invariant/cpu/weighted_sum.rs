//! Weighted sums of the rows of one head's keys or values in a page, for a few queries at a time.
//!
//! A page's rows are summed in order, and that is added to the sum so far.

use super::element::{Element, padded};
use super::registers::{OneVector, Registers, unrolled};
use super::simd::{LANES, Simd};
use super::views::ZippedRows;

/// A tile's sums take about half of the registers, which keeps both multipliers busy.
const TILE_QUERIES: usize = 4;
/// The columns of a tile in AVX-512.
const WIDE_COLUMNS: usize = 8 * LANES;

#[derive(Clone, Copy)]
pub struct WeightedSum<'a, E> {
    pub rows: &'a [E],
    pub width: usize,
    /// A query's weights, one for each row, start every `stride`.
    pub weights: &'a [f32],
    pub stride: usize,
    /// The next rows, which are prefetched meanwhile, since a page is too short to be streamed.
    pub next: Option<&'a [E]>,
}

impl<E: Element> WeightedSum<'_, E> {
    /// A query's sums start every `stride`, and are padded to whole vectors.
    pub fn add_to<S: Simd>(self, simd: S, sums: &mut [f32], stride: usize) {
        // Memory limits a single query in any instruction set.
        let is_wide = sums.len() > stride && self.width.is_multiple_of(WIDE_COLUMNS);
        match simd.avx512().filter(|_| is_wide) {
            Some(avx512) => self.add_in::<S, _, 4>(simd, avx512, sums, stride),
            None => self.add_in::<S, _, 2>(simd, OneVector(simd), sums, stride),
        }
    }

    /// A tile of the most queries has `COUNT` registers for each.
    fn add_in<S: Simd, R: Registers, const COUNT: usize>(
        self,
        simd: S,
        registers: R,
        sums: &mut [f32],
        stride: usize,
    ) {
        registers.vectorize(
            #[inline(always)]
            || {
                for (index, sums) in sums.chunks_mut(TILE_QUERIES * stride).enumerate() {
                    let weights = &self.weights[index * TILE_QUERIES * self.stride..];
                    let (page, both) = (Self { weights, ..self }, (simd, registers));
                    match sums.len().div_ceil(stride) {
                        1 => page.tiles::<S, R, 1, 4>(both, sums, stride),
                        2 => page.tiles::<S, R, 2, 4>(both, sums, stride),
                        3 => page.tiles::<S, R, 3, COUNT>(both, sums, stride),
                        _ => page.tiles::<S, R, TILE_QUERIES, COUNT>(both, sums, stride),
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn tiles<S: Simd, R: Registers, const QUERIES: usize, const COUNT: usize>(
        &self,
        both: (S, R),
        sums: &mut [f32],
        stride: usize,
    ) {
        let columns = COUNT * R::VECTORS * LANES;
        let tiled = self.width - self.width % columns;
        for column in (0..tiled).step_by(columns) {
            self.tile::<S, R, QUERIES, COUNT>(both, column, sums, stride);
        }
        if R::VECTORS == 1 {
            for column in (tiled..self.width).step_by(LANES) {
                self.tile::<S, R, QUERIES, 1>(both, column, sums, stride);
            }
        }
    }

    /// Only a tile of one vector may reach past the end of a row.
    #[inline(always)]
    fn tile<S: Simd, R: Registers, const QUERIES: usize, const COUNT: usize>(
        &self,
        (simd, registers): (S, R),
        column: usize,
        sums: &mut [f32],
        stride: usize,
    ) {
        let (count, columns) = (self.rows.len() / self.width, COUNT * R::VECTORS * LANES);
        let weights =
            ZippedRows::<_, QUERIES>::new(count, |query| &self.weights[query * self.stride..]);
        // Together the tiles prefetch the next rows in order, at the pace of their own reading.
        let next = self.next.unwrap_or(self.rows).as_ptr().wrapping_add(column * count);
        let mut page = [[registers.splat(0.0); COUNT]; QUERIES];
        for (index, row) in (0..count).zip(self.rows.chunks_exact(self.width)) {
            for half in 0..R::VECTORS {
                simd.prefetch(next.wrapping_add(index * columns + half * columns / 2).cast());
            }
            let row = &row[column..];
            let row = if columns == LANES { &padded(row) } else { &row[..columns] };
            unrolled!(register in COUNT => {
                let values = registers.load(&row.as_chunks().0[register * R::VECTORS..]);
                unrolled!(query in QUERIES => {
                    let (weight, sum) = (*weights.at(query, index), page[query][register]);
                    page[query][register] = registers.mul_add(values, registers.splat(weight), sum);
                });
            });
        }
        unrolled!(query in QUERIES => {
            let sums = sums[query * stride + column..][..columns].as_chunks_mut().0;
            unrolled!(register in COUNT => {
                for index in 0..R::VECTORS {
                    let own = simd.load_f32(&registers.vector(page[query][register], index));
                    let sum = &mut sums[register * R::VECTORS + index];
                    *sum = simd.to_f32(simd.add(simd.load_f32(sum), own));
                }
            });
        });
    }
}
