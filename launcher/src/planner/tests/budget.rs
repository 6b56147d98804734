//! The memory budget and the cache's pools under `invariant`, one example each.

use crynux_protocol::description::{DType, Description};
use crynux_protocol::draft::Speculation;
use crynux_protocol::plan::{Numerics, Paging, Plan, Pool};
use serde_json::json;

use super::fixtures::{GIB, cards, cpu_ranks, dense, describe, invariant};
use crate::devices::Machine;
use crate::planner::{ModeChoice, PlanOptions, plan};

/// 9 billion parameters, with three layers of linear attention to each of full attention.
fn hybrid() -> Description {
    describe(json!({"model_type": "qwen3_5_text", "max_position_embeddings": 262_144}))
}

/// Five layers with a window of 4096 to each of full attention.
fn windowed() -> Description {
    describe(json!({"model_type": "gemma3_text"}))
}

fn planned(model: &Description, machine: &Machine, options: PlanOptions) -> Plan {
    plan(model, DType::BFloat16, machine, &options).unwrap()
}

fn paging(model: &Description, machine: &Machine, options: PlanOptions) -> Paging {
    planned(model, machine, options).paging.unwrap()
}

fn with_context(tokens: usize) -> PlanOptions {
    PlanOptions { context: Some(tokens), ..invariant() }
}

#[test]
fn only_invariant_is_paged_and_it_has_more_rows() {
    for (model, reference_rows) in [(dense(), None), (hybrid(), Some(16))] {
        let reference = planned(&model, &cards(&[80]), PlanOptions::default());
        assert_eq!((reference.paging, reference.row_capacity), (None, reference_rows));
        assert_eq!(planned(&model, &cards(&[80]), invariant()).row_capacity, Some(256));
    }
}

#[test]
fn a_chunk_is_whole_pages_within_the_context() {
    let chunk = |machine: &Machine, options| paging(&dense(), machine, options).chunk_tokens;
    let staged = PlanOptions { mode: ModeChoice::DeviceMap, ..invariant() };
    assert_eq!(chunk(&cards(&[80]), invariant()), 2048);
    assert_eq!(chunk(&cards(&[80; 2]), invariant()), 2048);
    assert_eq!(chunk(&cards(&[80; 2]), staged.clone()), 512);
    assert_eq!(chunk(&cpu_ranks(2, 1), staged), 256);
    assert_eq!(chunk(&cards(&[80]), PlanOptions { chunk_tokens: Some(65), ..invariant() }), 128);
    assert_eq!(chunk(&cards(&[80]), with_context(130)), 192);
}

#[test]
fn activations_follow_the_chunk_and_not_the_context() {
    let activations = |context, chunk_tokens| {
        let options = PlanOptions { chunk_tokens: Some(chunk_tokens), ..with_context(context) };
        planned(&dense(), &cards(&[80]), options).ranks[0].memory_parts.activations
    };
    assert_eq!(activations(8192, 2048), activations(131_072, 2048));
    // The MLP's first use holds two results of its gate and `up`.
    let two_results = 2048 * 2 * (2 * dense().layers[0].mlp().unwrap().intermediate * 2) as u64;
    let added = activations(8192, 4096) - activations(8192, 2048);
    assert!((two_results..2 * two_results).contains(&added), "{added}");
}

#[test]
fn the_vision_tower_is_budgeted_for_one_picture() {
    let model = describe(json!({"model_type": "qwen3_vl", "text_config": {}}));
    let vision = |context| {
        planned(&model, &cards(&[180]), with_context(context)).ranks[0].memory_parts.vision
    };
    assert!(vision(8192) < vision(16_384));
    assert_eq!(vision(16_384), vision(100_000));
}

#[test]
fn sliding_window_layers_have_their_own_pool_once_that_saves_pages() {
    let on_a_card =
        |model: &Description, context| paging(model, &cards(&[80]), with_context(context));
    let short = on_a_card(&windowed(), 4096 + 128);
    assert_eq!((short.window, short.blocks[Pool::WindowPages]), (None, 0));
    assert_eq!(on_a_card(&windowed(), 4096 + 129).window, Some(4096));

    // 131,072 tokens in every layer would take 16 GiB, beside 13.5 GiB of weights.
    let all_windowed = describe(json!({"model_type": "mistral", "sliding_window": 4096}));
    let plan = planned(&all_windowed, &cards(&[24]), invariant());
    assert_eq!((plan.context, plan.paging.unwrap().blocks[Pool::Pages]), (131_072, 0));
    assert!(plan.token_capacity >= plan.context);
}

