//! Experts in host memory, one example for each rule.

use crynux_protocol::description::{DType, Description};
use crynux_protocol::draft::Speculation;
use crynux_protocol::plan::{Mode, Numerics, Plan};
use serde_json::json;

use super::fixtures::{GIB, cards, consumer_cards, cpu_ranks, dense, describe, invariant};
use crate::devices::Machine;
use crate::planner::{ModeChoice, PlanError, PlanOptions, PlanReport, Suggestion, plan};

/// 48 layers of 32 experts, which take 54 GiB. A context of 32,768 takes 3 GiB.
fn sparse() -> Description {
    describe(json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 48, "num_experts": 32, "head_dim": 128,
        "num_experts_per_tok": 2, "moe_intermediate_size": 3072, "max_position_embeddings": 262_144,
    }))
}

fn with_limit(gib: u64) -> PlanOptions {
    PlanOptions { host_memory: Some(gib * GIB), ..invariant() }
}

fn planned(machine: &Machine, options: &PlanOptions) -> Result<Plan, PlanError> {
    plan(&sparse(), DType::BFloat16, machine, options)
}

fn host_bytes(plan: &Plan) -> u64 {
    plan.ranks.iter().map(|rank| rank.host_bytes).sum()
}

fn with_available(mut machine: Machine, gib: u64) -> Machine {
    machine.slots.iter_mut().for_each(|slot| slot.host.available_bytes = gib * GIB);
    machine
}

#[test]
fn only_what_does_not_fit_moves_and_the_fingerprint_stays() {
    let whole = planned(&cards(&[80]), &with_limit(64)).unwrap();
    assert_eq!(whole, planned(&cards(&[80]), &with_limit(0)).unwrap());
    for mode in [ModeChoice::Auto, ModeChoice::DeviceMap] {
        let machine = with_available(consumer_cards(2), 60);
        let plan = planned(&machine, &PlanOptions { mode, ..invariant() }).unwrap();
        assert_eq!((plan.context, &plan.fingerprint), (32_768, &whole.fingerprint));
        assert_eq!(
            (plan.speculation, plan.paging.unwrap().chunk_tokens),
            (Speculation::Auto, 2048)
        );
        assert!(plan.token_capacity < 2 * plan.context, "{}", plan.token_capacity);

        let moved: usize = plan.ranks[0].layer_shards.iter().map(|it| it.host_experts).sum();
        assert_eq!(host_bytes(&plan), moved as u64 * 3 * 2048 * 3072 * 2);
        let report = PlanReport::new(&plan, &sparse(), &machine).host_experts.unwrap();
        let links = if plan.mode == Mode::TensorParallel { 2 } else { 1 };
        assert_eq!(report.bytes_per_token, host_bytes(&plan) * 2 / 32 / links);
        assert!(plan.reason.ends_with(&report.to_string()), "{}", plan.reason);
    }
}

#[test]
fn a_longer_context_moves_more_and_a_small_host_shortens_it() {
    let machine = consumer_cards(2);
    let usual = host_bytes(&planned(&machine, &with_limit(64)).unwrap());
    let longer = PlanOptions { context: Some(131_072), ..with_limit(64) };
    assert!(host_bytes(&planned(&machine, &longer).unwrap()) > usual + 9 * GIB);

    let small = PlanOptions { host_memory: Some(usual - 2 * GIB), ..invariant() };
    let plan = planned(&machine, &small).unwrap();
    assert!(plan.context < 32_768 && host_bytes(&plan) <= usual - 2 * GIB, "{}", plan.reason);
    let asked = PlanOptions { context: Some(32_768), ..small };
    let Err(PlanError::DoesNotFit(refusal)) = planned(&machine, &asked) else { panic!() };
    assert!(refusal.suggestions.contains(&Suggestion::Context(plan.context)), "{refusal}");
    let advice = format!("--host-memory {}", usual.div_ceil(GIB));
    assert!(refusal.to_string().contains(&advice), "{refusal}");
}

#[test]
fn more_free_memory_never_shortens_the_context() {
    let plans =
        [50, 56, 57, 58, 59, 60, 62].map(|gib| planned(&cards(&[gib]), &with_limit(64)).unwrap());
    assert!(plans.iter().map(|plan| plan.context).is_sorted() && plans[0].context == 32_768);
    assert!(plans[0].reason.contains("with --quantize int8 it would fit"), "{}", plans[0].reason);
    let is_lengthened = |plan: &Plan| plan.reason.contains("would keep all experts on the GPUs");
    assert!(plans.iter().any(is_lengthened) && host_bytes(&plans[6]) == 0);
}

#[test]
fn replicas_share_the_host_and_the_system_keeps_a_margin() {
    let needed = host_bytes(&planned(&consumer_cards(2), &with_limit(64)).unwrap()).div_ceil(GIB);
    let options = PlanOptions { context: Some(32_768), ..invariant() };
    let fits = |replicas: usize, gib| {
        let machine = with_available(consumer_cards(2 * replicas), gib);
        planned(&Machine { replicas, ..machine }, &options).is_ok()
    };
    assert!(!fits(1, needed + 2) && fits(1, needed + 9));
    assert!(!fits(2, needed + 9) && fits(2, 2 * (needed + 9)));
}

#[test]
fn reference_and_a_limit_of_zero_move_nothing() {
    let machine = with_available(consumer_cards(2), 1000);
    let reference = PlanOptions { numerics: Some(Numerics::Reference), ..with_limit(1000) };
    for options in [reference, with_limit(0)] {
        assert!(matches!(planned(&machine, &options), Err(PlanError::DoesNotFit(_))));
    }
}

#[test]
fn a_share_that_is_asked_for_goes_to_the_cache_or_is_refused() {
    let share = |share, gib| PlanOptions { host_experts: Some(share), ..with_limit(gib) };
    let [none, half, all] =
        [0.0, 0.5, 1.0].map(|it| planned(&cards(&[80]), &share(it, 64)).unwrap());
    assert_eq!([host_bytes(&none), host_bytes(&half)], [0, 27 * GIB]);
    assert!(half.token_capacity > none.token_capacity + 200_000);
    assert!(all.ranks[0].layer_shards.iter().all(|layer| layer.host_experts == 31));

    for (refusal, cause) in [
        (planned(&cards(&[80]), &share(0.5, 26)), "needs 27.0 GiB of host memory"),
        (planned(&cpu_ranks(1, 1), &share(0.5, 64)), "needs GPUs"),
        (plan(&dense(), DType::BFloat16, &cards(&[80]), &share(0.5, 64)), "a model with experts"),
    ] {
        let message = refusal.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
