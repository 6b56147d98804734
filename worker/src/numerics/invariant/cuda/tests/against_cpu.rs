//! Compares the newer families' blocks on a card with the CPU's on the same weights and inputs.

use crynux_protocol::description::*;
use crynux_protocol::images::{MropePositions, VisionInput};
use crynux_protocol::job::Job;
use crynux_protocol::plan::RankPlan;
use crynux_protocol::step::PAGE_TOKENS;
use half::{bf16, f16};
use tch::Tensor;

use super::super::Cuda;
use super::super::attention::SpanLayout;
use super::super::kernels::CudaKernels;
use super::rows::{PAGING, new_row, span};
use super::{ROPE, assert_close, card, model, no_matrix, wide};
use crate::device::Device;
use crate::numerics::invariant::backend::{Backend, Epilogue, Kernels, Row};
use crate::numerics::invariant::cpu::{CpuKernels, Element, Input, Portable, Span, ThreadPool};
use crate::numerics::invariant::layer::{self, LinearAttentionWeights, Params};
use crate::numerics::invariant::linear_attention::LinearAttentionShard;
use crate::numerics::invariant::rope::RopeTable;
use crate::numerics::invariant::stage::{Stage, ropes};

/// Prompt lengths: shorter than the convolution, around a page's end, and enough rows for the wider
/// matmuls.
const PROMPTS: [usize; 10] = [150, 1, 2, 64, 65, 3, 63, 5, 4, 7];
/// How many of the rows each decode pass takes, and how many positions of each.
const STEPS: [[usize; 2]; 5] = [[10, 1], [1, 1], [5, 1], [10, 6], [3, 2]];
/// Columns past a result's own, as a narrower rank has.
const PADDING: usize = 8;

/// Every option at once. Its layers are linear, full, linear, and windowed.
pub fn modern() -> Description {
    let stretch = |by: f64| Vec::from_iter((0..32).map(|pair| 1.0 + by * f64::from(pair)));
    let (short, long) = (stretch(0.1), stretch(2.0));
    let scaling = RopeScaling::Long { short, long, attention_factor: 1.2, original_positions: 64 };
    let axes = (0..32).map(|pair| pair % 3).collect();
    let full = Layer { is_sparse: true, ..Layer::plain(0.06) };
    let linear = Layer { is_linear: true, ..full };
    Description {
        vocab: 7,
        hidden: 200,
        head_dim: 256,
        layers: vec![linear, full, linear, Layer { window: Some(40), ..full }],
        norm: Norm { kind: NormKind::RmsFromOne, epsilon: 1e-6 },
        result_norms: true,
        embedding_scale: Some(14.14),
        positions: Positions::Rotary(Rope { scaling, dimensions: 64, axes, ..ROPE }),
        window_rope: Some(Rope { theta: 100.0, dimensions: 64, ..ROPE }),
        gated_attention: true,
        linear_attention: Some(LinearAttention {
            key_heads: 2,
            value_heads: 4,
            key_dim: 128,
            value_dim: 64,
            taps: 4,
        }),
        experts: Some(Experts {
            count: 40,
            active: 3,
            intermediate: 72,
            renormalizes: true,
            wide_weights: false,
            has_shared: true,
        }),
        ..model(None)
    }
}

/// The other side of each choice, with sizes that fit no vector.
pub fn uneven() -> Description {
    Description {
        head_dim: 96,
        positions: Positions::Rotary(Rope { dimensions: 96, ..ROPE }),
        window_rope: None,
        gated_attention: false,
        linear_attention: Some(LinearAttention {
            key_heads: 2,
            value_heads: 4,
            key_dim: 10,
            value_dim: 35,
            taps: 2,
        }),
        experts: Some(Experts {
            count: 3,
            active: 2,
            intermediate: 21,
            renormalizes: false,
            wide_weights: true,
            has_shared: false,
        }),
        ..modern()
    }
}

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
    let shard =
        RankPlan { heads: 2..5, linear_heads: 1..4, hidden: 16..147, ..RankPlan::whole(model) };
    let mut stage = Stage {
        device,
        kind,
        model: model.clone(),
        peer_shards: vec![shard.clone()],
        shard,
        paging: PAGING,
        embedding: None,
        position_embedding: None,
        rope_tables: ropes(model)
            .map(|rope| RopeTable::new(rope, device.torch()).unwrap())
            .collect(),
        layers: Vec::new(),
        head: None,
        input_projection: None,
        is_drafter: false,
    };
    let (linear, none) = (stage.linear().unwrap(), || Params { weight: Tensor::new(), bias: None });
    let layers = model.layers.iter().map(|settings| layer::Layer {
        attention_norm: none(),
        qkv: no_matrix(),
        head_norms: Some([1, 2].map(|seed| random(&stage, seed, &[model.head_dim]))),
        linear_attention: settings.is_linear.then(|| LinearAttentionWeights {
            conv_weight: random(&stage, 3, &[linear.model.taps, linear.channels()]),
            dt_bias: random(&stage, 4, &[linear.value_heads]) - 2,
            a_log: random(&stage, 5, &[linear.value_heads]),
            norm: random(&stage, 6, &[linear.model.value_dim]),
        }),
        output: no_matrix(),
        mlp_norm: none(),
        mlp: None,
        experts: None,
        result_norms: [None, None],
    });
    stage.layers = layers.collect();
    stage.embedding = Some(random(&stage, 7, &[model.vocab, model.hidden]).into());
    stage
}

/// Every other row uses long RoPE, and every third has a picture.
fn row<State>(stage: &Stage, index: usize, state: impl Fn(&Job) -> State) -> Row<State> {
    let length = PROMPTS[index] as u32;
    let mut job = Job::greedy((0..length).map(|offset| offset % 7).collect(), 12);
    job.uses_long_rope = index.is_multiple_of(2);
    if index.is_multiple_of(3) && !stage.model.rope().unwrap().axes.is_empty() {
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
    keep("an added norm", kernels.add_norm(&residual, &hidden, &scale), model.hidden);

    let linear @ LinearAttentionShard { value_heads, .. } = stage.linear().unwrap();
    for (layer, settings) in model.layers.iter().enumerate() {
        if settings.is_linear {
            let qkv = input(layer, linear.channels() + linear.values() + 2 * value_heads);
            keep(
                "linear attention",
                kernels.linear_attention(layer, qkv, linear.values() + PADDING),
                linear.values(),
            );
        } else {
            let own = shard.heads.len() * model.head_dim;
            let keys = shard.kv_heads.len() * model.head_dim;
            let qkv = input(layer, own * (1 + usize::from(model.gated_attention)) + 2 * keys);
            keep("attention", kernels.attention(layer, qkv, own + PADDING), own);
        }
    }

    let Experts { count, intermediate, has_shared, .. } = stage.experts().unwrap();
    let columns = shard.hidden.len();
    let up = (random(stage, 9, &[count, 2 * intermediate, model.hidden]) / 4).into();
    let down = (random(stage, 10, &[count, columns, intermediate]) / 4).into();
    let routes = kernels.route(&(input(2, count + usize::from(has_shared)) * 2)).unwrap();
    let inner = kernels.expert_matmul(&routes, &hidden, &up, true, intermediate + PADDING).unwrap();
    let inner = inner.narrow(1, 0, intermediate as i64).contiguous();
    let picks = kernels.expert_matmul(&routes, &inner, &down, false, columns).unwrap();
    let shared = has_shared.then(|| input(3, columns));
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
    for model in [modern(), uneven()] {
        compare::<f32>(&model);
        compare::<bf16>(&model);
        compare::<f16>(&model);
    }
}
