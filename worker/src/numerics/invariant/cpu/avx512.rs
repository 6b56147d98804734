//! [`Registers`] of two vectors, in AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use tch::Kind;

use super::avx2::Avx2;
use super::element::Element;
use super::registers::Registers;
use super::simd::LANES;

/// Holding a value proves that the processor has AVX-512's F, BW, DQ and VL.
#[derive(Clone, Copy)]
pub struct Avx512(Avx2);

impl Avx512 {
    /// # Safety
    /// The processor must have the features.
    #[inline(always)]
    pub unsafe fn new(avx2: Avx2) -> Self {
        Self(avx2)
    }
}

impl Registers for Avx512 {
    type Register = __m512;
    const VECTORS: usize = 2;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn load<E: Element>(self, vectors: &[[E; LANES]]) -> __m512 {
        let both = vectors[..2].as_ptr();
        // SAFETY: `self` proves the features, and each load takes the bytes of the two vectors.
        unsafe {
            match E::KIND {
                Kind::Float => _mm512_loadu_ps(both.cast()),
                Kind::Half => _mm512_cvtph_ps(_mm256_loadu_si256(both.cast())),
                Kind::BFloat16 => {
                    let low_halves = _mm512_cvtepu16_epi32(_mm256_loadu_si256(both.cast()));
                    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(low_halves))
                }
                _ => {
                    let first = _mm512_castps256_ps512(E::load(self.0, &vectors[0]));
                    _mm512_insertf32x8::<1>(first, E::load(self.0, &vectors[1]))
                }
            }
        }
    }

    /// A broadcast is free in a load, so bfloat16 takes one operation.
    #[inline(always)]
    fn repeat<E: Element>(self, vector: &[E; LANES]) -> __m512 {
        // SAFETY: `self` proves the features, and a vector of bfloat16 has the 16 bytes.
        unsafe {
            if !matches!(E::KIND, Kind::BFloat16) {
                return _mm512_broadcast_f32x8(E::load(self.0, vector));
            }
            let copies = _mm512_broadcast_i32x4(_mm_loadu_si128(vector.as_ptr().cast()));
            let to_high_halves = _mm512_broadcast_i64x4(self.0.to_high_halves());
            _mm512_castsi512_ps(_mm512_shuffle_epi8(copies, to_high_halves))
        }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn vector(self, register: __m512, index: usize) -> [f32; LANES] {
        // SAFETY: the sizes are equal, and any bits are a float.
        unsafe { transmute::<__m512, [[f32; LANES]; 2]>(register)[index] }
    }
}
