//! A tile's scales, zero points and minimums, as vectors.

use std::arch::x86_64::*;
use std::ops::Range;

use crynux_protocol::description::{BlockLayout, DType, Groups, Offset, Scale, TILE_ROWS};

use super::super::Kernel;
use super::super::inputs::{RUN_GROUPS, Run};
use super::codes::e4m3_as_f16;
use super::vectors::{HALVES, load, load_8, load_16};
use crate::minifloat::E8M0_SMALLEST;

type Floats = [__m256; HALVES];

/// What applies to each group of a run.
#[repr(C, align(64))]
pub struct Scales {
    pub scales: [Floats; RUN_GROUPS],
    pub minimums: [Floats; RUN_GROUPS],
    /// The operand that stands for zero.
    pub zeros: [[__m256i; HALVES]; RUN_GROUPS],
    pub has_minimums: bool,
}

impl Scales {
    /// `zero` holds unless the format has zero points.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn new(kernel: &Kernel, zero: i32) -> Self {
        Self {
            scales: [[_mm256_set1_ps(1.0); HALVES]; RUN_GROUPS],
            minimums: [[_mm256_setzero_ps(); HALVES]; RUN_GROUPS],
            zeros: [[_mm256_set1_epi32(zero); HALVES]; RUN_GROUPS],
            has_minimums: kernel.tiles.format.offset() == Offset::Minimum,
        }
    }

    /// Reads those of a run's `columns`.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn read(&mut self, kernel: &Kernel, tile: &[u8], columns: &Range<usize>) {
        let Some(Groups { columns: stored, scale: kind, offset }) = kernel.tiles.format.groups
        else {
            return;
        };
        let BlockLayout { scales, offsets, multipliers, .. } = kernel.tiles.layout;
        let run = RunGroups { kernel, tile, columns, shift: stored.ilog2() };
        let nested = |[a, b]: [__m256i; HALVES], block: &[u8], which: usize| {
            let [of_a, of_b] = float16(&block[multipliers..], which);
            [_mm256_mul_ps(_mm256_cvtepi32_ps(a), of_a), _mm256_mul_ps(_mm256_cvtepi32_ps(b), of_b)]
        };
        let parts = [(&mut self.scales, scales), (&mut self.minimums, offsets)];
        for (which, (all, at)) in (0..=usize::from(self.has_minimums)).zip(parts) {
            match kind {
                Scale::Float(DType::Float32) => {
                    run.fill(all, |it, index| float32(&it[at..], index))
                }
                Scale::Float(DType::Float16) => {
                    run.fill(all, |it, index| float16(&it[at..], index))
                }
                Scale::Float(DType::BFloat16) => {
                    run.fill(all, |it, index| bfloat16(&it[at..], index))
                }
                Scale::E8m0 => run.fill(all, |it, index| e8m0(&it[at..], index)),
                Scale::E4m3 => run.fill(all, |it, index| e4m3(&it[at..], index)),
                Scale::Nested => {
                    run.fill(all, |it, index| nested(signed(&it[at..], index), it, which))
                }
                Scale::NestedNibble => {
                    run.fill(all, |it, index| {
                        nested(nibbles(&it[scales..], index, which), it, which)
                    });
                }
            }
        }
        if offset == Offset::ZeroPoint {
            run.fill(&mut self.zeros, |block, index| unsigned(&block[offsets..], index));
        }
    }

    /// Scales the products of a group of `run`, and adds them to `sums`.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn add_group<const IS_FP8: bool>(
        &self,
        products: [__m256i; HALVES],
        run: &Run,
        group: usize,
        sums: &mut Floats,
    ) {
        for half in 0..HALVES {
            let products = match IS_FP8 {
                true => _mm256_castsi256_ps(products[half]),
                false => _mm256_cvtepi32_ps(products[half]),
            };
            let scale = _mm256_mul_ps(self.scales[group][half], _mm256_set1_ps(run.scales[group]));
            sums[half] = _mm256_fmadd_ps(products, scale, sums[half]);
        }
    }

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn add_minimums(&self, run: &Run, group: usize, sums: &mut Floats) {
        let total = _mm256_set1_ps(run.totals[group]);
        for half in 0..HALVES {
            sums[half] = _mm256_fmadd_ps(self.minimums[group][half], total, sums[half]);
        }
    }
}

