//! Weighted sums of a page's values, for a few queries at a time.

use super::element::{Element, padded};
use super::grid::Abreast;
use super::simd::{LANES, Simd};

/// A tile has at most eight sums, which keeps both multipliers busy and spills no register.
const TILE_QUERIES: usize = 4;

#[derive(Clone, Copy)]
pub struct Weighted<'a, E> {
    /// `[positions, head_dim]`
    pub values: &'a [E],
    pub head_dim: usize,
    /// A query's weights start every `stride`.
    pub weights: &'a [f32],
    pub stride: usize,
    /// The next page, which is asked for meanwhile.
    pub next: &'a [E],
}

impl<E: Element> Weighted<'_, E> {
    /// `sums` is `[queries, head_dim]`, each padded to whole vectors.
    pub fn add_to<S: Simd>(self, simd: S, sums: &mut [f32]) {
        let padded_dim = self.head_dim.next_multiple_of(LANES);
        simd.vectorize(
            #[inline(always)]
            || {
                for (index, sums) in sums.chunks_mut(TILE_QUERIES * padded_dim).enumerate() {
                    let weights = &self.weights[index * TILE_QUERIES * self.stride..];
                    let page = Self { weights, ..self };
                    match sums.len() / padded_dim {
                        1 => page.tiles::<S, 1, 4>(simd, sums),
                        2 => page.tiles::<S, 2, 4>(simd, sums),
                        3 => page.tiles::<S, 3, 2>(simd, sums),
                        _ => page.tiles::<S, TILE_QUERIES, 2>(simd, sums),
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
    ) {
        let tiled = self.head_dim - self.head_dim % (VECTORS * LANES);
        for column in (0..tiled).step_by(VECTORS * LANES) {
            self.tile::<S, QUERIES, VECTORS>(simd, column, sums);
        }
        for column in (tiled..self.head_dim).step_by(LANES) {
            self.tile::<S, QUERIES, 1>(simd, column, sums);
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
    ) {
        let Self { values, head_dim, weights, stride, next } = *self;
        let count = values.len() / head_dim;
        let weights = Abreast::<_, QUERIES>::new(count, |query| &weights[query * stride..]);
        let next = if next.is_empty() { values } else { next };
        let mut page = [[simd.splat(0.0); VECTORS]; QUERIES];
        for (position, row) in (0..count).zip(values.chunks_exact(head_dim)) {
            simd.prefetch(next.as_ptr().wrapping_add(position * head_dim + column).cast());
            let row = &row[column..];
            let row = if VECTORS == 1 { &padded(row) } else { &row[..VECTORS * LANES] };
            for vector in 0..VECTORS {
                let values = E::load(simd, &row.as_chunks().0[vector]);
                for query in 0..QUERIES {
                    let weight = simd.splat(*weights.at(query, position));
                    page[query][vector] = simd.mul_add(values, weight, page[query][vector]);
                }
            }
        }
        let padded_dim = head_dim.next_multiple_of(LANES);
        for query in 0..QUERIES {
            let sums = sums[query * padded_dim + column..][..VECTORS * LANES].as_chunks_mut().0;
            for vector in 0..VECTORS {
                let sum = simd.add(simd.load_f32(&sums[vector]), page[query][vector]);
                sums[vector] = simd.to_f32(sum);
            }
        }
    }
}
