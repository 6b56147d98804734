//! The kernel for a few tokens, whose codes go from memory straight into the multipliers.

use std::arch::x86_64::*;

use crynux_protocol::description::{CHUNK_COLUMNS, TILE_ROWS};

use super::super::inputs::{Inputs, RUN_TERMS, Run};
use super::super::{Kernel, STEP_COLUMNS};
use super::codes::{Chunk, Decoder, for_terms};
use super::scales::Scales;
use super::vectors::{HALVES, add_products, load_floats, prefetch, store_floats};

/// A core needs about this much in flight to read memory at full speed.
pub const PREFETCH_BYTES: usize = 8 << 10;

#[target_feature(enable = "avx2,fma,f16c")]
pub fn gemv<const TOKENS: usize, const BITS: usize, const IS_INTEGER: bool, const IS_FP8: bool>(
    kernel: &Kernel,
    tiles: &[u8],
    inputs: &Inputs,
    sums: &mut [f32],
    stride: usize,
) {
    let decoder = Decoder::new(kernel);
    let mut scales = Scales::new(kernel, decoder.zero);
    let (terms, bytes) = (Chunk::<BITS, IS_INTEGER>::STEP_TERMS, Chunk::<BITS, IS_INTEGER>::BYTES);
    prefetch(tiles, 0, PREFETCH_BYTES);
    for (index, tile) in tiles.chunks(kernel.tiles.tile_bytes()).enumerate() {
        let sums = &mut sums[index * TILE_ROWS..];
        for (number, columns) in kernel.runs().enumerate() {
            scales.read(kernel, tile, &columns);
            let mut tally = Tally::<TOKENS>::new(&scales, inputs.runs(number), sums, stride);
            for index in 0..(columns.len() / CHUNK_COLUMNS).min(RUN_TERMS / terms / 2) {
                let first = columns.start + index * CHUNK_COLUMNS;
                prefetch(tile, kernel.bytes_before(first) + PREFETCH_BYTES, bytes);
                let chunk = decoder.chunk::<BITS, IS_INTEGER>(kernel.block_at(tile, first));
                tally.add_step::<0, BITS, IS_INTEGER, IS_FP8>(&chunk, 2 * terms * index);
                if kernel.group_columns == STEP_COLUMNS {
                    tally.end_group::<IS_FP8>();
                }
                tally.add_step::<1, BITS, IS_INTEGER, IS_FP8>(&chunk, 2 * terms * index + terms);
                if (first + CHUNK_COLUMNS) & (kernel.group_columns - 1) == 0 {
                    tally.end_group::<IS_FP8>();
                }
            }
            for token in 0..TOKENS {
                store_floats(tally.sums[token], &mut sums[token * stride..]);
            }
        }
    }
}

/// A tile's sums, partway through a run.
struct Tally<'a, const TOKENS: usize> {
    scales: &'a Scales,
    runs: &'a [Run; TOKENS],
    group: usize,
    /// Those of the current group.
    products: [[__m256i; HALVES]; TOKENS],
    sums: [[__m256; HALVES]; TOKENS],
}

impl<'a, const TOKENS: usize> Tally<'a, TOKENS> {
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn new(scales: &'a Scales, runs: &'a [Run], all: &[f32], stride: usize) -> Self {
        let runs = runs.first_chunk().expect("each token has a run");
        let mut sums = [[_mm256_setzero_ps(); HALVES]; TOKENS];
        for token in 0..TOKENS {
            sums[token] = load_floats(&all[token * stride..]);
        }
        Self { scales, runs, group: 0, products: [[_mm256_setzero_si256(); HALVES]; TOKENS], sums }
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
        first_term: usize,
    ) {
        for_terms!(term in Chunk::<BITS, IS_INTEGER>::STEP_TERMS => {
            for half in 0..HALVES {
                let weights = chunk.operands(STEP, term, half);
                for token in 0..TOKENS {
                    let (input, sum) = (self.runs[token].terms[first_term + term], &mut self.products[token][half]);
                    *sum = add_products::<IS_FP8>(weights, input, *sum);
                }
            }
        });
    }

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn end_group<const IS_FP8: bool>(&mut self) {
        let Self { scales, runs, group, .. } = *self;
        for token in 0..TOKENS {
            let (run, mut products) = (&runs[token], self.products[token]);
            if !IS_FP8 && !scales.has_minimums {
                // The integers are exact, so the zero points can be taken out afterwards.
                for half in 0..HALVES {
                    let sum = _mm256_set1_epi32(run.sums[group]);
                    let excess = _mm256_mullo_epi32(scales.zeros[group][half], sum);
                    products[half] = _mm256_sub_epi32(products[half], excess);
                }
            }
            scales.add_group::<IS_FP8>(products, run, group, &mut self.sums[token]);
            if scales.has_minimums {
                scales.add_minimums(run, group, &mut self.sums[token]);
            }
        }
        (self.group, self.products) = (group + 1, [[_mm256_setzero_si256(); HALVES]; TOKENS]);
    }
}
