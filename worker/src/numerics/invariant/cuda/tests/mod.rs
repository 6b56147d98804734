//! Tests of the CUDA kernels. All but those in `compile` need a card, and run with `--ignored`.

mod against_cpu;
mod compile;
mod drafts;
mod fp8_cache;
mod models;
mod packed;
mod rows;
mod sampler;

use crynux_protocol::description::Description;
use crynux_protocol::job::{Job, SamplingFilters};
use crynux_protocol::plan::RankPlan;
use crynux_protocol::step::PAGE_TOKENS;
use tch::{Kind, Tensor};

use self::models::{bare_stage, model, with_heads};
use self::rows::{new_row, span};
use super::Cuda;
use super::attention::SpanLayout;
use super::kernels::CudaKernels;
use super::rows::RowState;
use crate::kernels::test_support::{assert_close, card, wide};
use crate::numerics::invariant::backend::{Backend, Epilogue, Kernels, Row};
use crate::numerics::invariant::layer::{Linear, Params};
use crate::numerics::invariant::stage::Stage;

const KINDS: [Kind; 3] = [Kind::BFloat16, Kind::Half, Kind::Float];

/// A stage with no matrices, on the card.
struct Rig {
    stage: Stage,
    cuda: Cuda,
}

impl Rig {
    fn new(model: Description, kind: Kind, shard: RankPlan) -> Self {
        let mut stage = bare_stage(card(), &model, kind, shard);
        let ramp = |from, to| Tensor::linspace(from, to, 128, (kind, stage.device.torch()));
        stage.layers[0].mixer.head_norms = Some([ramp(0.5, 1.5), ramp(2.0, 1.0)]);
        Self { cuda: Cuda::new(&stage).unwrap(), stage }
    }

    fn whole(kind: Kind) -> Self {
        Self::new(model(None), kind, RankPlan::whole(&model(None)))
    }

    fn random(&self, shape: &[i64]) -> Tensor {
        let values = Tensor::randn(shape, (self.stage.kind, self.stage.device.torch()));
        // Weights are read early, as if no kernel ever wrote them.
        self.stage.device.synchronize().unwrap();
        values
    }

    fn row(&self, job: &Job, index: usize) -> Row<RowState> {
        new_row(&self.stage, job, index, self.cuda.state(&self.stage, job).unwrap())
    }
}

fn rms_norm(input: &Tensor, scale: &Tensor) -> Tensor {
    input * (input.square().mean_dim(-1, true, None) + 1e-6).rsqrt() * wide(scale)
}

