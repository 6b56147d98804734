//! Attention over an FP8 cache: the CPU's beside an exact cache, and a card's beside the CPU's.

use crynux_protocol::description::{Description, Rope};
use crynux_protocol::job::Job;
use crynux_protocol::plan::{CacheDType, Paging, RankPlan};
use half::{bf16, f16};
use tch::{Kind, Tensor};

use super::super::Cuda;
use super::compile::compile_attention;
use super::models::{ROPE, bare_stage, first_attention, model, with_heads};
use super::rows::{PAGING, new_row};
use super::{Rig, assert_close, attention, card, wide};
use crate::device::Device;
use crate::kernels::test_support::ARCHITECTURES;
use crate::numerics::invariant::backend::{Backend, Kernels};
use crate::numerics::invariant::cpu::{CpuKernels, Element, Input, Portable, Span, ThreadPool};
use crate::numerics::invariant::stage::Stage;

const HOST: Device = Device::Cpu { threads: 1 };
/// Queries, keys and values.
const HEADS: [i64; 3] = [6, 2, 2];
/// Rounding to e4m3 is off by about 2.7%, in the scores and again in the values.
const FP8_ERROR: f64 = 0.05;

/// Like Qwen2.5, with `rotary` of a head's dimensions rotating.
fn biased(head_dim: usize, rotary: usize, window: Option<usize>) -> Description {
    let ropes = vec![Rope { theta: 1e6, dimensions: rotary, ..ROPE }];
    let mut model = Description { ropes, max_positions: 32_768, ..model(window) };
    model.attentions_mut().for_each(|it| (it.head_dim, it.has_qk_norm) = (head_dim, false));
    model
}

fn head_dim(model: &Description) -> i64 {
    first_attention(model).head_dim as i64
}

/// `[tokens, heads, head_dim]`, the same on every run.
fn noise(seed: usize, tokens: usize, model: &Description) -> Tensor {
    let shape = [tokens as i64, HEADS.iter().sum(), head_dim(model)];
    let indices = Tensor::arange(shape.iter().product::<i64>(), tch::kind::DOUBLE_CPU);
    (((indices + 1.0 + seed as f64 / 8.0).sin() * 1e4).frac() * 2.0).view(shape)
}

/// The keys' last dimension, which turns least, lies between two of e4m3's values.
fn bias(model: &Description) -> Tensor {
    let bias = noise(1, 1, model) / 4.0;
    let _ = bias.narrow(1, HEADS[0], HEADS[1]).select(2, -1).fill_(304.0);
    bias
}

/// Two query heads that straddle both KV heads.
fn of_shard(all: &Tensor) -> Tensor {
    Tensor::cat(&[all.narrow(1, 2, 2), all.narrow(1, HEADS[0], 4)], 1)
}

fn stage(device: Device, model: &Description, kind: Kind, bias: Option<&Tensor>) -> Stage {
    let mut stage = bare_stage(device, model, kind, RankPlan::whole(model));
    stage.layers[0].mixer.qkv.bias =
        bias.map(|it| it.flatten(0, -1).to_kind(kind).to(device.torch()));
    Stage { paging: Paging { dtype: CacheDType::Fp8, ..PAGING }, ..stage }
}

fn shard(device: Device, model: &Description, kind: Kind) -> Stage {
    let shard = with_heads(model, 2..4, 0..0);
    Stage { shard, ..stage(device, model, kind, Some(&of_shard(&bias(model)))) }
}

/// Runs `qkv` in passes of `chunk` tokens.
fn on_cpu<E: Element>(stage: &Stage, qkv: &Tensor, chunk: usize) -> Tensor {
    let (length, threads) = (qkv.size()[0] as usize, ThreadPool::new(1).unwrap());
    let row = new_row(stage, &Job::greedy(vec![0; length], 1), 0, ());
    let passes = qkv.flatten(1, 2).to_kind(E::KIND).split(chunk as i64, 0).into_iter();
    let passes = passes.zip((0..).step_by(chunk)).map(|(qkv, first)| {
        let positions = first..length.min(first + chunk);
        let tokens = &row.job.prompt[positions.clone()];
        let input = Input {
            is_prefill: true,
            tokens,
            spans: &[Span::of(&row, positions)],
            options: Default::default(),
        };
        let kernels = CpuKernels::<_, E>::new(Portable, &threads, stage, &input);
        kernels.attention(0, qkv, stage.attention(0).unwrap().queries()).unwrap()
    });
    Tensor::cat(&Vec::from_iter(passes), 0)
}

/// How far the FP8 cache takes attention from a float32 one.
fn fp8_error(mut stage: Stage, qkv: &Tensor) -> f64 {
    let rounded = wide(&on_cpu::<f32>(&stage, qkv, 64));
    stage.paging = PAGING;
    let exact = wide(&on_cpu::<f32>(&stage, qkv, 64));
    ((rounded - &exact).norm() / exact.norm()).double_value(&[])
}

