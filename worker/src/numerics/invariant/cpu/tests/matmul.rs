//! Property tests of matmuls on the CPU.

use std::ops::Range;

use crynux_protocol::description::Activation::Silu;
use half::{bf16, f16};
use proptest::prelude::*;
use tch::Tensor;

use super::super::avx2::Avx2;
use super::super::element::{Element, elements, elements_mut};
use super::super::matmul::{Matmul, SliceEpilogue, SumOrder};
use super::super::simd::{Portable, Simd};
use super::super::thread_pool::ThreadPool;
use super::super::weights::Weights;
use super::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum EpilogueKind {
    Identity,
    Activate,
    Gate,
    Add,
}

#[derive(Clone, Debug)]
struct Case {
    order: SumOrder,
    kind: EpilogueKind,
    has_bias: bool,
    tokens: usize,
    length: usize,
    columns: usize,
}

fn cases() -> impl Strategy<Value = Case> {
    let orders = prop::sample::select(&[SumOrder::Gemv, SumOrder::Gemm]);
    let kinds = prop::sample::select(&[
        EpilogueKind::Identity,
        EpilogueKind::Activate,
        EpilogueKind::Gate,
        EpilogueKind::Add,
    ]);
    let sizes = prop_oneof![
        4 => (1..20usize, 1..300usize, 1..150usize),
        1 => (260..280usize, 1..140usize, 1..20usize),
    ];
    (orders, kinds, any::<bool>(), sizes).prop_map(
        |(order, kind, has_bias, (tokens, length, columns))| Case {
            order,
            kind,
            has_bias,
            tokens,
            length,
            columns,
        },
    )
}

impl Case {
    /// The input, the weights and biases in one or two halves, and the residual.
    fn tensors<E: Element>(&self) -> [Tensor; 4] {
        let Self { tokens, length, columns, .. } = *self;
        let halves = if self.kind == EpilogueKind::Gate { 2 } else { 1 };
        [
            noise::<E>(1, &[tokens, length]),
            noise::<E>(2, &[halves, columns, length]) / (length as f64).sqrt(),
            noise::<E>(3, &[halves, columns]),
            noise::<E>(4, &[tokens, columns]),
        ]
    }

    /// Computes what a rank with only these tokens and columns would.
    fn part<E: Element>(
        &self,
        simd: impl Simd,
        threads: usize,
        tokens: &Range<usize>,
        columns: &Range<usize>,
    ) -> Tensor {
        let [input, weights, bias, residual] = self.tensors::<E>();
        let (input, residual) = (cut(&input, 0, tokens), cut(&residual, 0, tokens));
        let (weights, bias) = (cut(&weights, 1, columns), cut(&bias, 1, columns));
        let matmul = Matmul::<E> {
            order: self.order,
            input: elements(&input),
            weights: &[Weights::Dense(elements(&weights))],
            length: self.length,
            bias: self.has_bias.then(|| elements(&bias)),
            epilogue: match self.kind {
                EpilogueKind::Identity => SliceEpilogue::Identity,
                EpilogueKind::Activate => SliceEpilogue::Activate(Silu),
                EpilogueKind::Gate => SliceEpilogue::Gate(Silu),
                EpilogueKind::Add => SliceEpilogue::Add {
                    residual: &elements(&residual)[columns.start..],
                    stride: self.columns,
                },
            },
        };
        let mut padded = unwritten::<E>(&[tokens.len(), columns.len() + 3]);
        matmul.compute(simd, &ThreadPool::new(threads).unwrap(), elements_mut::<E>(&mut padded));
        assert_eq!(padded.narrow(1, -3, 3).count_nonzero(None).int64_value(&[]), 0);
        cut(&padded, 1, &(0..columns.len()))
    }

    fn whole<E: Element>(&self) -> Tensor {
        with_best_simd!(|simd| self.part::<E>(simd, 1, &(0..self.tokens), &(0..self.columns)))
    }

    fn check_against_float64<E: Element>(&self) {
        let [input, weights, bias, residual] = self.tensors::<E>().each_ref().map(exact);
        let half = |half| input.linear(&weights.get(half), self.has_bias.then(|| bias.get(half)));
        let expected = match self.kind {
            EpilogueKind::Identity => half(0),
            EpilogueKind::Activate => half(0).silu(),
            EpilogueKind::Gate => half(0).silu() * half(1),
            EpilogueKind::Add => half(0) + residual,
        };
        assert_close(&self.whole::<E>(), &expected, 2e-6);
    }

    fn check_part<E: Element>(&self, threads: usize, tokens: &Range<usize>, own: &Range<usize>) {
        let expected = cut(&cut(&self.whole::<E>(), 0, tokens), 1, own);
        let part = with_best_simd!(|simd| self.part::<E>(simd, threads, tokens, own));
        assert_same_bits(&part, &expected);
    }

    fn check_portable<E: Element>(&self) {
        let portable = self.part::<E>(Portable, 1, &(0..self.tokens), &(0..self.columns));
        assert_same_bits(&portable, &self.whole::<E>());
        if let Some(avx2) = Avx2::detect().map(Avx2::without_avx512) {
            let narrow = self.part::<E>(avx2, 1, &(0..self.tokens), &(0..self.columns));
            assert_same_bits(&portable, &narrow);
        }
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn matmuls_agree_with_float64(case in cases()) {
        case.check_against_float64::<f32>();
        case.check_against_float64::<f16>();
        case.check_against_float64::<bf16>();
    }

    #[test]
    fn a_matmul_is_independent_of_threads_other_tokens_and_other_columns(
        case in cases(),
        threads in 1..6usize,
        ends: [prop::sample::Index; 4],
    ) {
        let tokens = some_of(case.tokens, ends[0], ends[1]);
        let columns = some_of(case.columns, ends[2], ends[3]);
        case.check_part::<f32>(threads, &tokens, &columns);
        case.check_part::<f16>(threads, &tokens, &columns);
        case.check_part::<bf16>(threads, &tokens, &columns);
    }

    #[test]
    fn the_portable_matmul_has_the_same_bits(case in cases()) {
        case.check_portable::<f32>();
        case.check_portable::<f16>();
        case.check_portable::<bf16>();
    }
}

#[test]
fn a_span_of_any_length_has_the_bits_of_single_positions() {
    let (order, kind) = (SumOrder::Gemv, EpilogueKind::Gate);
    let case = Case { order, kind, has_bias: false, tokens: 17, length: 109, columns: 23 };
    // Float32 shows a sum's bits unrounded.
    let part = |tokens| with_best_simd!(|simd| case.part::<f32>(simd, 1, &tokens, &(0..23)));
    let single = Tensor::cat(&Vec::from_iter((0..17).map(|token| part(token..token + 1))), 0);
    for tokens in 2..=17 {
        assert_same_bits(&part(0..tokens), &cut(&single, 0, &(0..tokens)));
    }
}

#[test]
fn a_rank_with_no_columns_gives_only_padding() {
    for order in [SumOrder::Gemv, SumOrder::Gemm] {
        let kind = EpilogueKind::Add;
        let case = Case { order, kind, has_bias: true, tokens: 2, length: 9, columns: 4 };
        assert_eq!(case.part::<f32>(Portable, 2, &(0..2), &(4..4)).size(), [2, 0]);
    }
}
