//! Weighted sums of the rows of one head's keys or values in a page, for a few queries at a time.
//!
//! A page's rows are summed in order, and that is added to the sum so far.

use super::element::{Element, padded};
use super::simd::{LANES, Simd};
use super::views::ZippedRows;

/// A tile has about eight sums, which keeps both multipliers busy and spills no register.
const TILE_QUERIES: usize = 4;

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
        simd.vectorize(
            #[inline(always)]
            || {
                for (index, sums) in sums.chunks_mut(TILE_QUERIES * stride).enumerate() {
                    let weights = &self.weights[index * TILE_QUERIES * self.stride..];
                    let page = Self { weights, ..self };
                    match sums.len().div_ceil(stride) {
                        1 => page.tiles::<S, 1, 4>(simd, sums, stride),
                        2 => page.tiles::<S, 2, 4>(simd, sums, stride),
                        3 => page.tiles::<S, 3, 2>(simd, sums, stride),
                        _ => page.tiles::<S, TILE_QUERIES, 2>(simd, sums, stride),
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn tiles<S: Simd, const QUERIES: usize, const VECTORS: usize>(
        &self,
        simd: S,
        sums: &mut [f32],
        stride: usize,
    ) {
        let tiled = self.width - self.width % (VECTORS * LANES);
        for column in (0..tiled).step_by(VECTORS * LANES) {
            self.tile::<S, QUERIES, VECTORS>(simd, column, sums, stride);
        }
        for column in (tiled..self.width).step_by(LANES) {
            self.tile::<S, QUERIES, 1>(simd, column, sums, stride);
        }
    }

    /// Only a tile of one vector may reach past the end of a row.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices name registers")]
    fn tile<S: Simd, const QUERIES: usize, const VECTORS: usize>(
        &self,
        simd: S,
        column: usize,
        sums: &mut [f32],
        stride: usize,
    ) {
        let count = self.rows.len() / self.width;
        let weights =
            ZippedRows::<_, QUERIES>::new(count, |query| &self.weights[query * self.stride..]);
        // Together the tiles prefetch the next rows in order, at the pace of their own reading.
        let next = self.next.unwrap_or(self.rows).as_ptr().wrapping_add(column * count);
        let mut page = [[simd.splat(0.0); VECTORS]; QUERIES];
        for (index, row) in (0..count).zip(self.rows.chunks_exact(self.width)) {
            simd.prefetch(next.wrapping_add(index * VECTORS * LANES).cast());
            let row = &row[column..];
            let row = if VECTORS == 1 { &padded(row) } else { &row[..VECTORS * LANES] };
            for vector in 0..VECTORS {
                let values = E::load(simd, &row.as_chunks().0[vector]);
                for query in 0..QUERIES {
                    let weight = simd.splat(*weights.at(query, index));
                    page[query][vector] = simd.mul_add(values, weight, page[query][vector]);
                }
            }
        }
        for query in 0..QUERIES {
            let sums = sums[query * stride + column..][..VECTORS * LANES].as_chunks_mut().0;
            for vector in 0..VECTORS {
                let sum = simd.add(simd.load_f32(&sums[vector]), page[query][vector]);
                sums[vector] = simd.to_f32(sum);
            }
        }
    }
}
