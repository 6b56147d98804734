//! Compares the newer families' blocks on a card with the CPU's on the same weights and inputs.

use crynux_protocol::description::{Description, Experts, Join};
use crynux_protocol::images::{MropePositions, VisionInput};
use crynux_protocol::job::Job;
use crynux_protocol::plan::RankPlan;
use crynux_protocol::step::PAGE_TOKENS;
use half::{bf16, f16};
use tch::Tensor;

use super::super::Cuda;
use super::super::attention::SpanLayout;
use super::super::kernels::CudaKernels;
use super::models::{bare_stage, mixed, mixer_widths, modern, plain_router, uneven, with_heads};
use super::rows::{new_row, span};
use super::{assert_close, card, wide};
use crate::device::Device;
use crate::numerics::invariant::backend::{Backend, Epilogue, Kernels, Row};
use crate::numerics::invariant::cpu::{CpuKernels, Element, Input, Portable, Span, ThreadPool};
use crate::numerics::invariant::feed_forward::Router;
use crate::numerics::invariant::layer::{Linear, Params};
use crate::numerics::invariant::mixer::LinearAttentionWeights;
use crate::numerics::invariant::stage::Stage;

/// Prompt lengths: shorter than the convolution, around a page's end, and enough rows for the wider
/// matmuls.
const PROMPTS: [usize; 10] = [150, 1, 2, 64, 65, 3, 63, 5, 4, 7];
/// How many of the rows each decode pass takes, and how many positions of each.
const STEPS: [[usize; 2]; 5] = [[10, 1], [1, 1], [5, 1], [10, 6], [3, 2]];
/// Columns past a result's own, as a narrower rank has.
const PADDING: usize = 8;

/// The same values on any device.
pub fn random(stage: &Stage, seed: usize, shape: &[usize]) -> Tensor {
    let shape = Vec::from_iter(shape.iter().map(|&size| size as i64));
    let indices =
        Tensor::arange(shape.iter().product::<i64>(), tch::kind::DOUBLE_CPU) + seed as f64 / 8.0;
    let values = ((indices + 1.0).sin() * 1e4).frac().view(&shape[..]);
    let values = values.to_kind(stage.kind).to(stage.device.torch());
    // Weights are read early, as if no kernel ever wrote them.
    stage.device.synchronize().unwrap();
    values
}

/// A shard that starts in the middle of a KV head and of a key head, with no dense matrices.
pub fn stage(device: Device, model: &Description, kind: tch::Kind) -> Stage {
    let shard = RankPlan { hidden: 16..147, ..with_heads(model, 2..5, 1..4) };
    let mut stage = bare_stage(device, model, kind, shard);
    let (linear, mut layers) = (stage.linear().unwrap(), std::mem::take(&mut stage.layers));
    for (layer, settings) in layers.iter_mut().zip(&model.layers) {
        let (mixer, size) = (&mut layer.mixer, settings.mixer.value_dim());
        mixer.head_norms = Some([1, 2].map(|seed| random(&stage, seed, &[size])));
        let sinks = settings.attention().filter(|it| it.has_sinks);
        mixer.sinks = sinks.map(|_| random(&stage, 11, &[3]) * 4);
        mixer.linear_attention = settings.linear_attention().map(|_| LinearAttentionWeights {
            conv_weight: random(&stage, 3, &[linear.model.taps, linear.channels()]),
            dt_bias: random(&stage, 4, &[linear.value_heads]) - 2,
            a_log: random(&stage, 5, &[linear.value_heads]),
            norm: random(&stage, 6, &[linear.model.value_dim]),
        });
    }
    stage.layers = layers;
    stage.embedding = Some(random(&stage, 7, &[model.vocab, model.hidden]).into());
    stage
}

/// Every other row uses long RoPE, and every third has a picture.
fn row<State>(stage: &Stage, index: usize, state: impl Fn(&Job) -> State) -> Row<State> {
    let length = PROMPTS[index] as u32;
    let mut job = Job::greedy((0..length).map(|offset| offset % 7).collect(), 12);
    job.uses_long_rope = index.is_multiple_of(2);
    if index.is_multiple_of(3) && !stage.model.ropes[0].axes.is_empty() {
        let prompt = (0..length).map(|offset| [offset / 9, offset / 3, offset % 3]).collect();
        let positions = Some(MropePositions { prompt, next: length / 3 + 3 });
        job.images =
            Some(VisionInput { pictures: Vec::new(), levels: Default::default(), positions });
    }
    new_row(stage, &job, 0, state(&job))
}

