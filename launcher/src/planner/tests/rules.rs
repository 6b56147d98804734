//! The planner's rules, one example each.

use crynux_protocol::description::{DType, Description};
use crynux_protocol::plan::{Mode, Numerics, Plan, Transformers};
use serde_json::json;

use super::fixtures::{cards, cpu_ranks, dense, describe, with_attention};
use crate::devices::{Machine, Platform};
use crate::planner::{ModeChoice, PlanOptions, PlanReport, TpFallback, plan};

fn in_mode(mode: ModeChoice) -> PlanOptions {
    PlanOptions { mode, ..PlanOptions::default() }
}

fn with_context(tokens: usize) -> PlanOptions {
    PlanOptions { context: Some(tokens), ..PlanOptions::default() }
}

fn auto(model: &Description, machine: &Machine) -> Plan {
    plan(model, DType::BFloat16, machine, &PlanOptions::default()).unwrap()
}

fn error_message(model: &Description, machine: &Machine, options: &PlanOptions) -> String {
    plan(model, DType::BFloat16, machine, options).unwrap_err().to_string()
}

#[test]
fn a_fallback_gives_its_reason_and_is_an_error_when_the_mode_is_explicit() {
    let gpt2 = describe(json!({"model_type": "gpt2"}));
    let windows = Machine { platform: Platform::Windows, ..cards(&[80; 2]) };
    for (model, machine, reason) in [
        (dense(), cards(&[80; 3]), "3 GPUs do not divide 32 attention heads"),
        (dense(), cards(&[80; 3]), "needs 2, 4 or 8"),
        (dense(), cpu_ranks(16, 1), "16 CPU ranks do not divide 8 KV heads"),
        (Description { vocab: 32_001, ..dense() }, cards(&[80; 2]), "a vocabulary of 32001"),
        (dense(), cards(&[80]), "only 1 GPU"),
        (dense(), windows, "Windows"),
        (gpt2, cards(&[80; 2]), "no tensor-parallel plan"),
    ] {
        let plan = auto(&model, &machine);
        assert_eq!((plan.mode, plan.world_size()), (Mode::DeviceMap, machine.slots.len()));
        assert!(plan.reason.contains(reason), "{}", plan.reason);
        assert!(
            error_message(&model, &machine, &in_mode(ModeChoice::TensorParallel)).contains(reason)
        );
    }
}

#[test]
fn reduce_gpus_takes_the_first_cards_as_the_stock_worker_does() {
    let tp_fallback = TpFallback::ReduceGpus;
    let options = PlanOptions { tp_fallback, ..in_mode(ModeChoice::TensorParallel) };
    let plan = plan(&dense(), DType::BFloat16, &cards(&[21, 12, 24]), &options).unwrap();
    assert_eq!(plan.ranks.iter().map(|rank| rank.slot).collect::<Vec<_>>(), [0, 1]);
    assert!(error_message(&dense(), &cards(&[24, 1, 24]), &options).contains("does not fit"));
}

#[test]
fn a_tied_head_stays_whole() {
    let tied = auto(&tied(), &cards(&[80; 2]));
    assert_eq!(tied.ranks[1].vocab, 0..32_000);
    assert_eq!(auto(&dense(), &cards(&[80; 2])).ranks[1].vocab, 16_000..32_000);
}

fn under_5_19(model: &Description, machine: &Machine, numerics: Numerics) -> Plan {
    let (numerics, transformers) = (Some(numerics), Transformers::V5_19);
    let options = PlanOptions { numerics, transformers, ..PlanOptions::default() };
    plan(model, DType::BFloat16, machine, &options).unwrap()
}

fn tied() -> Description {
    Description { tied_head: true, declares_tied_head: true, ..dense() }
}

