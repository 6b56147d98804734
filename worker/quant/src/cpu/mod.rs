//! Matmuls with packed weights on the CPU.
//!
//! Each group of a token's inputs is rounded to int16, with a power of two as its scale, so the
//! group's sum of products is an exact integer. FP8 weights take their inputs as float32. `portable`
//! defines the bits, which depend only on the token's inputs and on the row.

mod avx2;
mod inputs;
mod portable;
#[cfg(test)]
mod tests;

use std::ops::Range;

use crynux_protocol::description::{BlockLayout, CHUNK_COLUMNS, Codes, RowFactor, TILE_ROWS};

use crate::tiles::Tiles;
pub use avx2::{has_avx2, has_avx512};
use inputs::run_columns;
pub use inputs::{Inputs, TILE_TOKENS};

/// Half a chunk, and the smallest group: two pairs of columns from each lane.
const STEP_COLUMNS: usize = 16;

/// Multiplies by matrices of one format and depth.
#[derive(Clone, Copy)]
pub struct Kernel {
    tiles: Tiles,
    /// How many columns are summed before a scale is applied. It divides the format's group.
    group_columns: usize,
    uses_avx2: bool,
    uses_vnni: bool,
}

impl Kernel {
    /// In AVX2, and in part AVX-512, if `allows_avx2` and the processor has them.
    pub fn new(tiles: Tiles, allows_avx2: bool) -> Self {
        let columns = tiles.format.groups.map_or(tiles.layout.columns, |groups| groups.columns);
        // A sum of floats has one order, so short ones are needed to keep the multipliers busy.
        let limit = if tiles.format.codes == Codes::E4m3 { CHUNK_COLUMNS } else { columns };
        let uses_avx2 = allows_avx2 && has_avx2();
        let uses_vnni = uses_avx2 && has_avx512() && avx2::has_vnni();
        Self { tiles, group_columns: columns.min(limit), uses_avx2, uses_vnni }
    }

    /// Prepares up to [`TILE_TOKENS`] tokens. `values` is `[tokens, depth]`.
    pub fn inputs(&self, values: &[f32]) -> Inputs {
        match self.uses_avx2 {
            // SAFETY: the processor has the features.
            true => unsafe { avx2::inputs(self, values) },
            false => Inputs::new(self, values, portable::round),
        }
    }

    /// Multiplies this kernel's `inputs` by whole `tiles`, whose rows have `factors` if the format
    /// says so. Token `i`'s sums start at `sums[i * stride]`, and must be zero beforehand.
    pub fn multiply(
        &self,
        tiles: &[u8],
        factors: &[f32],
        inputs: &[Inputs],
        sums: &mut [f32],
        stride: usize,
    ) {
        match self.uses_avx2 {
            // SAFETY: the processor has the features.
            true => unsafe { avx2::multiply(self, tiles, inputs, sums, stride) },
            false => portable::multiply(self, tiles, inputs, sums, stride),
        }
        let Some(row_factor) = self.tiles.format.row_factor else { return };
        let factors = &factors[..tiles.len() / self.tiles.tile_bytes() * TILE_ROWS];
        for sums in sums.chunks_mut(stride).take(inputs.iter().map(Inputs::tokens).sum()) {
            let rows = sums.iter_mut().zip(factors);
            match row_factor {
                RowFactor::Multiplies => rows.for_each(|(sum, factor)| *sum *= factor),
                RowFactor::Divides => rows.for_each(|(sum, factor)| *sum /= factor),
            }
        }
    }

    fn is_fp8(&self) -> bool {
        self.tiles.format.codes == Codes::E4m3
    }

    /// The columns of each run of inputs. They are whole groups, which a block's padding covers.
    #[inline(always)]
    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let (columns, mask) = (run_columns(self.is_fp8()), self.group_columns - 1);
        let depth = (self.tiles.depth + mask) & !mask;
        (0..depth).step_by(columns).map(move |first| first..depth.min(first + columns))
    }

    /// Roughly how much of a tile belongs to earlier columns.
    #[inline(always)]
    fn bytes_before(&self, column: usize) -> usize {
        (column * self.tiles.layout.bytes) >> self.tiles.layout.columns.trailing_zeros()
    }

    /// The tile from the block that has `column`, and the column's index in that block.
    #[inline(always)]
    fn block_at<'a>(&self, tile: &'a [u8], column: usize) -> (&'a [u8], usize) {
        let BlockLayout { columns, bytes, .. } = self.tiles.layout;
        (&tile[(column >> columns.trailing_zeros()) * bytes..], column & (columns - 1))
    }

    /// The value of an operand of 1: FP4 is counted in halves, and FP8 is read as float16.
    fn unit(&self) -> f32 {
        match self.tiles.format.codes {
            Codes::E2m1 => 0.5,
            Codes::E4m3 => 256.0,
            Codes::Integer { .. } | Codes::Iq4 => 1.0,
        }
    }
}
