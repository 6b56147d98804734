//! Helpers for the tests of the CPU kernels.

use std::ops::Range;

use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use tch::{Kind, Tensor};

use super::super::element::Element;
use crate::sys::host_memory::bytes;

/// Runs `$body` with `$simd` as the instruction set that a rank would pick.
macro_rules! with_best_simd {
    (|$simd:ident| $body:expr) => {
        match $crate::numerics::invariant::cpu::avx2::Avx2::detect() {
            Some($simd) => $body,
            None => {
                let $simd = $crate::numerics::invariant::cpu::simd::Portable;
                $body
            }
        }
    };
}
pub(super) use with_best_simd;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Values between -1 and 1. libtorch's generator is shared by all tests, so it would not repeat.
pub fn noise<E: Element>(seed: usize, shape: &[usize]) -> Tensor {
    let mut state = seed as u64;
    let values = (0..shape.iter().product()).map(|_: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 32) as i32 as f32 / i32::MAX as f32
    });
    let shape = Vec::from_iter(shape.iter().map(|&size| size as i64));
    Tensor::from_slice(&Vec::from_iter(values)).reshape(shape).to_kind(E::KIND)
}

/// Full of NaN, so that a value that is left out shows.
pub fn unwritten<E: Element>(shape: &[usize]) -> Tensor {
    noise::<E>(0, shape).fill(f64::NAN)
}

pub fn cut(tensor: &Tensor, dimension: i64, range: &Range<usize>) -> Tensor {
    tensor.narrow(dimension, range.start as i64, range.len() as i64).contiguous()
}

pub fn exact(tensor: &Tensor) -> Tensor {
    tensor.to_kind(Kind::Double)
}

#[track_caller]
pub fn assert_same_bits(left: &Tensor, right: &Tensor) {
    assert_eq!(left.size(), right.size());
    assert!(bytes(left) == bytes(right), "{left}\n{right}");
}

/// Allows one rounding to the type of `found`, and `slack` for the float32 sums before it.
#[track_caller]
pub fn assert_close(found: &Tensor, expected: &Tensor, slack: f64) {
    let digits = match found.kind() {
        Kind::BFloat16 => 8,
        Kind::Half => 11,
        _ => 21,
    };
    assert_eq!(found.size(), expected.size());
    let is_close = exact(found).allclose(expected, 0.5f64.powi(digits), slack, false);
    assert!(is_close, "off by {}", (exact(found) - expected).abs().max());
}

/// A range within `0..count` that is not empty.
pub fn some_of(count: usize, one_end: Index, other_end: Index) -> Range<usize> {
    let (one, other) = (one_end.index(count), other_end.index(count));
    one.min(other)..one.max(other) + 1
}