struct RunGroups<'a> {
    kernel: &'a Kernel,
    tile: &'a [u8],
    columns: &'a Range<usize>,
    /// From a column to its stored group, which may be wider than the kernel's.
    shift: u32,
}

impl RunGroups<'_> {
    /// `read` takes a block, and a group's index in it.
    #[inline(always)]
    fn fill<T>(&self, all: &mut [T; RUN_GROUPS], read: impl Fn(&[u8], usize) -> T) {
        let mut first = self.columns.start;
        for own in all {
            if first >= self.columns.end {
                break;
            }
            let (block, column) = self.kernel.block_at(self.tile, first);
            *own = read(block, column >> self.shift);
            first += self.kernel.group_columns;
        }
    }
}

#[inline(always)]
fn halves<const BYTES: usize>(all: &[u8], group: usize) -> &[[u8; BYTES]; HALVES] {
    &all.as_chunks().0.as_chunks().0[group]
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn float32(all: &[u8], group: usize) -> Floats {
    let [a, b] = halves(all, group);
    [_mm256_castsi256_ps(load(a)), _mm256_castsi256_ps(load(b))]
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn float16(all: &[u8], group: usize) -> Floats {
    let [a, b] = halves(all, group);
    [_mm256_cvtph_ps(load_16(a)), _mm256_cvtph_ps(load_16(b))]
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn bfloat16(all: &[u8], group: usize) -> Floats {
    let widen = |bytes| _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(load_16(bytes)));
    let [a, b] = halves(all, group);
    [_mm256_castsi256_ps(widen(a)), _mm256_castsi256_ps(widen(b))]
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn e8m0(all: &[u8], group: usize) -> Floats {
    let smallest = _mm256_set1_epi32(E8M0_SMALLEST as i32);
    let widen = |codes| _mm256_max_epi32(_mm256_slli_epi32::<23>(codes), smallest);
    let [a, b] = unsigned(all, group);
    [_mm256_castsi256_ps(widen(a)), _mm256_castsi256_ps(widen(b))]
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn e4m3(all: &[u8], group: usize) -> Floats {
    let codes = _mm256_cvtepu8_epi16(load_16(&all.as_chunks::<TILE_ROWS>().0[group]));
    let both = e4m3_as_f16(_mm256_slli_epi16::<8>(codes));
    let widen = |half| _mm256_mul_ps(_mm256_cvtph_ps(half), _mm256_set1_ps(256.0));
    [widen(_mm256_castsi256_si128(both)), widen(_mm256_extracti128_si256::<1>(both))]
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn signed(all: &[u8], group: usize) -> [__m256i; HALVES] {
    let [a, b] = halves(all, group);
    [_mm256_cvtepi8_epi32(load_8(a)), _mm256_cvtepi8_epi32(load_8(b))]
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn unsigned(all: &[u8], group: usize) -> [__m256i; HALVES] {
    let [a, b] = halves(all, group);
    [_mm256_cvtepu8_epi32(load_8(a)), _mm256_cvtepu8_epi32(load_8(b))]
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn nibbles(all: &[u8], group: usize, which: usize) -> [__m256i; HALVES] {
    let (shift, mask) = (_mm256_set1_epi32(4 * which as i32), _mm256_set1_epi32(15));
    let nibble = |bytes| _mm256_and_si256(_mm256_srlv_epi32(bytes, shift), mask);
    let [a, b] = unsigned(all, group);
    [nibble(a), nibble(b)]
}
