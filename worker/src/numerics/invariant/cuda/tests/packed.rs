//! Tests of the packed matrices' kernels, against the same matrices dequantised on the host.

use std::ops::Range;

use crynux_protocol::description::{Description, Experts, FeedForward, Format, TILE_ROWS};
use crynux_protocol::job::Job;
use crynux_protocol::plan::RankPlan;
use crynux_quant::random::{SAMPLE_FORMATS, fill};
use crynux_quant::{Row, Tiles};
use tch::{Kind, Tensor};

use super::super::packed::PackedPrograms;
use super::models::{model, modern, plain_router};
use super::{Rig, assert_close, wide};
use crate::device::Device;
use crate::numerics::invariant::backend::{Epilogue, Kernels};
use crate::numerics::invariant::layer::Linear;
use crate::weights::{Matrix, Packed, Segment};

/// Between them they have blocks of every length, and a last block that is padded.
const DEPTHS: [usize; 2] = [2304, 736];
const EXPERTS: usize = 12;

/// A card with the kernels of every format, for each dtype.
fn rigs() -> impl Iterator<Item = (Rig, usize)> {
    [Kind::BFloat16, Kind::Half].into_iter().flat_map(|kind| {
        DEPTHS.into_iter().map(move |depth| {
            let experts = Experts { count: EXPERTS, ..*modern().layers[0].experts().unwrap() };
            let mut model = Description { hidden: depth, ..model(None) };
            model.layers[0].feed_forward = FeedForward::Experts(experts);
            let mut rig = Rig::new(model.clone(), kind, RankPlan::whole(&model));
            let Device::Cuda { card, .. } = rig.stage.device else { panic!("there is no card") };
            let layouts = formats().map(|format| Tiles::new(format, depth));
            rig.cuda.packed = PackedPrograms::load(card, &rig.stage, layouts).unwrap();
            (rig, depth)
        })
    })
}

fn formats() -> impl Iterator<Item = Format> {
    SAMPLE_FORMATS.into_iter().chain([Format { is_permuted: true, ..SAMPLE_FORMATS[0] }])
}

/// These rows of each half of each expert, and their `[experts, rows, depth]` values in float32.
fn random(
    rig: &Rig,
    tiles: Tiles,
    [experts, halves]: [usize; 2],
    rows: Range<usize>,
) -> (Segment, Tensor) {
    let (depth, padded) = (tiles.depth, rows.len().next_multiple_of(TILE_ROWS));
    let mut bytes = vec![0; experts * halves * padded / TILE_ROWS * tiles.tile_bytes()];
    let mut factors = vec![1f32; experts * halves * padded];
    let mut values = vec![0f32; experts * halves * rows.len() * depth];
    let mut row = Row::new(tiles.format, depth);
    for (index, values) in values.chunks_mut(depth).enumerate() {
        let (run, own) = (index / rows.len(), index % rows.len());
        let place = run * padded + own;
        fill(&mut row, (run << 20 | (rows.start + own)) as u64);
        let tile = &mut bytes[place / TILE_ROWS * tiles.tile_bytes()..][..tiles.tile_bytes()];
        tiles.pack(&row, place % TILE_ROWS, tile);
        factors[place] = row.factor;
        row.dequantize(values);
    }
    let (device, runs) = (rig.stage.device.torch(), [experts as i64, halves as i64, -1]);
    let mut values = Tensor::from_slice(&values).to(device).view([runs[0], -1, depth as i64]);
    let order = |expert| (0..depth).map(move |column| ((5 * column + expert) % depth) as i64);
    let order = Tensor::from_slice(&Vec::from_iter((0..experts).flat_map(order)));
    let column_order = tiles.format.is_permuted.then(|| order.to(device).view([runs[0], -1]));
    if let Some(order) = &column_order {
        values = values.scatter(2, &order.unsqueeze(1).expand_as(&values), &values);
    }
    let bytes = Tensor::from_slice(&bytes).to(device).view(runs);
    let factors =
        tiles.format.row_factor.map(|_| Tensor::from_slice(&factors).to(device).view(runs));
    rig.stage.device.synchronize().unwrap();
    let half_rows = rows.len();
    let packed = Packed { tiles, experts, halves, half_rows, bytes, factors, column_order };
    (Segment::Packed(packed), values)
}

fn linear(segments: impl Into<Vec<Segment>>) -> Linear {
    Linear { weight: Matrix { segments: segments.into() }, bias: None }
}

fn gated(sums: &Tensor) -> Tensor {
    let halves = sums.chunk(2, -1);
    halves[0].silu() * &halves[1]
}