/// What each kernel makes of random inputs, for the first `tokens` of a pass.
fn results(
    stage: &Stage,
    kernels: &impl Kernels,
    tokens: usize,
    seed: usize,
) -> Vec<(&'static str, Tensor)> {
    let Stage { model, shard, .. } = stage;
    let input = |offset, columns| random(stage, seed + offset, &[kernels.tokens(), columns]);
    let mut results = Vec::new();
    let mut keep = |name, result: crate::error::Result<Tensor>, columns: usize| {
        let own = result.unwrap().narrow(0, 0, tokens as i64).narrow(1, 0, columns as i64);
        results.push((name, own.to(tch::Device::Cpu)));
    };
    let (hidden, residual) = (input(0, model.hidden), input(1, model.hidden));
    let scale = Params { weight: random(stage, 8, &[model.hidden]), bias: None };
    keep("an embedding", kernels.embed(), model.hidden);
    keep("a norm", kernels.norm(&hidden, &scale), model.hidden);
    for factor in [None, Some(&random(stage, 12, &[1]))] {
        keep("an added norm", kernels.add_norm(&residual, &hidden, &scale, factor), model.hidden);
    }
    let head = Linear { weight: (random(stage, 13, &[24, model.hidden]) / 4).into(), bias: None };
    stage.device.synchronize().unwrap();
    keep("logits", kernels.matmul(&hidden, &head, Epilogue::Logits, 24), 24);

    for (layer, settings) in model.layers.iter().enumerate() {
        let [projected, own] = mixer_widths(stage, layer);
        let (qkv, width) = (input(layer, projected), own + PADDING);
        match settings.attention() {
            Some(_) => keep("attention", kernels.attention(layer, qkv, width), own),
            None => keep("linear attention", kernels.linear_attention(layer, qkv, width), own),
        }
    }

    let experts @ Experts { count, mlp, router, .. } = stage.experts().unwrap();
    let (columns, intermediate) = (shard.hidden.len(), mlp.intermediate);
    let matrices = |seed, rows, depth| Linear {
        weight: (random(stage, seed, &[count, rows, depth]) / 4).into(),
        bias: mlp.has_bias.then(|| random(stage, seed + 5, &[count * rows])),
    };
    let (up, down) =
        (matrices(9, 2 * intermediate, model.hidden), matrices(10, columns, intermediate));
    let choice_bias = || random(stage, 16, &[count]).to_kind(tch::Kind::Float) / 8;
    let router = Router {
        choice_bias: router.has_choice_bias.then(choice_bias),
        expert_scales: router.has_expert_scales.then(|| random(stage, 17, &[count])),
        ..plain_router()
    };
    let logits = input(2, count + usize::from(experts.join() == Some(Join::Gated))) * 2;
    stage.device.synchronize().unwrap();
    let routes = kernels.route(&router, &logits).unwrap();
    let inner = kernels.expert_matmul(&routes, &hidden, &up, true, intermediate + PADDING).unwrap();
    let inner = inner.narrow(1, 0, intermediate as i64).contiguous();
    let picks = kernels.expert_matmul(&routes, &inner, &down, false, columns).unwrap();
    let shared = experts.shared.map(|_| input(3, columns));
    for epilogue in [
        Epilogue::Identity,
        Epilogue::AddResidual { residual: &residual, first_column: shard.hidden.start },
    ] {
        keep(
            "experts",
            kernels.combine_experts(&routes, &picks, shared.as_ref(), epilogue, columns + PADDING),
            columns,
        );
    }
    results
}

fn compare<E: Element>(model: &Description) {
    let (host, threads) =
        (stage(Device::Cpu { threads: 1 }, model, E::KIND), ThreadPool::new(1).unwrap());
    let stage = stage(card(), model, E::KIND);
    let mut cuda = Cuda::new(&stage).unwrap();
    let both = |index| {
        let state = |job: &Job| cuda.state(&stage, job).unwrap();
        (row(&host, index, |_| ()), row(&stage, index, state))
    };
    let (host_rows, mut rows): (Vec<_>, Vec<_>) = (0..PROMPTS.len()).map(both).unzip();
    let check =
        |cuda: &Cuda, input: &Input, padded: usize, prompt: Option<&Tensor>, seed: usize| {
            let (tokens, cpu) =
                (input.tokens.len(), CpuKernels::<_, E>::new(Portable, &threads, &host, input));
            let spans = SpanLayout::of(input.spans.len(), tokens);
            let pass = CudaKernels { spans, ..cuda.pass(&stage, padded, prompt) };
            let actual = results(&stage, &pass, tokens, seed);
            for ((name, actual), (_, expected)) in
                actual.iter().zip(results(&host, &cpu, tokens, seed))
            {
                let what = format!("{name} of {tokens} tokens (a prompt: {})", input.is_prefill);
                assert_close(&what, actual, &wide(&expected));
            }
        };

    for (index, (host_row, row)) in host_rows.iter().zip(&mut rows).enumerate() {
        for (tokens, first) in
            host_row.job.prompt.chunks(PAGE_TOKENS).zip((0..).step_by(PAGE_TOKENS))
        {
            let (chunk, positions) =
                (stage.device.upload(tokens.iter().copied()), first..first + tokens.len());
            cuda.table.write_chunk(row, &positions).unwrap();
            let input = Input {
                is_prefill: true,
                tokens,
                spans: &[Span::of(host_row, positions)],
                options: Default::default(),
            };
            check(&cuda, &input, PAGE_TOKENS, Some(&chunk.unwrap()), 10 * index + first);
        }
    }
    let mut lengths = PROMPTS;
    for [count, positions] in STEPS {
        let spans =
            rows[..count].iter_mut().zip(&mut lengths).zip(0..).map(|((row, length), index)| {
                *length += positions;
                span(row, *length - positions..*length, index % 7)
            });
        let (mut on_card, padded) =
            (Vec::from_iter(spans), (count * positions).next_power_of_two());
        cuda.table.write_spans(&mut on_card, padded).unwrap();
        let tokens = Vec::from_iter(on_card.iter().flat_map(|span| span.tokens.clone()));
        let spans =
            host_rows.iter().zip(&on_card).map(|(row, it)| Span::of(row, it.positions.clone()));
        let input = Input {
            is_prefill: false,
            tokens: &tokens,
            spans: &Vec::from_iter(spans),
            options: Default::default(),
        };
        check(&cuda, &input, padded, None, 100 * count);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_newer_blocks_agree_with_the_cpu() {
    for model in [modern(), uneven(), mixed()] {
        compare::<f32>(&model);
        compare::<bf16>(&model);
        compare::<f16>(&model);
    }
}
