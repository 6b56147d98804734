//! The kernel for many tokens. A panel of weights is unpacked once, into the first-level cache.

use std::arch::x86_64::*;
use std::ops::Range;

use crynux_protocol::description::{CHUNK_COLUMNS, TILE_ROWS};

use super::super::inputs::{Inputs, RUN_GROUPS, RUN_TERMS, Run, TILE_TOKENS, run_columns};
use super::super::{Kernel, STEP_COLUMNS};
use super::codes::{Chunk, Decoder, for_terms};
use super::scales::Scales;
use super::vectors::{HALVES, add_products, load_floats, prefetch, store_floats};
use super::vnni;

/// One run of inputs is multiplied by this many tiles while it is in the cache.
const BAND_TILES: usize = 4;

/// A run's columns of one tile.
#[repr(C, align(64))]
pub struct Panel {
    /// Without their zero points.
    pub weights: [[__m256i; HALVES]; RUN_TERMS],
    pub scales: Scales,
    pub groups: usize,
    pub group_terms: usize,
    uses_vnni: bool,
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn gemm<const BITS: usize, const IS_INTEGER: bool, const IS_FP8: bool>(
    kernel: &Kernel,
    tiles: &[u8],
    inputs: &[Inputs],
    sums: &mut [f32],
    stride: usize,
) {
    let (tile_bytes, decoder) = (kernel.tiles.tile_bytes(), Decoder::new(kernel));
    let mut panel = Panel {
        weights: [[_mm256_setzero_si256(); HALVES]; RUN_TERMS],
        scales: Scales::new(kernel, decoder.zero),
        groups: 0,
        group_terms: kernel.group_columns * RUN_TERMS / run_columns(IS_FP8),
        uses_vnni: kernel.uses_vnni,
    };
    for (band, tiles) in tiles.chunks(BAND_TILES * tile_bytes).enumerate() {
        for (run, columns) in kernel.runs().enumerate() {
            for (index, tile) in (band * BAND_TILES..).zip(tiles.chunks(tile_bytes)) {
                panel.unpack::<BITS, IS_INTEGER>(kernel, &decoder, tile, &columns);
                let mut start = index * TILE_ROWS;
                for inputs in inputs {
                    panel.multiply::<IS_FP8>(inputs.runs(run), &mut sums[start..], stride);
                    start += inputs.tokens() * stride;
                }
            }
        }
    }
}

impl Panel {
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn unpack<const BITS: usize, const IS_INTEGER: bool>(
        &mut self,
        kernel: &Kernel,
        decoder: &Decoder,
        tile: &[u8],
        columns: &Range<usize>,
    ) {
        let shift = kernel.group_columns.trailing_zeros();
        self.scales.read(kernel, tile, columns);
        self.groups = columns.len() >> shift;
        let (terms, bytes) =
            (Chunk::<BITS, IS_INTEGER>::STEP_TERMS, Chunk::<BITS, IS_INTEGER>::BYTES);
        let chunks = self.weights.chunks_exact_mut(2 * terms).take(columns.len() / CHUNK_COLUMNS);
        for (index, weights) in chunks.enumerate() {
            let first = index * CHUNK_COLUMNS;
            // The same columns of the next band.
            let ahead = BAND_TILES * tile.len() + kernel.bytes_before(columns.start + first);
            prefetch(tile, ahead, bytes);
            let chunk = decoder.chunk(kernel.block_at(tile, columns.start + first));
            let zeros = |step: usize| &self.scales.zeros[(first + step * STEP_COLUMNS) >> shift];
            unpack_step::<0, BITS, IS_INTEGER>(&chunk, zeros(0), &mut weights[..terms]);
            unpack_step::<1, BITS, IS_INTEGER>(&chunk, zeros(1), &mut weights[terms..]);
        }
    }

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn multiply<const IS_FP8: bool>(&self, runs: &[Run], sums: &mut [f32], stride: usize) {
        match runs.len() {
            1 => self.tile::<1, IS_FP8>(runs, sums, stride),
            2 => self.tile::<2, IS_FP8>(runs, sums, stride),
            3 => self.tile::<3, IS_FP8>(runs, sums, stride),
            4 => self.tile::<4, IS_FP8>(runs, sums, stride),
            5 => self.tile::<5, IS_FP8>(runs, sums, stride),
            _ => self.tile::<TILE_TOKENS, IS_FP8>(runs, sums, stride),
        }
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    fn tile<const TOKENS: usize, const IS_FP8: bool>(
        &self,
        runs: &[Run],
        sums: &mut [f32],
        stride: usize,
    ) {
        if self.uses_vnni {
            // SAFETY: the processor has the features.
            return unsafe { vnni::tile::<TOKENS, IS_FP8>(self, runs, sums, stride) };
        }
        let runs = &runs[..TOKENS];
        let mut own = [[_mm256_setzero_ps(); HALVES]; TOKENS];
        for token in 0..TOKENS {
            own[token] = load_floats(&sums[token * stride..]);
        }
        for group in 0..self.groups.min(RUN_GROUPS) {
            let mut products = [[_mm256_setzero_si256(); HALVES]; TOKENS];
            for term in group * self.group_terms..RUN_TERMS.min((group + 1) * self.group_terms) {
                for token in 0..TOKENS {
                    for half in 0..HALVES {
                        let (weights, input) = (self.weights[term][half], runs[token].terms[term]);
                        products[token][half] =
                            add_products::<IS_FP8>(weights, input, products[token][half]);
                    }
                }
            }
            for token in 0..TOKENS {
                self.scales.add_group::<IS_FP8>(
                    products[token],
                    &runs[token],
                    group,
                    &mut own[token],
                );
            }
            if self.scales.has_minimums {
                for token in 0..TOKENS {
                    self.scales.add_minimums(&runs[token], group, &mut own[token]);
                }
            }
        }
        for token in 0..TOKENS {
            store_floats(own[token], &mut sums[token * stride..]);
        }
    }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn unpack_step<const STEP: usize, const BITS: usize, const IS_INTEGER: bool>(
    chunk: &Chunk<BITS, IS_INTEGER>,
    zeros: &[__m256i; HALVES],
    weights: &mut [[__m256i; HALVES]],
) {
    for half in 0..HALVES {
        let both = _mm256_or_si256(zeros[half], _mm256_slli_epi32::<16>(zeros[half]));
        for_terms!(term in Chunk::<BITS, IS_INTEGER>::STEP_TERMS => {
            weights[term][half] = _mm256_sub_epi16(chunk.operands(STEP, term, half), both);
        });
    }
}
