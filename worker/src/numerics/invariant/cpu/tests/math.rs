//! Tests of the elementwise functions, norms and conversions.

use crynux_protocol::description::{Activation, Norm, NormKind};
use half::{bf16, f16};
use tch::Tensor;

use super::super::element::{Element, elements, elements_mut, narrow, widen};
use super::super::math;
use super::super::simd::{Portable, Simd};
use super::support::*;

/// What `$work` makes of `$input`, which must be the same in each instruction set.
macro_rules! apply {
    ($input:expr, |$simd:ident, $values:ident| $work:expr) => {{
        let (mut portable, mut best) = ($input.copy(), $input.copy());
        let ($simd, $values) = (Portable, elements_mut::<f32>(&mut portable));
        $work;
        let $values = elements_mut::<f32>(&mut best);
        with_best_simd!(|$simd| $simd.vectorize(
            #[inline(always)]
            || $work
        ));
        assert_same_bits(&portable, &best);
        best
    }};
}

#[test]
fn exp_is_within_two_units_and_saturates() {
    for x in (-87_000..88_000).map(|step| step as f32 / 1000.0) {
        let error = f64::from(math::exp(x)) / f64::from(x).exp() - 1.0;
        assert!(error.abs() <= f64::from(f32::EPSILON), "{x}: {error}");
    }
    let edges = [f32::NEG_INFINITY, -100.0, 0.0, 100.0].map(math::exp);
    assert_eq!(edges, [0.0, 0.0, 1.0, f32::INFINITY]);
    assert!(math::exp(f32::NAN).is_nan());
}

#[test]
fn activations_agree_with_float64() {
    let input = noise::<f32>(1, &[4001]).pow_tensor_scalar(5) * 200.0;
    for (activation, expected) in [
        (Activation::Silu, exact(&input).silu()),
        (Activation::Gelu, exact(&input).gelu("none")),
        (Activation::GeluNew, exact(&input).gelu("tanh")),
        (Activation::GeluTanh, exact(&input).gelu("tanh")),
        (Activation::Relu, exact(&input).relu()),
    ] {
        let found = apply!(input, |_simd, values| math::activate(activation, values));
        assert_close(&found, &expected, 5e-7);
    }
}

#[test]
fn norms_agree_with_float64() {
    for size in [1, 7, 64, 577] {
        let (input, scale) = (noise::<f32>(1, &[size]) + 0.5, noise::<f32>(2, &[size]));
        let (x, weight, epsilon) = (exact(&input), exact(&scale), 0.01);
        for (kind, expected) in [
            (NormKind::Rms, &x * (x.square().mean(None) + epsilon).rsqrt() * &weight),
            (NormKind::Layer, x.layer_norm([size as i64], Some(&weight), None, epsilon, false)),
        ] {
            let (norm, scale) = (Norm { kind, epsilon }, elements(&scale));
            let found = apply!(input, |simd, values| math::normalize(simd, norm, scale, values));
            assert_close(&found, &expected, 2e-7);
        }
    }
}

#[test]
fn a_rotation_pairs_the_halves() {
    let mut head = [1.0, 2.0, 3.0, 4.0];
    // A quarter turn for the first pair, and a half turn for the second.
    math::apply_rope(&[0.0, -1.0, 1.0, 0.0], &mut head);
    assert_eq!(head, [-3.0, -2.0, 1.0, -4.0]);
}

fn check_conversions<E: Element>(simd: impl Simd) {
    // Every upper half, with lower halves at and beside the ties of both types.
    let lower = [0, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff];
    let bits = (0..=0xffff).flat_map(|upper: u32| lower.map(|lower| upper << 16 | lower));
    let wide = Tensor::from_slice(&Vec::from_iter(bits.skip(1).map(f32::from_bits)));
    let (mut rounded, mut back) = (wide.zeros_like().to_kind(E::KIND), wide.zeros_like());
    narrow(simd, elements(&wide), elements_mut::<E>(&mut rounded));
    widen(simd, elements::<E>(&rounded), elements_mut(&mut back));
    assert!(back.allclose(&wide.to_kind(E::KIND).to_kind(back.kind()), 0.0, 0.0, true));
}

#[test]
fn values_round_as_in_libtorch() {
    check_conversions::<f16>(Portable);
    check_conversions::<bf16>(Portable);
    with_best_simd!(|simd| check_conversions::<f16>(simd));
    with_best_simd!(|simd| check_conversions::<bf16>(simd));
}