#[test]
fn transformers_5_19_splits_a_tied_embedding_with_its_head() {
    let (model, machine) = (tied(), cards(&[80; 2]));
    let (old, new) = (auto(&model, &machine), under_5_19(&model, &machine, Numerics::Reference));
    assert_eq!(new.ranks[1].vocab, 16_000..32_000);
    let half = (16_000 * model.hidden * 2) as u64;
    assert_eq!(old.weight_bytes(&model, 1) - new.weight_bytes(&model, 1), half);
    let kv_bytes_per_token: usize =
        model.attentions().map(|it| it.kv_heads * it.head_dim * 2).sum();
    // The allocator rounds the half from 125 MiB up to 126.
    let freed = half as usize - (1 << 20);
    assert_eq!(new.token_capacity - old.token_capacity, freed / kv_bytes_per_token);

    // Even where the head is outside the plan, the embedding must now divide.
    let odd = Description { head_in_tp_plan: false, vocab: 32_001, ..model };
    assert_eq!(auto(&odd, &machine).mode, Mode::TensorParallel);
    assert_eq!(under_5_19(&odd, &machine, Numerics::Reference).mode, Mode::DeviceMap);
}

#[test]
fn the_release_of_transformers_is_in_a_fingerprint_only_where_it_changes_results() {
    let hybrid = describe(json!({"model_type": "qwen3_5_text"}));
    let seeing = describe(json!({"model_type": "qwen3_vl", "text_config": {}}));
    for (model, count, differs) in [
        (dense(), 1, false),
        (dense(), 2, true),
        (tied(), 1, false),
        (tied(), 2, true),
        (hybrid, 1, true),
        (seeing, 1, true),
    ] {
        let machine = cards(&vec![80; count]);
        let new = under_5_19(&model, &machine, Numerics::Reference);
        assert_eq!(new.transformers, Transformers::V5_19);
        assert_eq!(new.fingerprint != auto(&model, &machine).fingerprint, differs);

        let options = PlanOptions { numerics: Some(Numerics::Invariant), ..PlanOptions::default() };
        let invariant = plan(&model, DType::BFloat16, &machine, &options).unwrap();
        assert_eq!(under_5_19(&model, &machine, Numerics::Invariant), invariant);
    }
}

#[test]
fn a_head_outside_the_plan_stays_whole_and_need_not_divide() {
    let model = Description { head_in_tp_plan: false, vocab: 32_001, ..dense() };
    let plan = auto(&model, &cards(&[80; 2]));
    assert_eq!((plan.mode, &plan.ranks[1].vocab), (Mode::TensorParallel, &(0..32_001)));
}

#[test]
fn stages_follow_free_memory_and_skip_a_full_card() {
    let model = Description { max_positions: 4096, ..dense() };
    let plan = auto(&model, &cards(&[21, 24, 1, 12, 0]));
    let stages: Vec<_> = plan.ranks.iter().map(|rank| (rank.slot, rank.layers.len())).collect();
    let [(0, middling), (1, most), (3, least)] = stages[..] else { panic!("{stages:?}") };
    assert!(least < middling && middling < most, "{stages:?}");
    assert!(plan.reason.contains("3 of 5 GPUs"), "{}", plan.reason);
}

#[test]
fn a_small_last_card_serves_as_a_middle_stage() {
    let model = Description { vocab: 500_000, max_positions: 2048, ..dense() };
    let plan = auto(&model, &cards(&[24, 24, 4]));
    assert_eq!((plan.world_size(), plan.ranks[1].slot), (3, 2));
}

#[test]
fn memory_never_changes_the_mode() {
    let message = error_message(&dense(), &cards(&[24, 6]), &PlanOptions::default());
    assert!(message.contains("short") && message.contains("--mode device-map"), "{message}");
}

#[test]
fn the_context_is_the_longest_that_fits_unless_given() {
    let machine = cards(&[24]);
    let shortened = auto(&dense(), &machine);
    assert!(shortened.reason.contains("shortened from 131072"), "{}", shortened.reason);
    let message = error_message(&dense(), &machine, &with_context(shortened.context + 1));
    assert!(message.contains(&format!("--context {}", shortened.context)), "{message}");

    let short = Description { max_positions: 1024, ..dense() };
    assert_eq!(plan(&short, DType::BFloat16, &machine, &with_context(2000)).unwrap().context, 2000);
    let gpt2 = describe(json!({"model_type": "gpt2"}));
    assert!(error_message(&gpt2, &machine, &with_context(2000)).contains("1024 positions"));
    for tokens in [0, usize::MAX] {
        assert!(error_message(&short, &machine, &with_context(tokens)).contains("out of range"));
    }
}

