//! Property tests of matmuls whose segments are packed in several formats, permuted, or dense.

use std::ops::Range;

use crynux_protocol::description::Activation::Silu;
use crynux_protocol::description::{Format, TILE_ROWS};
use crynux_quant::random::{SAMPLE_FORMATS, fill};
use crynux_quant::{Row, Tiles};
use half::bf16;
use proptest::prelude::*;
use tch::{Kind, Tensor};

use super::super::element::{elements, elements_mut};
use super::super::matmul::{Matmul, SliceEpilogue, SumOrder};
use super::super::simd::{Portable, Simd};
use super::super::thread_pool::ThreadPool;
use super::super::weights::Weights;
use super::support::*;
use crate::weights::{Matrix, Packed, Segment};

const EXPERTS: usize = 2;

/// How the rows of a gate and its `up`, or of two stacked matrices, are stored. `None` is dense.
#[derive(Clone, Copy, Debug)]
enum Storage {
    Halves(Format),
    Segments([Option<Format>; 2]),
}

#[derive(Clone, Debug)]
struct Case {
    storage: Storage,
    order: SumOrder,
    is_gated: bool,
    tokens: usize,
    depth: usize,
    half_rows: usize,
}

fn cases() -> impl Strategy<Value = Case> {
    let formats = || {
        (prop::sample::select(&SAMPLE_FORMATS[..]), any::<bool>())
            .prop_map(|(format, is_permuted)| Format { is_permuted, ..format })
    };
    let segment = || prop::option::weighted(0.8, formats());
    let storages = prop_oneof![
        formats().prop_map(Storage::Halves),
        [segment(), segment()].prop_map(Storage::Segments),
    ];
    let orders = prop::sample::select(&[SumOrder::Gemv, SumOrder::Gemm]);
    let tokens = prop_oneof![8 => 1..15usize, 1 => 260..280usize];
    (storages, orders, any::<bool>(), tokens, 1..11usize, 1..80usize).prop_map(
        |(storage, order, is_gated, tokens, chunks, half_rows)| Case {
            storage,
            order,
            is_gated,
            tokens,
            depth: 32 * chunks,
            half_rows,
        },
    )
}

impl Case {
    /// Some rows of some halves, and their values as `[experts, rows, depth]`.
    fn segment(
        &self,
        format: Option<Format>,
        halves: Range<usize>,
        rows: &Range<usize>,
    ) -> (Segment, Tensor) {
        let depth = self.depth;
        let Some(format) = format else {
            let all = noise::<bf16>(halves.start, &[EXPERTS, self.half_rows, depth]) / 32.0;
            return (Segment::Dense(cut(&all, 1, rows)), exact(&cut(&all, 1, rows)));
        };
        let (tiles, count) = (Tiles::new(format, depth), rows.len().div_ceil(TILE_ROWS));
        let (mut bytes, mut factors, mut orders, mut values) = (vec![], vec![], vec![], vec![]);
        let (mut row, mut stored) = (Row::new(format, depth), vec![0.0; depth]);
        for expert in 0..EXPERTS {
            let step = if format.is_permuted { 11 + 2 * expert } else { 1 };
            let order = Vec::from_iter((0..depth).map(|column| column * step % depth));
            orders.extend(order.iter().map(|&input| input as i64));
            for half in halves.clone() {
                let mut own = vec![vec![0; tiles.tile_bytes()]; count];
                for (index, number) in rows.clone().enumerate() {
                    fill(&mut row, (number * 4 + expert * 2 + half) as u64);
                    tiles.pack(&row, index % TILE_ROWS, &mut own[index / TILE_ROWS]);
                    factors.push(row.factor);
                    row.dequantize(&mut stored);
                    let mut in_order = stored.clone();
                    order.iter().zip(&stored).for_each(|(&input, &it)| in_order[input] = it);
                    values.extend(in_order);
                }
                factors.resize(factors.len().next_multiple_of(TILE_ROWS), 1.0);
                bytes.extend(own.concat());
            }
        }
        let packed = Packed {
            tiles,
            experts: EXPERTS,
            halves: halves.len(),
            half_rows: rows.len(),
            bytes: Tensor::from_slice(&bytes),
            factors: format.row_factor.map(|_| Tensor::from_slice(&factors)),
            column_order: format.is_permuted.then(|| Tensor::from_slice(&orders)),
        };
        let values = Tensor::from_slice(&values).view([EXPERTS as i64, -1, depth as i64]);
        (Segment::Packed(packed), exact(&values))
    }

