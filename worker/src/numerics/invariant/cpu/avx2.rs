//! [`Simd`] in AVX2, FMA and F16C.

use std::arch::x86_64::*;
use std::mem::transmute;

use crynux_quant::cpu::{has_avx2, has_avx512};
use half::{bf16, f16};

use super::avx512::Avx512;
use super::simd::{LANES, Simd};

#[derive(Clone, Copy)]
pub struct Avx2 {
    has_avx512: bool,
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        has_avx2().then(|| Self { has_avx512: has_avx512() })
    }

    #[cfg(test)]
    pub fn without_avx512(self) -> Self {
        Self { has_avx512: false }
    }

    /// The byte shuffle that widens a vector of bfloat16, from a copy in each half of a register.
    #[inline(always)]
    pub fn to_high_halves(self) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe {
            _mm256_setr_epi16(
                -1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, -1, 0x908, -1, 0xb0a, -1, 0xd0c, -1,
                0xf0e,
            )
        }
    }
}

impl Simd for Avx2 {
    type Vector = __m256;
    const IS_AVX2: bool = true;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    fn load_f32(self, values: &[f32; LANES]) -> __m256 {
        // SAFETY: `self` proves the features, and the array has the 32 bytes.
        unsafe { _mm256_loadu_ps(values.as_ptr()) }
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> __m256 {
        // SAFETY: `self` proves the features, and the array has the 16 bytes.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(values.as_ptr().cast())) }
    }

    /// A broadcast is free in a load, so this is one operation where extending and shifting is two.
    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> __m256 {
        // SAFETY: `self` proves the features, and the array has the 16 bytes.
        unsafe {
            let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(values.as_ptr().cast()));
            _mm256_castsi256_ps(_mm256_shuffle_epi8(twice, self.to_high_halves()))
        }
    }

    #[inline(always)]
    fn to_f32(self, vector: __m256) -> [f32; LANES] {
        // SAFETY: the sizes are equal, and any bits are a float.
        unsafe { transmute(vector) }
    }

    #[inline(always)]
    fn to_f16(self, vector: __m256) -> [f16; LANES] {
        // SAFETY: `self` proves the features, the sizes are equal, and any bits are a float.
        unsafe { transmute(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector)) }
    }

    #[inline(always)]
    fn add(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_add_ps(a, b) }
    }

    #[inline(always)]
    fn max(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_max_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn totals(self, [a, b, c, d]: [__m256; 4]) -> [f32; 4] {
        // SAFETY: `self` proves the features, the sizes are equal, and any bits are a float.
        unsafe {
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
            let (low, high) = (_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves));
            transmute(_mm_add_ps(low, high))
        }
    }

    #[inline(always)]
    fn transpose(self, mut rows: [__m256; LANES]) -> [__m256; LANES] {
        // SAFETY: `self` proves the features.
        unsafe {
            // Interleaving twice transposes each 4 × 4 quarter. Then two quarters change places.
            for _ in 0..2 {
                let before = rows;
                for (to, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
                    rows[to] = _mm256_unpacklo_ps(before[from], before[from + 2]);
                    rows[to + 1] = _mm256_unpackhi_ps(before[from], before[from + 2]);
                }
            }
            for row in 0..4 {
                let (upper, lower) = (rows[row], rows[row + 4]);
                rows[row] = _mm256_permute2f128_ps::<0x20>(upper, lower);
                rows[row + 4] = _mm256_permute2f128_ps::<0x31>(upper, lower);
            }
        }
        rows
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn avx512(self) -> Option<Avx512> {
        // SAFETY: the processor has the features.
        self.has_avx512.then(|| unsafe { Avx512::new(self) })
    }
}