#[test]
fn the_largest_accepted_sizes_are_refused_without_overflow() {
    let model = describe(json!({
        "model_type": "mistral", "num_hidden_layers": 1024, "num_attention_heads": 1024,
        "num_key_value_heads": 512, "head_dim": 4096, "hidden_size": 1 << 17,
        "intermediate_size": 1 << 20, "vocab_size": 1 << 22,
    }));
    let error = plan(&model, DType::Float32, &cards(&[80; 7]), &with_context(1 << 24)).unwrap_err();
    assert!(error.to_string().contains("smaller model"), "{error}");
}

#[test]
fn fingerprints_change_only_when_results_do() {
    let model = dense();
    let fingerprint = |machine: &Machine| auto(&model, machine).fingerprint;
    let single = fingerprint(&cards(&[80]));
    assert_eq!(single, fingerprint(&cards(&[24; 3])));
    assert_eq!(fingerprint(&cpu_ranks(1, 2)), fingerprint(&cpu_ranks(3, 2)));
    let mut other_card = cards(&[80]);
    other_card.slots[0].name = "Another card".into();
    let half = plan(&model, DType::Float16, &cards(&[80]), &PlanOptions::default()).unwrap();
    let distinct = std::collections::BTreeSet::from([
        single,
        half.fingerprint,
        auto(&with_attention(dense(), |it| it.has_qk_norm = true), &cards(&[80])).fingerprint,
        fingerprint(&other_card),
        fingerprint(&cards(&[80; 2])),
        fingerprint(&cards(&[80; 4])),
        fingerprint(&cpu_ranks(1, 1)),
        fingerprint(&cpu_ranks(1, 2)),
    ]);
    assert_eq!(distinct.len(), 8);
}

#[test]
fn on_mixed_cards_the_fingerprint_depends_on_the_placement() {
    let fingerprint = |free_gib: &[u64], numerics, mode| {
        let mut machine = cards(free_gib);
        machine.slots[0].name = "Another card".into();
        let options = PlanOptions { numerics: Some(numerics), ..in_mode(mode) };
        plan(&dense(), DType::BFloat16, &machine, &options).unwrap().fingerprint
    };
    for numerics in [Numerics::Reference, Numerics::Invariant] {
        let staged = |free_gib| fingerprint(free_gib, numerics, ModeChoice::DeviceMap);
        assert_ne!(staged(&[24, 24, 24]), staged(&[24, 24]), "a lost card moves layers");
        assert_ne!(staged(&[24, 12]), staged(&[24, 24]), "so does free memory");
    }
    let shared = |free_gib| fingerprint(free_gib, Numerics::Invariant, ModeChoice::TensorParallel);
    assert_ne!(shared(&[24, 24, 24]), shared(&[24, 24]));
    assert_eq!(shared(&[24, 20]), shared(&[24, 24]));
}

#[test]
fn the_report_has_a_json_and_a_text_form() {
    let (model, machine) = (dense(), cards(&[80]));
    let report = PlanReport::new(&auto(&model, &machine), &model, &machine);
    let json = serde_json::to_value(&report).unwrap();
    assert_eq!((&json["mode"], &json["world_size"]), (&json!("device_map"), &json!(1)));
    assert_eq!(json["reason"], "there is only 1 GPU");
    assert_eq!(json["ranks"][0]["weight_bytes"], 2 * 7_241_732_096u64);
    let text = report.to_string();
    assert!(text.contains("   0  GPU-00000000    0-31   0-31       0-7\n"), "{text}");
    let [.., headings, sizes] = &text.lines().collect::<Vec<_>>()[..] else { panic!("{text}") };
    let expected = "rank weights cache activations sampling reserve budget free";
    assert!(headings.split_whitespace().eq(expected.split(' ')), "{text}");
    assert!(sizes.starts_with("   0  13.5 GiB") && sizes.ends_with("80.0 GiB"), "{text}");
}
