//! Rounds a group of inputs to int16, as `portable::round` does.

use std::arch::x86_64::*;

use super::super::STEP_COLUMNS;
use super::super::inputs::scale_and_inverse;
use super::vectors::{load_floats, store};

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn round(values: &[f32], integers: &mut [[u8; 2]]) -> (f32, i32) {
    let (steps, mut largest) = (values.as_chunks::<STEP_COLUMNS>().0, _mm256_setzero_si256());
    for step in steps {
        for vector in load_floats(step) {
            let magnitudes = _mm256_andnot_ps(_mm256_set1_ps(-0.0), vector);
            largest = _mm256_max_epi32(largest, _mm256_castps_si256(magnitudes));
        }
    }
    let (scale, inverse) = scale_and_inverse(reduce(largest, |a, b| _mm_max_epi32(a, b)) as u32);
    let (inverse, mut sums) = (_mm256_set1_ps(inverse), _mm256_setzero_si256());
    for (step, bytes) in steps.iter().zip(integers.as_flattened_mut().as_chunks_mut().0) {
        let ([a, b], nearest) =
            (load_floats(step), |it| _mm256_cvtps_epi32(_mm256_mul_ps(it, inverse)));
        let saturated = _mm256_packs_epi32(nearest(a), nearest(b));
        store(_mm256_permute4x64_epi64::<0b11_01_10_00>(saturated), bytes);
        sums = _mm256_add_epi32(sums, _mm256_madd_epi16(saturated, _mm256_set1_epi16(1)));
    }
    (scale, reduce(sums, |a, b| _mm_add_epi32(a, b)))
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn reduce(vector: __m256i, join: impl Fn(__m128i, __m128i) -> __m128i) -> i32 {
    let four = join(_mm256_castsi256_si128(vector), _mm256_extracti128_si256::<1>(vector));
    let two = join(four, _mm_shuffle_epi32::<0b01_00_11_10>(four));
    _mm_cvtsi128_si32(join(two, _mm_shuffle_epi32::<0b10_11_00_01>(two)))
}
