//! Turns a block's codes into operands: for eight rows, a pair of int16 each, or one float32.
//!
//! `BITS` and `IS_INTEGER` name the codes. Other codes of 4 bits are looked up, and of 8 are FP8.

use std::arch::x86_64::*;

use crynux_protocol::description::{CHUNK_COLUMNS, Codes, Offset, TILE_ROWS};

use super::super::{Kernel, STEP_COLUMNS};
use super::vectors::{HALVES, load, load_16};
use crate::minifloat::E2M1_VALUES;
use crate::row::IQ4_VALUES;

const LANES: usize = 4;

/// One word of every row: `[half, lane]`.
type Words = [[[u8; 32]; LANES]; HALVES];

/// A `for` over the terms of a step, written out so that every shift and offset is a constant.
macro_rules! for_terms {
    ($term:ident in $count:expr => $body:block) => {
        for_terms!($term in $count => $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($term:ident in $count:expr => $body:block, $($index:literal)*) => {
        $(if const { $index < $count } {
            let $term = $index;
            $body
        })*
    };
}
pub(super) use for_terms;

/// What unpacking needs beside the codes.
#[derive(Clone, Copy)]
pub struct Decoder {
    table: __m256i,
    /// The operand that stands for zero, unless each group has its own.
    pub zero: i32,
    /// Where the second plane starts, in [`Words`].
    second_plane: usize,
}

/// The words that hold 32 columns.
pub struct Chunk<'a, const BITS: usize, const IS_INTEGER: bool> {
    /// Each step's words of the first plane, and then both steps' of the second.
    words: [&'a Words; 3],
    /// In its block.
    index: usize,
    table: __m256i,
}

impl Decoder {
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn new(kernel: &Kernel) -> Self {
        let format = kernel.tiles.format;
        let values = match format.codes {
            Codes::E2m1 => const { doubled(E2M1_VALUES) },
            _ => IQ4_VALUES,
        };
        // The table is unsigned, and a lookup leaves its first entry in an operand's high byte.
        let bias = -i32::from(values.into_iter().fold(0, i8::min));
        let table = values.map(|value| (i32::from(value) + bias) as u8);
        let zero = match (format.codes, format.offset()) {
            (Codes::Integer { bits }, Offset::None) => 1 << (bits - 1),
            (Codes::Integer { .. } | Codes::E4m3, _) => 0,
            (Codes::E2m1 | Codes::Iq4, _) => bias + 256 * i32::from(table[0]),
        };
        let first_plane = TILE_ROWS * kernel.tiles.layout.columns * format.codes.planes()[0] / 8;
        let table = _mm256_broadcastsi128_si256(load_16(&table));
        Self { table, zero, second_plane: first_plane / size_of::<Words>() }
    }

    /// The chunk that starts at a block's `column`.
    #[inline(always)]
    pub fn chunk<'a, const BITS: usize, const IS_INTEGER: bool>(
        &self,
        (block, column): (&'a [u8], usize),
    ) -> Chunk<'a, BITS, IS_INTEGER> {
        let all: &[Words] = block.as_chunks().0.as_chunks().0.as_chunks().0;
        let ([low, high], index) = (Chunk::<BITS, IS_INTEGER>::PLANES, column / CHUNK_COLUMNS);
        let first = index * low / 4;
        let rest = if high == 0 { first } else { self.second_plane + index * high / 4 };
        Chunk { words: [&all[first], &all[first + low / 8], &all[rest]], index, table: self.table }
    }
}

impl<const BITS: usize, const IS_INTEGER: bool> Chunk<'_, BITS, IS_INTEGER> {
    const PLANES: [usize; 2] = [1 << BITS.ilog2(), BITS - (1 << BITS.ilog2())];
    const IS_FP8: bool = BITS == 8 && !IS_INTEGER;
    /// The terms that a step's 16 columns make.
    pub const STEP_TERMS: usize = if Self::IS_FP8 { STEP_COLUMNS } else { STEP_COLUMNS / 2 };
    pub const BYTES: usize = TILE_ROWS * CHUNK_COLUMNS * BITS / 8;

    /// The weights for one term of the first or second step. The arguments are meant to be constants.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn operands(&self, step: usize, term: usize, half: usize) -> __m256i {
        let (lane, own) = (term / (Self::STEP_TERMS / LANES), term % (Self::STEP_TERMS / LANES));
        let words = load(&self.words[step][half][lane]);
        if Self::IS_FP8 {
            return fp8(words, own);
        }
        let ([low, high], pair) = (Self::PLANES, 2 * step + own);
        let codes = self.field(words, low, pair);
        if !IS_INTEGER {
            return _mm256_shuffle_epi8(self.table, codes);
        }
        if high == 0 {
            return codes;
        }
        let rest = self.field(load(&self.words[2][half][lane]), high, pair);
        _mm256_or_si256(codes, _mm256_sll_epi16(rest, _mm_cvtsi32_si128(low as i32)))
    }

    /// One of a lane's four pairs, from a plane of `bits`. Narrow planes' words hold several chunks.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn field(&self, words: __m256i, bits: usize, pair: usize) -> __m256i {
        let to_chunk = _mm256_set1_epi32((self.index * 4 * bits % 16) as i32);
        let to_pair = _mm_cvtsi32_si128((pair * bits % 16) as i32);
        let shifted = _mm256_srl_epi16(_mm256_srlv_epi32(words, to_chunk), to_pair);
        _mm256_and_si256(shifted, _mm256_set1_epi16((1 << bits) - 1))
    }
}

/// One of a word's four columns, as floats 256 times too small.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn fp8(words: __m256i, column: usize) -> __m256i {
    let to_high_bytes = _mm256_add_epi16(
        _mm256_broadcastsi128_si256(_mm_setr_epi8(
            -1, 0, -1, 4, -1, 8, -1, 12, -1, 2, -1, 6, -1, 10, -1, 14,
        )),
        _mm256_set1_epi16((column as i16 / 2) << 8),
    );
    let pair = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(words, to_high_bytes));
    let halves = e4m3_as_f16(pair);
    _mm256_castps_si256(_mm256_cvtph_ps(match column % 2 {
        0 => _mm256_castsi256_si128(halves),
        _ => _mm256_extracti128_si256::<1>(halves),
    }))
}

/// From the high bytes, to values 256 times too small.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn e4m3_as_f16(codes: __m256i) -> __m256i {
    // The shift copies the sign into the exponent's top bit, and only NaN carries into that.
    let shifted = _mm256_srai_epi16::<1>(codes);
    let carried = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
    _mm256_xor_si256(shifted, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000)))
}

const fn doubled(values: [f32; 16]) -> [i8; 16] {
    let (mut integers, mut code) = ([0; 16], 0);
    while code < 16 {
        integers[code] = (2.0 * values[code]) as i8;
        code += 1;
    }
    integers
}