#[test]
#[ignore = "needs a GPU"]
fn packed_steps_are_right_and_ignore_other_tokens_and_rows() {
    for (rig, depth) in rigs() {
        let input = rig.random(&[64, depth as i64]);
        let matmul = |first, tokens: i64, matrix: &Linear, epilogue, width| {
            let pass = rig.cuda.pass(&rig.stage, tokens as usize, None);
            pass.matmul(&input.narrow(0, first, tokens), matrix, epilogue, width).unwrap()
        };
        for (index, format) in formats().enumerate() {
            let what = format!("{format:?} at a depth of {depth} in {:?}", rig.stage.kind);
            let tiles = Tiles::new(format, depth);
            // Only so many rows reach the tilings of large matrices.
            let rows = if index % 6 == 0 && depth < 1000 { 70_003 } else { 203 };
            let (whole, values) = random(&rig, tiles, [1, 1], 0..rows);
            let (whole, part) = (linear([whole]), linear([random(&rig, tiles, [1, 1], 5..48).0]));
            let (gate, gate_values) = random(&rig, tiles, [1, 2], 0..107);
            let gate = linear([gate]);
            let results = |first, tokens| {
                [(&whole, Epilogue::Logits, rows), (&gate, Epilogue::Activate, 107)]
                    .map(|(matrix, epilogue, width)| matmul(first, tokens, matrix, epilogue, width))
            };
            let alone = Vec::from_iter((0..64).map(|token| results(token, 1)));
            let alone =
                [0, 1].map(|i| Tensor::cat(&Vec::from_iter(alone.iter().map(|it| &it[i])), 0));
            let exact = |values: &Tensor| wide(&input).matmul(&wide(&values.get(0)).tr());
            let error = (wide(&alone[0]) - exact(&values)).norm() / exact(&values).norm();
            // No weight is rounded to 16 bits, which would be off by 2e-4 or more.
            assert!(error.double_value(&[]) < 1e-4, "{what} is off by {error:?}");
            assert_close(&what, &alone[1], &gated(&exact(&gate_values)));
            for tokens in [2, 4, 5, 8, 9, 16, 32, 33, 64] {
                for (together, alone) in results(0, tokens).iter().zip(&alone) {
                    assert!(together.equal(&alone.narrow(0, 0, tokens)), "{what}, {tokens} tokens");
                }
                let part = matmul(0, tokens, &part, Epilogue::Logits, 48).narrow(1, 0, 43);
                assert!(part.equal(&alone[0].narrow(0, 0, tokens).narrow(1, 5, 43)), "{what}");
            }
        }
    }
}

