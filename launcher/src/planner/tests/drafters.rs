//! Plans with a prediction head or a draft model.

use crynux_protocol::description::{DType, Description, Part};
use crynux_protocol::draft::{Drafter, DrafterKind, Speculation};
use crynux_protocol::message::LoadRequest;
use crynux_protocol::plan::{LayerShard, Mode, Numerics, Plan, Pool};
use crynux_protocol::weights::Weights;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::fixtures::{cards, dense, describe, invariant};
use super::properties::{cache_tensors, models, options};
use crate::devices::Machine;
use crate::planner::{PlanError, PlanOptions, as_drafter, plan, plan_with_drafter};

const DTYPE: DType = DType::BFloat16;

fn with_draft(options: PlanOptions) -> PlanOptions {
    PlanOptions { draft: Some("draft".into()), ..options }
}

/// Checks each rank's drafter as the rank itself derives it.
fn assert_drafter_is_budgeted(model: &Description, drafter: &Description, plan: &Plan) {
    for (rank, own) in plan.ranks.iter().enumerate() {
        let request = LoadRequest {
            load_id: 0,
            description: model.clone(),
            weights: Weights::Random,
            plan: plan.clone(),
            rank,
            drafter: Some(Drafter { description: drafter.clone(), weights: Weights::Random }),
        };
        assert_eq!(own.memory_parts.weights, plan.weight_bytes(model, rank));
        assert_eq!(request.of_drafter().is_some(), own.samples);
        let Some(LoadRequest { plan: inner, rank, .. }) = request.of_drafter() else { continue };
        let shard = &inner.ranks[rank];
        assert_eq!(shard.layers, 0..drafter.layers.len());
        let heads = Vec::from_iter(drafter.layers.iter().map(|layer| layer.mixer.heads()[0]));
        for (layer, &heads) in heads.iter().enumerate() {
            let held = inner.ranks.iter().flat_map(|it| it.layer_shards[layer].heads.clone());
            assert!(held.eq(0..heads));
        }
        assert!(inner.ranks.iter().flat_map(|it| it.vocab.clone()).eq(0..drafter.vocab));
        let can_split = plan.mode == Mode::TensorParallel
            && heads.iter().all(|&heads| plan.world_size() <= heads);
        assert_eq!(inner.world_size(), if can_split { plan.world_size() } else { 1 });
        assert_eq!(shard.memory_parts.weights, inner.weight_bytes(drafter, rank));

        let paging = inner.paging.unwrap();
        assert!(drafter.layers.iter().all(|layer| paging.blocks[paging.pool_of(layer)] > 0));
        let caches = [cache_tensors(model, plan, own), cache_tensors(drafter, &inner, shard)];
        assert!(caches.concat().iter().sum::<usize>() as u64 <= own.memory_parts.cache);
        if drafter.is_prediction_head {
            let attention = model.layers.iter().rposition(|it| it.attention().is_some()).unwrap();
            let LayerShard { heads, kv_heads, .. } = own.layer_shards[attention].clone();
            let last = LayerShard { heads, kv_heads, ..own.layer_shards.last().unwrap().clone() };
            assert_eq!(shard.layer_shards, [last]);
            assert_eq!((&shard.hidden, &shard.vocab), (&own.hidden, &own.vocab));
            let held = own.shards(model, plan.numerics);
            assert!(held.iter().any(|it| it.tensor.id.part == Part::Embedding));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 220,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_drafter_is_within_budget_and_keeps_the_fingerprint(
        mut model in models(),
        draft in proptest::option::of(models()),
        free in proptest::collection::vec(4..49u64, 1..7),
        is_mixed in any::<bool>(),
        options in options(),
    ) {
        // A prediction head copies a layer with attention.
        prop_assume!(draft.is_some() || model.attentions().next().is_some());
        let mut machine = cards(&free);
        if is_mixed {
            machine.slots[0].name = "Another card".into();
        }
        let name = draft.as_ref().map(|_| "draft".into());
        let options = PlanOptions { numerics: Some(Numerics::Invariant), ..options };
        let drafter = as_drafter(draft.unwrap_or_else(|| model.prediction_head()), &options);
        options.quantize.into_iter().for_each(|quantize| model.quantize(quantize));
        let off = PlanOptions { speculate: Some(Speculation::Off), ..options.clone() };
        let Ok(plain) = plan(&model, DTYPE, &machine, &off) else { return Ok(()) };

        let options = PlanOptions { draft: name, ..options };
        let planned = match plan_with_drafter(&model, Some(&drafter), DTYPE, &machine, &options) {
            Ok(planned) => planned,
            Err(error) => {
                prop_assert!(!drafter.is_prediction_head && error.to_string().contains("--draft"));
                return Ok(());
            }
        };
        prop_assert_eq!(&planned.fingerprint, &plain.fingerprint);
        for rank in &planned.ranks {
            prop_assert!(rank.memory_bytes <= machine.slots[rank.slot].free_bytes);
        }
        prop_assert!(!drafter.is_prediction_head || 3 * planned.context >= 2 * plain.context);
        prop_assert!(!drafter.is_prediction_head || planned.mode == plain.mode);
        match planned.drafter_kind() {
            Some(_) => assert_drafter_is_budgeted(&model, &drafter, &planned),
            None => prop_assert!(drafter.is_prediction_head && planned.reason != plain.reason),
        }
    }
}

#[test]
fn with_ever_less_memory_the_head_goes_first_and_then_all_speculation() {
    let model = describe(json!({"model_type": "qwen3_5_text", "max_position_embeddings": 262_144}));
    let head = model.prediction_head();
    let outcome = |mib: u64| {
        let mut machine = cards(&[0]);
        machine.slots[0].free_bytes = mib << 20;
        let plan = plan_with_drafter(&model, Some(&head), DTYPE, &machine, &invariant()).ok()?;
        assert!(plan.speculation == Speculation::Off || !plan.reason.contains("fewer sequences"));
        Some((plan.drafter_kind(), plan.speculation, plan.reason.contains("does not fit beside")))
    };
    let mut outcomes = Vec::from_iter((18_000..30_000).rev().step_by(200).map(outcome));
    outcomes.dedup();
    assert_eq!(outcomes[0], Some((Some(DrafterKind::PredictionHead), Speculation::Auto, false)));
    for speculation in [Speculation::Auto, Speculation::Off] {
        assert!(outcomes.contains(&Some((None, speculation, true))), "{outcomes:?}");
    }
    assert_eq!(outcomes.last(), Some(&None));
}

#[test]
fn a_drafter_brings_the_pools_that_the_model_lacks() {
    let sliding = describe(json!({"model_type": "mistral", "sliding_window": 1024}));
    let hybrid = describe(json!({"model_type": "qwen3_5_text", "num_hidden_layers": 4}));
    let has_blocks = |drafter| {
        let plan = plan_with_drafter(&sliding, drafter, DTYPE, &cards(&[80]), &invariant());
        let blocks = plan.unwrap().paging.unwrap().blocks;
        Pool::ALL.map(|pool| blocks[pool] > 0)
    };
    assert_eq!(has_blocks(None), [false, true, false]);
    assert_eq!(has_blocks(Some(&hybrid)), [true, true, true]);
}

#[test]
fn a_draft_model_that_cannot_be_used_is_an_error() {
    let error = |drafter: &Description, machine: Machine, options| -> PlanError {
        plan_with_drafter(&dense(), Some(drafter), DTYPE, &machine, &with_draft(options))
            .unwrap_err()
    };
    let gpt2 = describe(json!({"model_type": "gpt2"}));
    let reference = PlanOptions { numerics: Some(Numerics::Reference), ..invariant() };
    let off = PlanOptions { speculate: Some(Speculation::Off), ..invariant() };
    for (error, wanted) in [
        (error(&dense(), cards(&[24]), invariant()), "only without --draft"),
        (error(&dense(), cards(&[8]), invariant()), "the model does not fit"),
        (error(&gpt2, cards(&[80]), invariant()), "use --context 1024"),
        (error(&dense(), cards(&[80]), reference), "--draft needs invariant numerics"),
        (error(&dense(), cards(&[80]), off), "--speculate off"),
    ] {
        assert!(error.to_string().contains(wanted), "{error}");
    }
    let fixed = PlanOptions { speculate: Some(Speculation::Fixed(3)), ..Default::default() };
    assert_eq!(fixed.for_model(&dense()).unwrap().numerics(), Numerics::Invariant);
    assert!(
        fixed.for_tasks().unwrap().for_model(&dense()).unwrap().numerics().matches_transformers()
    );
    assert!(with_draft(invariant()).for_tasks().is_err());
}
