//! Our kernels against libtorch's in float64. All but the first test need a card, and `--ignored`.

use tch::{Kind, Tensor};

use super::libtorch::Libtorch;
use super::{GroupNorm, Norm, Ops, fused, load};
use crate::kernels::test_support::{
    WITH_TURING, assert_close, assert_compiles, assert_kernels_exist, card, wide,
};

const KINDS: [Kind; 3] = [Kind::Half, Kind::BFloat16, Kind::Float];

#[test]
fn the_image_kernels_compile_for_every_card() {
    for (architecture, kind) in WITH_TURING.into_iter().zip(KINDS.into_iter().cycle()) {
        let binary = assert_compiles(&fused::build(kind), fused::SOURCE, architecture);
        assert_kernels_exist(include_str!("fused.rs"), &[binary]);
    }
}

fn for_each_kind(test: impl Fn(&dyn Ops, &dyn Fn(&[i64]) -> Tensor)) {
    for kind in KINDS {
        tch::manual_seed(0);
        let random = |shape: &[i64]| Tensor::randn(shape, (kind, card().torch()));
        test(load(card(), kind).unwrap().as_ref(), &random);
    }
}

fn norm([weight, bias]: &[Tensor; 2]) -> Norm<'_> {
    Norm { weight, bias, epsilon: 1e-5 }
}

#[test]
#[ignore = "needs a GPU"]
fn group_norms_are_right_for_any_slicing_and_far_from_zero() {
    // One pixel, a short last slice, a short last strip, wide groups, long slices, an odd width.
    let shapes = [
        ([2, 1, 1, 320], 32),
        ([2, 33, 31, 320], 32),
        ([1, 9, 15, 72], 4),
        ([2, 8, 8, 2560], 2),
        ([1, 520, 264, 128], 32),
        ([2, 5, 5, 12], 4),
    ];
    for_each_kind(|ops, random| {
        for (shape @ [batch, _, _, channels], groups) in shapes {
            let image = random(&shape) + random(&[channels]) + 20;
            let affine = [random(&[channels]), random(&[channels])];
            let shifts = [None, Some(random(&[channels])), Some(random(&[batch, channels]))];
            for (shift, then_silu) in shifts.iter().zip([false, true, true]) {
                let run = |ops: &dyn Ops, convert: fn(&Tensor) -> Tensor| {
                    let (affine, shift) =
                        (affine.each_ref().map(convert), shift.as_ref().map(convert));
                    let norm =
                        GroupNorm { norm: norm(&affine), groups, shift: shift.as_ref(), then_silu };
                    ops.group_norm(&convert(&image), &norm).unwrap()
                };
                let actual = run(ops, Tensor::copy);
                if channels % 8 == 0 {
                    assert_close(&format!("{shape:?}"), &actual, &run(&Libtorch, wide));
                } else {
                    // libtorch takes the odd width, and in 16 bits loses digits this far from zero.
                    assert!(actual.equal(&run(&Libtorch, Tensor::copy)));
                }
                assert!(actual.equal(&run(ops, Tensor::copy)));
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_group_norm_hides_no_overflow() {
    for_each_kind(|ops, random| {
        let (image, affine) = (random(&[1, 20, 20, 64]), [random(&[64]), random(&[64])]);
        let _ = image.view([400, 64]).get(333).get(5).fill_(f64::INFINITY);
        let norm = GroupNorm { norm: norm(&affine), groups: 8, shift: None, then_silu: true };
        let is_nan =
            ops.group_norm(&image, &norm).unwrap().isnan().view([400, 64]).all_dim(0, false);
        assert!(is_nan.equal(&Tensor::arange(64, (Kind::Int64, is_nan.device())).lt(8)));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn layer_norms_gates_and_sums_are_right() {
    for_each_kind(|ops, random| {
        for width in [8, 20, 320, 1280, 1288] {
            let (hidden, delta) = (random(&[2, 37, width]) + 1, random(&[2, 37, width]));
            let affine = [random(&[width]), random(&[width])];
            let exact_affine = affine.each_ref().map(wide);
            for delta in [None, Some(&delta)] {
                let exact_sum = delta.map_or(wide(&hidden), |delta| wide(&hidden) + wide(delta));
                let mut sum = hidden.copy();
                let normal = ops.add_and_layer_norm(&mut sum, delta, &norm(&affine)).unwrap();
                let exact =
                    Libtorch.add_and_layer_norm(&mut exact_sum.copy(), None, &norm(&exact_affine));
                assert_close("a layer norm", &normal, &exact.unwrap());
                assert_close("its sum", &sum, &exact_sum);
                let biased = ops.add_bias(hidden.copy(), &affine[1], delta).unwrap();
                assert_close("a bias", &biased, &(exact_sum + &exact_affine[1]));
            }
            let halves = random(&[2, 37, 2 * width]) * 2;
            let exact = Libtorch.geglu(&wide(&halves)).unwrap();
            assert_close("a gate", &ops.geglu(&halves).unwrap(), &exact);
        }
    });
}