#[test]
#[ignore = "needs a GPU"]
fn matmuls_are_right_and_ignore_other_tokens_and_rows() {
    for (kind, depth) in KINDS.into_iter().flat_map(|kind| [(kind, 4104), (kind, 75)]) {
        let rig = Rig::whole(kind);
        let (weight, bias) = (rig.random(&[1040, depth]) / 32, rig.random(&[1040]));
        let [matrix, slice] = [(0, 1040), (5, 43)].map(|(first, rows)| Linear {
            weight: weight.narrow(0, first, rows).copy().into(),
            bias: Some(bias.narrow(0, first, rows)),
        });
        let prompt = Tensor::from_slice(&[0; 128]);
        for (tokens, few, prompt) in [(13, 1, None), (128, 64, Some(&prompt))] {
            let (input, residual) = (rig.random(&[tokens, depth]), rig.random(&[tokens, 1304]));
            let exact = wide(&input).linear(&wide(&weight), Some(wide(&bias)));
            let matmul = |tokens: i64, matrix, epilogue, width| {
                let pass = rig.cuda.pass(&rig.stage, tokens as usize, prompt);
                pass.matmul(&input.narrow(0, 0, tokens), matrix, epilogue, width).unwrap()
            };
            let add_from =
                |first_column| Epilogue::AddResidual { residual: &residual, first_column };
            let added = matmul(tokens, &matrix, add_from(0), 1040);
            assert_close("a sum", &added, &(&exact + residual.narrow(1, 0, 1040)));
            let gated = exact.narrow(1, 0, 520).silu() * exact.narrow(1, 520, 520);
            assert_close(
                "a gate",
                &matmul(tokens, &matrix, Epilogue::Activate, 528).narrow(1, 0, 520),
                &gated,
            );
            let part = matmul(few, &slice, add_from(5), 48).narrow(1, 0, 43);
            assert!(
                part.equal(&added.narrow(0, 0, few).narrow(1, 5, 43)),
                "{kind:?}, {tokens} tokens"
            );
        }

        // Between them, these sizes reach every tiling. Logits show a sum's bits unrounded.
        let (input, residual) = (rig.random(&[64, depth]), rig.random(&[64, 1304]));
        for rows in [86, 1040, 2048, 4096, 6144, 8192, 12288, 16384, 24576] {
            let matrix = Linear {
                weight: (rig.random(&[rows, depth]) / 32).into(),
                bias: Some(rig.random(&[rows])),
            };
            rig.stage.device.synchronize().unwrap();
            let matmuls = |first: i64, tokens: i64| {
                let [input, residual] = [&input, &residual].map(|all| all.narrow(0, first, tokens));
                let added = Epilogue::AddResidual { residual: &residual, first_column: 8 };
                let pass = rig.cuda.pass(&rig.stage, tokens as usize, None);
                let mut epilogues = vec![(Epilogue::Logits, rows), (Epilogue::Activate, rows / 2)];
                epilogues.extend((rows < 1304).then_some((added, rows)));
                let results = epilogues.into_iter().map(|(epilogue, width)| {
                    wide(&pass.matmul(&input, &matrix, epilogue, width as usize).unwrap())
                });
                Tensor::cat(&Vec::from_iter(results), 1)
            };
            let alone = Tensor::cat(&Vec::from_iter((0..64).map(|token| matmuls(token, 1))), 0);
            for tokens in [3, 8, 9, 16, 17, 32, 33, 64] {
                assert!(
                    matmuls(0, tokens).equal(&alone.narrow(0, 0, tokens)),
                    "{kind:?}, {tokens} tokens by [{rows}, {depth}]"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn norms_are_right() {
    for rig in KINDS.map(Rig::whole) {
        let (input, pass) = (rig.random(&[3, 1304]) + 0.5, rig.cuda.pass(&rig.stage, 3, None));
        let mut scale = Params { weight: rig.random(&[1304]), bias: None };
        assert_close(
            "an RMS norm",
            &pass.norm(&input, &scale).unwrap(),
            &rms_norm(&wide(&input), &scale.weight),
        );
        scale.bias = Some(rig.random(&[1304]));
        let exact = wide(&input).layer_norm(
            [1304],
            Some(wide(&scale.weight)),
            scale.bias.as_ref().map(wide),
            1e-6,
            false,
        );
        assert_close("a layer norm", &pass.norm(&input, &scale).unwrap(), &exact);
    }
}

/// `[positions, heads × head_dim]`, from the queries, keys and values of a whole sequence.
fn exact_attention(stage: &Stage, qkv: &Tensor, window: i64) -> Tensor {
    let length = qkv.size()[0];
    let heads = wide(qkv).view([length, 10, 128]).transpose(0, 1).split_with_sizes([6, 2, 2], 0);
    let angles = Tensor::arange(length, (Kind::Float, qkv.device()))
        .outer(&stage.rope_tables[0].table.get(0));
    let (cos, sin) = (wide(&angles).cos(), wide(&angles).sin());
    let [query, key] = [0, 1].map(|which| {
        let halves =
            rms_norm(&heads[which], &stage.layers[0].mixer.head_norms.as_ref().unwrap()[which])
                .chunk(2, -1);
        Tensor::cat(
            &[&halves[0] * &cos - &halves[1] * &sin, &halves[1] * &cos + &halves[0] * &sin],
            -1,
        )
    });
    let mask = Tensor::ones([length, length], (Kind::Bool, qkv.device())).tril(0).triu(1 - window);
    let attended = Tensor::scaled_dot_product_attention(
        &query,
        &key,
        &heads[2],
        Some(mask),
        0.0,
        false,
        0.09,
        true,
    );
    attended.transpose(0, 1).flatten(1, 2)
}

/// The first `prompt` positions run in chunks of this many, and the rest in decode spans of that.
fn attention(rig: &mut Rig, qkv: &Tensor, prompt: usize, [chunk, spanned]: [usize; 2]) -> Tensor {
    let (length, width) = (qkv.size()[0] as usize, rig.stage.attention(0).unwrap().queries());
    let mut row = rig.row(&Job::greedy(vec![0; prompt], length - prompt + 1), 0);
    let chunks = (0..prompt).step_by(chunk).map(|first| first..prompt.min(first + chunk));
    let spans = (prompt..length).step_by(spanned).map(|first| first..length.min(first + spanned));
    let tokens = Tensor::from_slice(&[0]);
    let passes = chunks.chain(spans).map(|positions| {
        let (first, count, is_prompt) =
            (positions.start, positions.len(), positions.start < prompt);
        let padded =
            if is_prompt { count.next_multiple_of(PAGE_TOKENS) } else { count.next_power_of_two() };
        let input = qkv.narrow(0, first as i64, count as i64).copy();
        let input = input.constant_pad_nd([0, 0, 0, (padded - count) as i64]);
        match is_prompt {
            true => rig.cuda.table.write_chunk(&mut row, &positions).unwrap(),
            false => {
                rig.cuda.table.write_spans(&mut [span(&mut row, positions, 0)], padded).unwrap()
            }
        }
        let pass = rig.cuda.pass(&rig.stage, padded, is_prompt.then_some(&tokens));
        let pass = CudaKernels { spans: SpanLayout::of(1, count), ..pass };
        pass.attention(0, input, width).unwrap().narrow(0, 0, count as i64)
    });
    Tensor::cat(&Vec::from_iter(passes), 0)
}

#[test]
#[ignore = "needs a GPU"]
fn attention_is_right_and_ignores_other_heads_and_the_length_of_a_span() {
    for (kind, window) in KINDS.into_iter().flat_map(|kind| [(kind, None), (kind, Some(70))]) {
        let model = model(window);
        let mut whole = Rig::new(model.clone(), kind, RankPlan::whole(&model));
        let mut part = Rig::new(model.clone(), kind, with_heads(&model, 2..4, 0..0));
        for prompt in [1, 64, 200, 2300] {
            let length = prompt as i64 + 100;
            let qkv = whole.random(&[length, 1280]);
            let exact =
                exact_attention(&whole.stage, &qkv, window.map_or(length, |window| window as i64));
            let attended = attention(&mut whole, &qkv, prompt, [4096, 1]);
            assert_close("a prefill", &attended, &exact);
            assert_close("a step", &attended.get(length - 1), &exact.get(length - 1));
            let own = Tensor::cat(&[qkv.narrow(1, 256, 256), qkv.narrow(1, 768, 512)], 1);
            for spanned in [7, 61] {
                let of_part = attention(&mut part, &own, prompt, [128, spanned]);
                assert!(of_part.equal(&attended.narrow(1, 256, 256)), "spans of {spanned}");
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn draws_follow_the_filtered_distribution() {
    let mut rig = Rig::whole(Kind::BFloat16);
    let (ids, probabilities) = ([2900, 7, 1500, 64, 3000], [0.4, 0.25, 0.2, 0.1, 0.05]);
    let mut logits = vec![-40.0f32; 3001];
    ids.iter()
        .zip(probabilities)
        .for_each(|(&id, probabilities): (_, f32)| logits[id] = probabilities.ln() + 2.0);
    let logits = Tensor::from_slice(&logits).to(rig.stage.device.torch()).repeat([16, 1]);
    let mut shares = |draw: Option<SamplingFilters>, penalty: Option<f64>, banned: &[u32]| {
        let mut counts = [0.0; 5];
        for seed in 0..128 {
            let mut job = Job { seed, ..Job::greedy(vec![2900], 1) };
            (job.sampling.draw, job.sampling.repetition_penalty) = (draw, penalty);
            let mut rows = Vec::from_iter((0..16).map(|index| rig.row(&job, index)));
            let mut spans = Vec::from_iter(rows.iter_mut().map(|row| span(row, 0..1, 0)));
            spans.iter_mut().for_each(|span| span.constraints[0].banned = banned.to_vec());
            let tokens = rig.cuda.sample(&rig.stage, &logits, &mut spans).unwrap();
            for token in Vec::<i64>::try_from(tokens).unwrap() {
                ids.iter()
                    .position(|&id| id as i64 == token)
                    .into_iter()
                    .for_each(|offset| counts[offset] += 1.0 / 2048.0);
            }
        }
        counts
    };
    let all = SamplingFilters::default();
    for (draw, penalty, banned, weights) in [
        (None, None, &[][..], [1.0, 0.0, 0.0, 0.0, 0.0]),
        (None, Some(3.0), &[], [0.0, 1.0, 0.0, 0.0, 0.0]),
        (Some(all), None, &[], probabilities),
        (
            Some(SamplingFilters { temperature: Some(0.5), ..all }),
            None,
            &[],
            probabilities.map(|probabilities| probabilities * probabilities),
        ),
        (Some(SamplingFilters { top_k: Some(2), ..all }), None, &[7], [0.4, 0.0, 0.2, 0.0, 0.0]),
        (Some(SamplingFilters { top_p: Some(0.7), ..all }), None, &[], [0.4, 0.25, 0.2, 0.0, 0.0]),
        (Some(SamplingFilters { min_p: Some(0.2), ..all }), None, &[], [0.4, 0.25, 0.2, 0.1, 0.0]),
        (
            Some(SamplingFilters { typical_p: Some(0.4), ..all }),
            None,
            &[],
            [0.0, 0.25, 0.2, 0.0, 0.0],
        ),
    ] {
        let (seen, total) = (shares(draw, penalty, banned), weights.iter().sum::<f32>());
        for (seen, weight) in seen.into_iter().zip(weights) {
            let slack = if weight == 0.0 { 0.0 } else { 0.04f32 };
            assert!(
                (seen - weight / total).abs() <= slack,
                "{draw:?}: {seen} for {}",
                weight / total
            );
        }
    }
    assert_eq!(
        shares(Some(SamplingFilters { temperature: Some(1e-45), ..all }), None, &[]),
        [0.0; 5]
    );
}

#[test]
#[ignore = "needs a GPU"]
fn greedy_marks_nan_and_takes_the_lowest_of_a_tie() {
    let mut rig = Rig::whole(Kind::BFloat16);
    let mut logits = vec![0.0f32; 2 * 3001];
    (logits[40], logits[2100], logits[3001 + 5]) = (1.0, 1.0, f32::NAN);
    let logits = Tensor::from_slice(&logits).to(rig.stage.device.torch()).view([2, 3001]);
    let mut rows = [0, 1].map(|_| rig.row(&Job::greedy(vec![0], 1), 0));
    let mut spans = rows.each_mut().map(|row| span(row, 0..1, 0));
    let tokens = rig.cuda.sample(&rig.stage, &logits, &mut spans).unwrap();
    assert_eq!(Vec::<i64>::try_from(tokens).unwrap(), [40, -1]);
}
