//! The kernel for one token, whose codes go from memory straight into the multipliers.

use std::arch::x86_64::*;

use crynux_protocol::description::{CHUNK_COLUMNS, TILE_ROWS};

use super::super::inputs::{Inputs, Run};
use super::super::{Kernel, STEP_COLUMNS};
use super::codes::{Chunk, Decoder, for_terms};
use super::scales::Scales;
use super::vectors::{HALVES, add_products, load_floats, prefetch, store_floats};

/// A core needs about this much in flight to read memory at full speed.
const PREFETCH_BYTES: usize = 8 << 10;

#[target_feature(enable = "avx2,fma,f16c")]
pub fn gemv<const BITS: usize, const IS_INTEGER: bool, const IS_FP8: bool>(
    kernel: &Kernel,
    tiles: &[u8],
    inputs: &Inputs,
    sums: &mut [f32],
) {
    let decoder = Decoder::new(kernel);
    let mut scales = Scales::new(kernel, decoder.zero);
    let (terms, bytes) = (Chunk::<BITS, IS_INTEGER>::STEP_TERMS, Chunk::<BITS, IS_INTEGER>::BYTES);
    prefetch(tiles, 0, PREFETCH_BYTES);
    for (tile, sums) in tiles.chunks(kernel.tiles.tile_bytes()).zip(sums.chunks_mut(TILE_ROWS)) {
        for (number, columns) in kernel.runs().enumerate() {
            scales.read(kernel, tile, &columns);
            let run = &inputs.runs(number)[0];
            let mut tally = Tally::new(&scales, run, sums);
            let chunks = run.terms.chunks_exact(2 * terms).take(columns.len() / CHUNK_COLUMNS);
            for (index, inputs) in chunks.enumerate() {
                let first = columns.start + index * CHUNK_COLUMNS;
                prefetch(tile, kernel.bytes_before(first) + PREFETCH_BYTES, bytes);
                let chunk = decoder.chunk::<BITS, IS_INTEGER>(kernel.block_at(tile, first));
                tally.add_step::<0, BITS, IS_INTEGER, IS_FP8>(&chunk, &inputs[..terms]);
                if kernel.group_columns == STEP_COLUMNS {
                    tally.end_group::<IS_FP8>();
                }
                tally.add_step::<1, BITS, IS_INTEGER, IS_FP8>(&chunk, &inputs[terms..]);
                if (first + CHUNK_COLUMNS) & (kernel.group_columns - 1) == 0 {
                    tally.end_group::<IS_FP8>();
                }
            }
            store_floats(tally.sums, sums);
        }
    }
}

/// A tile's sums, partway through a run.
struct Tally<'a> {
    scales: &'a Scales,
    run: &'a Run,
    group: usize,
    /// Those of the current group.
    products: [__m256i; HALVES],
    sums: [__m256; HALVES],
}

impl<'a> Tally<'a> {
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn new(scales: &'a Scales, run: &'a Run, sums: &[f32]) -> Self {
        let products = [_mm256_setzero_si256(); HALVES];
        Self { scales, run, group: 0, products, sums: load_floats(sums) }
    }

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn add_step<
        const STEP: usize,
        const BITS: usize,
        const IS_INTEGER: bool,
        const IS_FP8: bool,
    >(
        &mut self,
        chunk: &Chunk<BITS, IS_INTEGER>,
        inputs: &[[u8; 4]],
    ) {
        for_terms!(term in Chunk::<BITS, IS_INTEGER>::STEP_TERMS => {
            for half in 0..HALVES {
                let weights = chunk.operands(STEP, term, half);
                self.products[half] = add_products::<IS_FP8>(weights, inputs[term], self.products[half]);
            }
        });
    }

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn end_group<const IS_FP8: bool>(&mut self) {
        let Self { scales, run, group, mut products, .. } = *self;
        if !IS_FP8 && !scales.has_minimums {
            // The integers are exact, so the zero points can be taken out afterwards.
            for half in 0..HALVES {
                let sum = _mm256_set1_epi32(run.sums[group]);
                let excess = _mm256_mullo_epi32(scales.zeros[group][half], sum);
                products[half] = _mm256_sub_epi32(products[half], excess);
            }
        }
        scales.add_group::<IS_FP8>(products, run, group, &mut self.sums);
        if scales.has_minimums {
            scales.add_minimums(run, group, &mut self.sums);
        }
        (self.group, self.products) = (group + 1, [_mm256_setzero_si256(); HALVES]);
    }
}