#[test]
fn the_fp8_cache_is_as_precise_for_large_and_small_heads() {
    let model = biased(32, 32, None);
    for size in [1.0, 2e4, 1e-5] {
        // The scores stay as they were.
        let parts = noise(0, 100, &model).split_with_sizes(HEADS, 1);
        let qkv = Tensor::cat(&[&parts[0] / size, &parts[1] * size, &parts[2] * size], 1);
        let error = fp8_error(stage(HOST, &model, Kind::Float, None), &qkv);
        assert!((0.01..FP8_ERROR).contains(&error), "{error} for heads of {size}");
    }
}

#[test]
fn a_large_key_bias_costs_the_fp8_cache_no_precision() {
    for model in [biased(128, 128, None), biased(32, 16, None)] {
        let (bias, on) = (bias(&model), |bias| stage(HOST, &model, Kind::Float, bias));
        let qkv = noise(0, 100, &model) + &bias;
        let (without, with) = (fp8_error(on(Some(&bias)), &qkv), fp8_error(on(None), &qkv));
        assert!(without < FP8_ERROR && with > 3.0 * without, "{without} and {with}");
    }
}

#[test]
fn the_fp8_cache_ignores_other_heads_and_the_length_of_a_pass() {
    for model in [biased(32, 32, None), biased(10, 6, Some(70))] {
        let qkv = noise(0, 300, &model) + bias(&model);
        let whole =
            on_cpu::<bf16>(&stage(HOST, &model, bf16::KIND, Some(&bias(&model))), &qkv, 300);
        let own = whole.narrow(1, 2 * head_dim(&model), 2 * head_dim(&model));
        for chunk in [1, 61] {
            let part = on_cpu::<bf16>(&shard(HOST, &model, bf16::KIND), &of_shard(&qkv), chunk);
            assert!(part.equal(&own), "in passes of {chunk}");
        }
    }
}

#[test]
fn the_fp8_cache_does_not_hide_a_value_that_is_not_finite() {
    let model = biased(32, 32, None);
    for fault in [f64::NAN, f64::INFINITY] {
        let qkv = noise(0, 3, &model);
        let _ = qkv.get(2).get(-1).get(0).fill_(fault);
        let attended = on_cpu::<f32>(&stage(HOST, &model, Kind::Float, None), &qkv, 1);
        let are_finite = attended.isfinite().all_dim(1, false);
        assert_eq!(Vec::<bool>::try_from(are_finite).unwrap(), [true, true, false]);
    }
}

#[test]
fn the_fp8_cache_compiles_for_every_card() {
    let builds = ARCHITECTURES.map(|architecture| (128, Kind::BFloat16, architecture));
    let others = [(80, Kind::Half, 80), (10, Kind::Float, 120), (512, Kind::BFloat16, 86)];
    for (head_dim, kind, architecture) in builds.into_iter().chain(others) {
        compile_attention(&biased(head_dim, head_dim, None), kind, architecture, CacheDType::Fp8);
    }
}

fn compare<E: Element>(model: &Description, prompt: usize) {
    let rig = |stage: Stage| Rig { cuda: Cuda::new(&stage).unwrap(), stage };
    let on_card = |qkv: &Tensor| qkv.flatten(1, 2).to_kind(E::KIND).to(card().torch());
    let (bias, length) = (bias(model), prompt + 70);
    // Neighbouring tokens get different scales.
    let qkv = noise(0, length, model);
    let sizes = noise(2, length, model).narrow(2, 0, 1).exp();
    let qkv = qkv * sizes / 2.0 + &bias;

    let expected = on_cpu::<E>(&stage(HOST, model, E::KIND, Some(&bias)), &qkv, 4096);
    let mut whole = rig(stage(card(), model, E::KIND, Some(&bias)));
    let attended = attention(&mut whole, &on_card(&qkv), prompt, [4096, 1]);
    // The devices' sines differ in the last bit, so a few codes round the other way.
    let coarse = if E::KIND == Kind::Float { Kind::Half } else { E::KIND };
    for (what, first, count) in [("a prefill", 0, prompt), ("decoding", prompt, length - prompt)] {
        let own = |all: &Tensor| all.narrow(0, first as i64, count as i64).to(tch::Device::Cpu);
        let what = format!("{what} after {prompt} tokens, with heads of {}", head_dim(model));
        assert_close(&what, &own(&attended).to_kind(coarse), &wide(&own(&expected)));
    }
    let mut part = rig(shard(card(), model, E::KIND));
    let part = attention(&mut part, &on_card(&of_shard(&qkv)), prompt, [128, 61]);
    let columns = 2 * head_dim(model);
    assert!(part.equal(&attended.narrow(1, columns, columns)), "{:?}, {prompt} tokens", E::KIND);
}

#[test]
#[ignore = "needs a GPU"]
fn the_fp8_cache_agrees_with_the_cpu() {
    // Past 2,048 tokens a decode block takes several pages.
    for prompt in [1, 200, 2300] {
        compare::<bf16>(&biased(128, 128, None), prompt);
    }
    compare::<f16>(&biased(128, 128, Some(70)), 200);
    compare::<bf16>(&biased(256, 64, None), 200);
    compare::<bf16>(&biased(512, 128, None), 200);
    compare::<f16>(&biased(80, 80, None), 200);
    compare::<bf16>(&biased(10, 6, Some(70)), 200);
    compare::<f32>(&biased(128, 128, None), 200);
}
