//! Loads, stores, and the arithmetic that the two kernels share. A vector has eight rows.

use std::arch::x86_64::*;

use crynux_protocol::description::TILE_ROWS;

/// The halves of a tile.
pub const HALVES: usize = 2;

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn load(bytes: &[u8; 32]) -> __m256i {
    // SAFETY: the array has the 32 bytes.
    unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn load_16(bytes: &[u8; 16]) -> __m128i {
    // SAFETY: the array has the 16 bytes.
    unsafe { _mm_loadu_si128(bytes.as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn load_8(bytes: &[u8; 8]) -> __m128i {
    _mm_cvtsi64_si128(i64::from_le_bytes(*bytes))
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn load_floats(floats: &[f32]) -> [__m256; HALVES] {
    // SAFETY: the slice has the 16 floats.
    unsafe { floats[..TILE_ROWS].as_ptr().cast::<[__m256; HALVES]>().read_unaligned() }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn store_floats(vectors: [__m256; HALVES], floats: &mut [f32]) {
    // SAFETY: the slice has the 16 floats.
    unsafe { floats[..TILE_ROWS].as_mut_ptr().cast::<[__m256; HALVES]>().write_unaligned(vectors) }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn store(vector: __m256i, bytes: &mut [u8; 32]) {
    // SAFETY: the array has the 32 bytes.
    unsafe { _mm256_storeu_si256(bytes.as_mut_ptr().cast(), vector) }
}

/// Prefetches `count` bytes and a line more, for their scales. This is only a hint, so they may lie
/// past the end.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn prefetch(bytes: &[u8], offset: usize, count: usize) {
    for line in 0..=count / 64 {
        _mm_prefetch::<_MM_HINT_T0>(bytes.as_ptr().wrapping_add(offset + 64 * line).cast());
    }
}

/// Adds the products of one term. For FP8 all three vectors hold floats.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn add_products<const IS_FP8: bool>(weights: __m256i, term: [u8; 4], sum: __m256i) -> __m256i {
    let inputs = _mm256_set1_epi32(i32::from_le_bytes(term));
    if !IS_FP8 {
        return _mm256_add_epi32(sum, _mm256_madd_epi16(weights, inputs));
    }
    let (weights, inputs) = (_mm256_castsi256_ps(weights), _mm256_castsi256_ps(inputs));
    _mm256_castps_si256(_mm256_fmadd_ps(weights, inputs, _mm256_castsi256_ps(sum)))
}