/// On an H100 these sizes reach each persistent tiling, with one part to a block and with several.
#[test]
#[ignore = "needs a GPU"]
fn large_packed_matrices_ignore_other_tokens() {
    let shapes = [[1, 5003], [1, 16_480], [2, 17_401], [2, 4100]];
    for (turn, (rig, depth)) in rigs().enumerate() {
        let input = rig.random(&[8, depth as i64]);
        for (format, [halves, rows]) in formats().zip(shapes.into_iter().cycle().skip(turn)) {
            let matrix = linear([random(&rig, Tiles::new(format, depth), [1, halves], 0..rows).0]);
            let epilogue = if halves == 2 { Epilogue::Activate } else { Epilogue::Logits };
            let matmul = |first, tokens: i64| {
                let pass = rig.cuda.pass(&rig.stage, tokens as usize, None);
                pass.matmul(&input.narrow(0, first, tokens), &matrix, epilogue, rows).unwrap()
            };
            let alone = Tensor::cat(&Vec::from_iter((0..8).map(|token| matmul(token, 1))), 0);
            for tokens in [5, 8] {
                let what = format!("{format:?}, {tokens} tokens by [{halves}, {rows}, {depth}]");
                assert!(matmul(0, tokens).equal(&alone.narrow(0, 0, tokens)), "{what}");
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn packed_prompts_and_embeddings_have_the_bits_of_the_dequantised_matrix() {
    for (mut rig, depth) in rigs() {
        let (input, kind) = (rig.random(&[1024, depth as i64]), rig.stage.kind);
        let ids = rig.stage.device.upload((0..1024).map(|token| token * 7 % 267)).unwrap();
        let mut row = rig.row(&Job::greedy(vec![0; 1024], 1), 0);
        rig.cuda.table.write_chunk(&mut row, &(0..1024)).unwrap();
        for format in formats() {
            let what = format!("{format:?} at a depth of {depth} in {kind:?}");
            let tiles = Tiles::new(format, depth);
            let (gate, values) = random(&rig, tiles, [1, 2], 0..267);
            let (gate, values) = (linear([gate]), values.get(0).to_kind(kind));
            let matmul = |tokens: i64, input: &Tensor, matrix: &Linear| {
                let pass = rig.cuda.pass(&rig.stage, tokens as usize, Some(&ids));
                pass.matmul(&input.narrow(0, 0, tokens), matrix, Epilogue::Activate, 267).unwrap()
            };
            // The sums run through the columns in the order in which they are stored.
            let [Segment::Packed(Packed { column_order, .. })] = &gate.weight.segments[..] else {
                panic!("it is packed");
            };
            let stored = |all: &Tensor| match column_order {
                Some(order) => all.index_select(1, &order.get(0)),
                None => all.shallow_clone(),
            };
            let dense = matmul(1024, &stored(&input), &linear([Segment::Dense(stored(&values))]));
            for tokens in [64, 256, 1024] {
                let sums = matmul(tokens, &input, &gate);
                assert!(sums.equal(&dense.narrow(0, 0, tokens)), "{what}, {tokens} tokens");
            }

            rig.stage.embedding = Some(linear([random(&rig, tiles, [1, 1], 0..267).0]).weight);
            let embedded = rig.cuda.pass(&rig.stage, 1024, Some(&ids)).embed().unwrap();
            assert!(embedded.equal(&values.index_select(0, &ids)), "{what}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn segments_of_several_formats_make_one_matrix() {
    let (rig, depth) = rigs().next().unwrap();
    let (prompt, formats) = (Tensor::from_slice(&[0]), Vec::from_iter(formats()));
    let [(first, a), (second, b)] = [(2, 1032), (7, 1029)]
        .map(|(index, rows)| random(&rig, Tiles::new(formats[index], depth), [1, 1], 0..rows));
    let (last, bias) = (rig.random(&[2061, depth as i64]) / 32, rig.random(&[4122]));
    let values = Tensor::cat(&[wide(&a.get(0)), wide(&b.get(0)), wide(&last)], 0);
    let matrix =
        Linear { bias: Some(bias.copy()), ..linear([first, second, Segment::Dense(last)]) };
    rig.stage.device.synchronize().unwrap();
    for (tokens, prompt) in [(1, None), (32, None), (64, Some(&prompt)), (512, Some(&prompt))] {
        let input = rig.random(&[tokens, depth as i64]);
        let exact = wide(&input).linear(&values, Some(wide(&bias)));
        let pass = rig.cuda.pass(&rig.stage, tokens as usize, prompt);
        let sums = pass.matmul(&input, &matrix, Epilogue::Identity, 4128).unwrap();
        assert_close("sums", &sums.narrow(1, 0, 4122), &exact);
        let activations = pass.matmul(&input, &matrix, Epilogue::Activate, 2061).unwrap();
        assert_close("activations", &activations, &gated(&exact));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_packed_expert_gives_the_bits_of_its_matrix_alone() {
    for (mut rig, depth) in rigs() {
        let mut row = rig.row(&Job::greedy(vec![0; 128], 64), 0);
        let prompt = Tensor::from_slice(&[0]);
        for (tokens, is_prompt) in [(1, false), (8, false), (64, false), (128, true)] {
            match is_prompt {
                true => rig.cuda.table.write_chunk(&mut row, &(0..tokens)).unwrap(),
                false => {
                    let mut spans = [super::span(&mut row, 128..128 + tokens, 0)];
                    rig.cuda.table.write_spans(&mut spans, tokens).unwrap();
                }
            }
            let pass = rig.cuda.pass(&rig.stage, tokens, is_prompt.then_some(&prompt));
            let routes = pass
                .route(&plain_router(), &rig.random(&[tokens as i64, EXPERTS as i64 + 1]))
                .unwrap();
            let picks = routes.experts.numel() as i64;
            for (format, halves) in formats().flat_map(|format| [(format, 1), (format, 2)]) {
                let (all, _) = random(&rig, Tiles::new(format, depth), [EXPERTS, halves], 0..43);
                let (is_gated, matrices) = (halves == 2, linear([all]));
                let inputs = if is_gated { tokens as i64 } else { picks };
                let input = rig.random(&[inputs, depth as i64]);
                let results = pass.expert_matmul(&routes, &input, &matrices, is_gated, 43).unwrap();

                let [Segment::Packed(all)] = &matrices.weight.segments[..] else {
                    panic!("it is packed")
                };
                let epilogue = if is_gated { Epilogue::Activate } else { Epilogue::Identity };
                let input = input.repeat_interleave_self_int(picks / inputs, 0, None);
                for expert in 0..EXPERTS as i64 {
                    let own = |all: &Tensor| all.narrow(0, expert, 1);
                    let matrix = linear([Segment::Packed(Packed {
                        experts: 1,
                        bytes: own(&all.bytes),
                        factors: all.factors.as_ref().map(own),
                        column_order: all.column_order.as_ref().map(own),
                        ..*all
                    })]);
                    let alone = pass.matmul(&input, &matrix, epilogue, 43).unwrap();
                    let is_own = routes.experts.eq(expert);
                    assert!(
                        results.masked_select(&is_own).equal(&alone.masked_select(&is_own)),
                        "{format:?} at a depth of {depth}, {tokens} tokens, {halves} halves"
                    );
                }
            }
        }
    }
}
