//! The memory of quantised weights and of the FP8 cache, and when they are suggested.

use crynux_protocol::description::{Codes, DType, Description, Format, Part, Quantize};
use crynux_protocol::draft::Speculation;
use crynux_protocol::plan::{CacheDType, MemoryParts, Mode, Numerics, Pool};
use serde_json::json;

use super::fixtures::{cards, consumer_cards, dense, describe, invariant, plan_stored};
use crate::devices::Machine;
use crate::planner::PlanOptions;

const MIB: u64 = 1 << 20;
const FP8: Format = Format::per_row(Codes::E4m3);

fn llama_70b() -> Description {
    describe(json!({
        "model_type": "llama", "hidden_size": 8192, "intermediate_size": 28_672,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
        "vocab_size": 128_256, "max_position_embeddings": 131_072,
    }))
}

/// Speculation would give way first.
fn without_drafts(context: usize) -> PlanOptions {
    PlanOptions { speculate: Some(Speculation::Off), ..with_context(context) }
}

fn with_context(tokens: usize) -> PlanOptions {
    PlanOptions { context: Some(tokens), ..invariant() }
}

/// [`dense`] with the matrices that `is_packed` picks by layer and part.
fn packed(format: Format, is_packed: impl Fn(usize, Part) -> bool) -> Description {
    let mut model = dense();
    model.set_formats(|it| is_packed(it.id.layer?, it.id.part).then_some(format));
    model
}

fn parts(model: &Description, chunk_tokens: usize) -> MemoryParts {
    let options = PlanOptions { chunk_tokens: Some(chunk_tokens), ..with_context(4096) };
    plan_stored(model, DType::BFloat16, &cards(&[80]), &options).unwrap().ranks[0].memory_parts
}

/// The options that the refusal names, other than a context, a mode and more GPUs.
fn suggested(model: &Description, machine: &Machine, options: PlanOptions) -> Vec<String> {
    let error = plan_stored(model, DType::BFloat16, machine, &options).unwrap_err().to_string();
    let all = error.split_once("it would fit with ").unwrap().1.split(", or with ");
    let is_precision = |it: &&str| it.contains("--quantize") || it.contains("--kv-cache");
    all.filter(is_precision).map(String::from).collect()
}

#[test]
fn each_layer_is_counted_in_its_own_formats() {
    let model = packed(FP8, |layer, part| layer % 4 == 3 && part == Part::Down);
    // Eight matrices lose a byte a weight, and gain a float32 a row.
    let saved = 8 * 4096 * (14_336 - 4);
    assert_eq!(parts(&model, 256).weights, parts(&dense(), 256).weights - saved);
    // Their factors are small tensors, which do not round the codes up to another segment.
    assert_eq!(parts(&model, 256).reserve, parts(&dense(), 256).reserve);
}

#[test]
fn packed_matmuls_have_working_memory() {
    let added = |model: &Description, chunk| {
        parts(model, chunk).activations - parts(&dense(), chunk).activations
    };
    // Each of the three widest decode graphs may hold partial sums.
    let partial_sums = 3 * 32 * MIB;
    let output = packed(FP8, |_, part| part == Part::AttentionOutput);
    assert_eq!(added(&output, 256), partial_sums);
    assert_eq!(added(&output, 320), partial_sums + 32 * MIB);
    assert_eq!(added(&packed(FP8, |_, _| true), 320), partial_sums + 128 * MIB);

    let permuted = packed(Format { is_permuted: true, ..FP8 }, |_, it| it == Part::AttentionOutput);
    assert_eq!(added(&permuted, 256) - added(&output, 256), (127 + 48 + 256 * 5 / 4) * 4096 * 2);
}

#[test]
fn a_refusal_names_each_lower_precision_that_is_enough() {
    let (int8, int4, fp8) = ("--quantize int8", "--quantize int4", "--kv-cache fp8");
    // 13.5 GiB of weights, and 16 GiB of cache.
    let on = |gib, options| suggested(&dense(), &cards(&[gib]), options);
    let long = || with_context(131_072);
    assert_eq!(on(28, long()), [fp8, int8, int4]);
    assert_eq!(on(22, long()), [&format!("{int8} {fp8}"), int4]);
    assert_eq!(on(16, long()), [format!("{int4} {fp8}")]);
    assert_eq!(on(22, PlanOptions { quantize: Some(Quantize::Int8), ..long() }), [fp8, int4]);
    assert_eq!(on(22, PlanOptions { kv_cache: CacheDType::Fp8, ..long() }), [int8, int4]);
    assert_eq!(suggested(&packed(FP8, |_, _| true), &cards(&[22]), long()), [fp8]);

    let short = || PlanOptions { numerics: None, ..with_context(2048) };
    assert_eq!(on(13, short()), [int8, int4]);
    assert_eq!(on(13, PlanOptions { numerics: Some(Numerics::Reference), ..short() }), [""; 0]);
    assert_eq!(on(13, short().for_tasks().unwrap()), [""; 0]);
}

#[test]
fn chunks_are_shortened_only_where_nothing_else_fits() {
    let on = |free_bytes, chunk_tokens| {
        let mut machine = cards(&[0]);
        machine.slots[0].free_bytes = free_bytes;
        let options =
            PlanOptions { chunk_tokens, cache_tokens: Some(4096), ..without_drafts(4096) };
        plan_stored(&dense(), DType::BFloat16, &machine, &options)
    };
    let mut free_bytes = u64::from(u32::MAX) << 5;
    for expected in [2048, 1024, 512] {
        let plan = on(free_bytes, None).unwrap();
        assert_eq!(plan.paging.unwrap().chunk_tokens, expected);
        assert_eq!(plan.reason.contains("chunks are shortened"), expected < 2048);
        free_bytes = plan.ranks[0].memory_bytes - 1;
        assert!(on(free_bytes, Some(expected)).is_err());
    }
    assert!(on(free_bytes, None).is_err());
}

#[test]
fn states_are_given_up_only_where_nothing_else_fits() {
    let model = describe(json!({"model_type": "qwen3_5_text"}));
    let on = |free_bytes| {
        let mut machine = cards(&[0]);
        machine.slots[0].free_bytes = free_bytes;
        let (chunk_tokens, cache_tokens) = (Some(512), Some(4096));
        let options = PlanOptions { chunk_tokens, cache_tokens, ..without_drafts(4096) };
        plan_stored(&model, DType::BFloat16, &machine, &options)
    };
    let usual = on(u64::from(u32::MAX) << 5).unwrap();
    assert_eq!(usual.paging.unwrap().blocks[Pool::States], 16);
    assert!(!usual.reason.contains("fewer sequences"));
    let lean = on(usual.ranks[0].memory_bytes - 1).unwrap();
    assert!((4..16).contains(&lean.paging.unwrap().blocks[Pool::States]));
    assert!(lean.reason.contains("fewer sequences"));
}

#[test]
fn two_24_gb_cards_hold_a_70b_in_int4_with_16k_of_fp8_cache() {
    let (model, machine) = (llama_70b(), consumer_cards(2));
    let needed = suggested(&model, &machine, with_context(16_384));
    assert_eq!(needed, ["--quantize int4 --kv-cache fp8"]);
    let (quantize, kv_cache) = (Some(Quantize::Int4), CacheDType::Fp8);
    let options = PlanOptions { quantize, kv_cache, numerics: None, ..with_context(16_384) };
    let plan = plan_stored(&model, DType::BFloat16, &machine, &options).unwrap();
    assert_eq!((plan.mode, plan.numerics), (Mode::TensorParallel, Numerics::Invariant));
}
