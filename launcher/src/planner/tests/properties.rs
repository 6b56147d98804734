use crynux_protocol::description::{DType, Description, Part};
use crynux_protocol::plan::{Mode, Plan, Shard};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::fixtures::{GIB, cards, describe};
use crate::devices::Machine;
use crate::planner::{ModeChoice, PlanError, PlanOptions, Remedy, TpFallback, plan};

prop_compose! {
    fn models()(
        family in select(vec!["llama", "mistral", "qwen2", "qwen3", "gpt2"]),
        layers in 1..12,
        kv_heads in select(vec![1, 2, 3, 4, 8, 24]),
        sharing in 1..5,
        intermediate in select(vec![1001, 12_288, 98_304]),
        vocab in select(vec![50_257, 49_152, 786_432]),
        positions in select(vec![512, 32_768, 131_072]),
        tied in any::<bool>(),
        biased in any::<bool>(),
    ) -> Description {
        describe(json!({
            "model_type": family, "num_hidden_layers": layers, "num_key_value_heads": kv_heads,
            "num_attention_heads": kv_heads * sharing, "hidden_size": kv_heads * sharing * 128,
            "intermediate_size": intermediate, "vocab_size": vocab, "tie_word_embeddings": tied,
            "max_position_embeddings": positions, "attention_bias": biased, "mlp_bias": biased,
        }))
    }
}

prop_compose! {
    fn options()(
        mode in select(vec![ModeChoice::Auto, ModeChoice::DeviceMap]),
        tp_fallback in select(vec![TpFallback::DeviceMap, TpFallback::ReduceGpus]),
        context in proptest::option::of(1..100_000usize),
    ) -> PlanOptions {
        PlanOptions { mode, tp_fallback, context, numerics: None }
    }
}

fn assert_every_element_is_owned(model: &Description, plan: &Plan) {
    let shards: Vec<Shard> =
        plan.ranks.iter().flat_map(|rank| rank.shards(model, plan.numerics)).collect();
    for tensor in model.tensors() {
        let held: Vec<_> = shards.iter().filter(|shard| shard.tensor.id == tensor.id).collect();
        if held.iter().all(|shard| shard.elements() == tensor.elements()) {
            let copies = match plan.mode {
                Mode::TensorParallel => plan.world_size(),
                _ if tensor.id.part == Part::Embedding && model.tied_head => {
                    plan.world_size().min(2)
                }
                _ => 1,
            };
            assert_eq!(held.len(), copies, "{tensor:?}");
            continue;
        }
        let by_rows = held[0].rows.len() < tensor.shape[0];
        let of_heads = [Part::Query, Part::Key, Part::Value, Part::AttentionOutput];
        let unit = if of_heads.contains(&tensor.id.part) { model.head_dim } else { 1 };
        let mut next = 0;
        for shard in &held {
            let block = if by_rows { &shard.rows } else { &shard.columns };
            assert_eq!((block.start, block.end % unit), (next, 0), "{shard:?}");
            next = block.end;
        }
        assert_eq!(next, tensor.shape[usize::from(!by_rows)]);
        assert_eq!(held.iter().map(|shard| shard.elements()).sum::<u64>(), tensor.elements());
    }
}

fn assert_within_budget(model: &Description, machine: &Machine, plan: &Plan) {
    assert!((plan.context..=16 * plan.context).contains(&plan.token_capacity));
    for (rank, share) in plan.ranks.iter().enumerate() {
        assert!(!share.layers.is_empty());
        assert_eq!(share.heads.start, share.kv_heads.start * model.heads_per_kv());
        assert_eq!(share.heads.end, share.kv_heads.end * model.heads_per_kv());
        assert!(plan.ranks[..rank].iter().all(|other| other.slot != share.slot));
        let entry = 2 * share.kv_heads.len() * model.head_dim * plan.dtype.bytes();
        let cache = (share.layers.len() * entry * plan.token_capacity) as u64;
        assert!(plan.weight_bytes(model, rank) + cache + GIB < share.memory_bytes);
        assert!(share.memory_bytes <= machine.slots[share.slot].free_bytes);
    }
    if plan.mode == Mode::DeviceMap {
        let layers = plan.ranks.iter().flat_map(|share| share.layers.clone());
        assert!(layers.eq(0..model.layers.len()));
        assert!(plan.ranks[0].embeds && plan.ranks[plan.world_size() - 1].samples);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn plans_are_whole_and_within_budget_and_remedies_fit(
        model in models(),
        dtype in select(DType::ALL.to_vec()),
        free in proptest::collection::vec(0..25u64, 1..9),
        options in options(),
    ) {
        let machine = cards(&free);
        let shortfall = match plan(&model, dtype, &machine, &options) {
            Ok(planned) => {
                assert_every_element_is_owned(&model, &planned);
                assert_within_budget(&model, &machine, &planned);
                let roomy = plan(&model, dtype, &cards(&vec![1 << 20; free.len()]), &options);
                prop_assert_eq!(roomy.unwrap().fingerprint, planned.fingerprint);
                return Ok(());
            }
            Err(PlanError::DoesNotFit(shortfall)) => shortfall,
            Err(other) => {
                prop_assert_eq!(model.family, "gpt2", "{}", other);
                return Ok(());
            }
        };
        prop_assert!(shortfall.missing_bytes > 0);
        for &remedy in &shortfall.remedies {
            let (mut dtype, mut machine, mut options) = (dtype, machine.clone(), options.clone());
            match remedy {
                Remedy::Context(tokens) => options.context = Some(tokens),
                Remedy::DType(smaller) => dtype = smaller,
                Remedy::DeviceMap => options.mode = ModeChoice::DeviceMap,
                Remedy::TensorParallel => {
                    options.mode = ModeChoice::TensorParallel;
                    options.tp_fallback = TpFallback::ReduceGpus;
                }
                Remedy::Cards { number, free_bytes } => {
                    machine = cards(&vec![free_bytes / GIB; number]);
                }
            }
            prop_assert!(plan(&model, dtype, &machine, &options).is_ok(), "{}", shortfall);
        }
    }
}
