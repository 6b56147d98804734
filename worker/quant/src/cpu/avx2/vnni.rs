//! The kernels for several tokens in AVX-512, where a register has all rows of a tile. Each lane
//! gets the same operations as in AVX2.

use std::arch::x86_64::*;
use std::mem::transmute;

use crynux_protocol::description::{CHUNK_COLUMNS, TILE_ROWS};

use super::super::inputs::{Inputs, RUN_GROUPS, RUN_TERMS, Run};
use super::super::{Kernel, STEP_COLUMNS};
use super::codes::{Chunk, Decoder, for_terms};
use super::gemm::Panel;
use super::gemv::PREFETCH_BYTES;
use super::scales::Scales;
use super::vectors::{HALVES, prefetch, store_floats};

pub fn has_vnni() -> bool {
    is_x86_feature_detected!("avx512vnni")
}

/// As `gemv::gemv`.
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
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
                    tally.end_group::<IS_FP8>(true);
                }
                tally.add_step::<1, BITS, IS_INTEGER, IS_FP8>(&chunk, 2 * terms * index + terms);
                if (first + CHUNK_COLUMNS) & (kernel.group_columns - 1) == 0 {
                    tally.end_group::<IS_FP8>(true);
                }
            }
            tally.store(sums, stride);
        }
    }
}

/// As `Panel::tile`.
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
pub fn tile<const TOKENS: usize, const IS_FP8: bool>(
    panel: &Panel,
    runs: &[Run],
    sums: &mut [f32],
    stride: usize,
) {
    let mut tally = Tally::<TOKENS>::new(&panel.scales, runs, sums, stride);
    for group in 0..panel.groups.min(RUN_GROUPS) {
        let first = group * panel.group_terms;
        for pair in first / 2..RUN_TERMS.min(first + panel.group_terms) / 2 {
            for term in [2 * pair, 2 * pair + 1] {
                // SAFETY: the sizes are equal, and any bits are an integer.
                let weights = unsafe { transmute::<[__m256i; 2], __m512i>(panel.weights[term]) };
                tally.add_term::<IS_FP8>(weights, term);
            }
        }
        tally.end_group::<IS_FP8>(false);
    }
    tally.store(sums, stride);
}

/// A tile's sums, partway through a run.
struct Tally<'a, const TOKENS: usize> {
    scales: &'a Scales,
    runs: &'a [Run; TOKENS],
    group: usize,
    /// Those of the current group. Integers alternate between two, so that none waits for the last.
    products: [[__m512i; TOKENS]; 2],
    sums: [__m512; TOKENS],
}

impl<'a, const TOKENS: usize> Tally<'a, TOKENS> {
    /// This must be inlined for the sums to stay in registers, and so can have no features.
    #[inline(always)]
    fn new(scales: &'a Scales, runs: &'a [Run], all: &[f32], stride: usize) -> Self {
        let runs = runs.first_chunk().expect("each token has a run");
        // SAFETY: any bits are a vector.
        let (products, mut sums): (_, [__m512; TOKENS]) = unsafe { std::mem::zeroed() };
        for token in 0..TOKENS {
            let own = &all[token * stride..][..TILE_ROWS];
            // SAFETY: the slice has the 16 floats.
            sums[token] = unsafe { own.as_ptr().cast::<__m512>().read_unaligned() };
        }
        Self { scales, runs, group: 0, products, sums }
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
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
            let low = _mm512_castsi256_si512(chunk.operands(STEP, term, 0));
            let weights = _mm512_inserti64x4::<1>(low, chunk.operands(STEP, term, 1));
            self.add_term::<IS_FP8>(weights, first_term + term);
        });
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
    fn add_term<const IS_FP8: bool>(&mut self, weights: __m512i, term: usize) {
        for token in 0..TOKENS {
            let inputs = _mm512_set1_epi32(i32::from_le_bytes(self.runs[token].terms[term]));
            let sum = &mut self.products[if IS_FP8 { 0 } else { term % 2 }][token];
            *sum = match IS_FP8 {
                true => _mm512_castps_si512(_mm512_fmadd_ps(
                    _mm512_castsi512_ps(weights),
                    _mm512_castsi512_ps(inputs),
                    _mm512_castsi512_ps(*sum),
                )),
                false => _mm512_dpwssd_epi32(*sum, weights, inputs),
            };
        }
    }

    /// `has_zeros` says that the weights still had their zero points.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
    fn end_group<const IS_FP8: bool>(&mut self, has_zeros: bool) {
        let Self { scales, runs, group, products: [even, odd], .. } = *self;
        // SAFETY: the sizes are equal, and any bits are an integer.
        let zeros = unsafe { transmute::<[__m256i; HALVES], __m512i>(scales.zeros[group]) };
        for token in 0..TOKENS {
            let (run, sum) = (&runs[token], &mut self.sums[token]);
            let mut integers = _mm512_add_epi32(even[token], odd[token]);
            if has_zeros {
                let excess = _mm512_mullo_epi32(zeros, _mm512_set1_epi32(run.sums[group]));
                integers = _mm512_sub_epi32(integers, excess);
            }
            let products = match IS_FP8 {
                true => _mm512_castsi512_ps(even[token]),
                false => _mm512_cvtepi32_ps(integers),
            };
            let scale =
                _mm512_mul_ps(join(scales.scales[group]), _mm512_set1_ps(run.scales[group]));
            *sum = _mm512_fmadd_ps(products, scale, *sum);
            if scales.has_minimums {
                let total = _mm512_set1_ps(run.totals[group]);
                *sum = _mm512_fmadd_ps(join(scales.minimums[group]), total, *sum);
            }
        }
        (self.group, self.products) = (group + 1, [[_mm512_setzero_si512(); TOKENS]; 2]);
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
    fn store(self, all: &mut [f32], stride: usize) {
        for token in 0..TOKENS {
            // SAFETY: the sizes are equal, and any bits are a float.
            let halves = unsafe { transmute::<__m512, [__m256; HALVES]>(self.sums[token]) };
            store_floats(halves, &mut all[token * stride..]);
        }
    }
}

#[inline(always)]
fn join(halves: [__m256; HALVES]) -> __m512 {
    // SAFETY: the sizes are equal, and any bits are a float.
    unsafe { transmute(halves) }
}