    fn matrix(&self, rows: &Range<usize>) -> (Matrix, Tensor) {
        let (segments, values): (Vec<_>, Vec<_>) = match self.storage {
            Storage::Halves(format) => vec![self.segment(Some(format), 0..2, rows)],
            Storage::Segments([a, b]) => {
                vec![self.segment(a, 0..1, rows), self.segment(b, 1..2, rows)]
            }
        }
        .into_iter()
        .unzip();
        (Matrix { segments }, Tensor::cat(&values, 1))
    }

    fn input_and_bias(&self) -> (Tensor, Tensor) {
        (noise::<bf16>(5, &[self.tokens, self.depth]), noise::<bf16>(6, &[2, self.half_rows]))
    }

    /// What a rank with only these tokens and rows gets from the last expert: `[tokens, _, rows]`.
    fn part(
        &self,
        simd: impl Simd,
        threads: usize,
        tokens: &Range<usize>,
        rows: &Range<usize>,
    ) -> Tensor {
        let ((matrix, _), (input, bias)) = (self.matrix(rows), self.input_and_bias());
        let (input, bias) = (cut(&input, 0, tokens), cut(&bias, 1, rows));
        let weights = Weights::of(&matrix).into_iter().map(|it| it.expert(EXPERTS - 1, EXPERTS));
        let matmul = Matmul::<bf16> {
            order: self.order,
            input: elements(&input),
            weights: &Vec::from_iter(weights),
            length: self.depth,
            bias: Some(elements(&bias)),
            epilogue: if self.is_gated {
                SliceEpilogue::Gate(Silu)
            } else {
                SliceEpilogue::Identity
            },
        };
        let mut result =
            unwritten::<f32>(&[tokens.len(), if self.is_gated { 1 } else { 2 }, rows.len()]);
        matmul.compute(simd, &ThreadPool::new(threads).unwrap(), elements_mut::<f32>(&mut result));
        result
    }

    fn whole(&self) -> Tensor {
        with_best_simd!(|simd| self.part(simd, 1, &(0..self.tokens), &(0..self.half_rows)))
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn packed_matmuls_agree_with_the_dequantized_matrix(case in cases()) {
        let ((_, values), (input, bias)) = (case.matrix(&(0..case.half_rows)), case.input_and_bias());
        let sums = exact(&input).matmul(&values.get(EXPERTS as i64 - 1).tr());
        let sums = sums.view([case.tokens as i64, 2, -1]) + exact(&bias);
        let gated = sums.narrow(1, 0, 1).silu() * sums.narrow(1, 1, 1);
        assert_close(&case.whole(), if case.is_gated { &gated } else { &sums }, 2e-5);
    }

    #[test]
    fn a_packed_matmul_is_independent_of_threads_instruction_sets_other_tokens_and_other_rows(
        case in cases(),
        threads in 1..6usize,
        ends: [prop::sample::Index; 4],
    ) {
        let tokens = some_of(case.tokens, ends[0], ends[1]);
        let rows = some_of(case.half_rows, ends[2], ends[3]);
        let expected = cut(&cut(&case.whole(), 0, &tokens), 2, &rows);
        let part = with_best_simd!(|simd| case.part(simd, threads, &tokens, &rows));
        assert_same_bits(&part, &expected);
        assert_same_bits(&case.part(Portable, threads, &tokens, &rows), &expected);
    }
}

#[test]
fn an_embedding_is_its_dequantized_row_in_the_models_dtype() {
    for (index, format) in SAMPLE_FORMATS.into_iter().enumerate() {
        let format = Format { is_permuted: index % 2 == 0, ..format };
        let (storage, order) = (Storage::Segments([Some(format), None]), SumOrder::Gemv);
        let case = Case { storage, order, is_gated: false, tokens: 1, depth: 96, half_rows: 20 };
        let (matrix, values) = case.matrix(&(0..20));
        let mut row = unwritten::<bf16>(&[96]);
        let table = Weights::<bf16>::of(&matrix)[0].expert(0, EXPERTS);
        table.read_row(Portable, 18, elements_mut(&mut row));
        assert_same_bits(&row, &values.get(0).get(18).to_kind(Kind::BFloat16));
    }
}