#[test]
fn pools_share_memory_and_pass_on_what_they_cannot_use() {
    let model = hybrid();
    let state_bytes = 24 * 4 * (32 * 128 * 128 + 3 * 8192);
    let plan = planned(&model, &cards(&[32]), with_context(32_768));
    let states = plan.paging.unwrap().blocks[Pool::States] as f64 * f64::from(state_bytes);
    let share = states / plan.ranks[0].memory_parts.cache as f64;
    assert!((0.23..0.27).contains(&share), "{share}");

    let large = planned(&model, &cards(&[80]), with_context(32_768));
    assert_eq!(large.paging.unwrap().blocks[Pool::States], 192);
    assert!(80 * GIB - large.ranks[0].memory_bytes < GIB / 64);
    let short = paging(&model, &cards(&[32]), with_context(64));
    assert_eq!(short.blocks.0, [128, 0, 192]);
}

#[test]
fn cpu_ranks_leave_memory_to_the_host() {
    let machine = cpu_ranks(1, 1);
    assert_eq!(planned(&dense(), &machine, with_context(1024)).token_capacity, 16 * 1024);
    let rank = &planned(&dense(), &machine, with_context(32_768)).ranks[0];
    let (cache, unused) = (rank.memory_parts.cache, 64 * GIB - rank.memory_bytes);
    assert!((cache..cache + GIB / 16).contains(&unused), "{cache} {unused}");
}

#[test]
fn a_shortened_context_leaves_room_for_more_rows() {
    let (model, machine) = (Description { max_positions: 1 << 20, ..hybrid() }, cards(&[32]));
    let plain = PlanOptions { speculate: Some(Speculation::Off), ..invariant() };
    let plan = planned(&model, &machine, plain);
    assert!(plan.paging.unwrap().blocks[Pool::States] >= 64);
    // Speculation takes its memory from those.
    let speculating = planned(&model, &machine, invariant());
    assert_eq!((speculating.speculation, speculating.context), (Speculation::Auto, plan.context));
    let longer = planned(&model, &machine, with_context(plan.context + 65_536));
    assert!(longer.paging.unwrap().blocks[Pool::States] < 32);

    // Where 64 states would take more than a quarter, all that the context gives up goes to them.
    let plan = planned(&model, &cards(&[22]), invariant());
    assert!((17..64).contains(&plan.paging.unwrap().blocks[Pool::States]), "{:?}", plan.paging);
    assert!(plan.token_capacity < plan.context + 2048, "{} {:?}", plan.context, plan.paging);
}

#[test]
fn cache_tokens_cap_every_pool_and_may_shorten_the_context() {
    let (model, machine) = (hybrid(), cards(&[80]));
    let capped = |tokens| PlanOptions { cache_tokens: Some(tokens), ..with_context(1024) };
    assert_eq!(paging(&model, &machine, with_context(1024)).blocks.0, [2048, 0, 192]);
    assert_eq!(paging(&model, &machine, capped(65_536)).blocks.0, [1024, 0, 96]);
    assert_eq!(paging(&model, &machine, capped(1024)).blocks.0, [16, 0, 16]);

    for numerics in [Numerics::Reference, Numerics::Invariant].map(Some) {
        let with_cap = |tokens| PlanOptions { numerics, ..capped(tokens) };
        assert_eq!(planned(&model, &machine, with_cap(3200)).token_capacity, 3200);
        let error = plan(&model, DType::BFloat16, &machine, &with_cap(1023)).unwrap_err();
        assert!(error.to_string().contains("--cache-tokens 1023 is less than --context 1024"));
        let plan = planned(&model, &machine, PlanOptions { context: None, ..with_cap(640) });
        assert_eq!((plan.context, plan.token_capacity), (640, 640));
        assert!(plan.reason.ends_with("to 640 tokens by --cache-tokens"), "{}", plan.reason);
    }
}
