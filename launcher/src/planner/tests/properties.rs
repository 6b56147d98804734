//! Properties of every plan, over random models, machines and options.

use std::collections::BTreeMap;
use std::ops::Range;

use crynux_protocol::description::{
    DType, Description, FeedForward, Layout, Mixer, Part, Quantize,
};
use crynux_protocol::plan::{CacheDType, Mode, Numerics, Plan, Pool, RankPlan, SLAB_PAGES, Shard};
use crynux_protocol::step::PAGE_TOKENS;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::fixtures::{GIB, cards, cpu_ranks, describe, plan_stored};
use crate::devices::Machine;
use crate::planner::{ModeChoice, PlanError, PlanOptions, Suggestion, TpFallback, plan};

const FAMILIES: &[&str] = &[
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gpt2",
    "phi3",
    "gemma3_text",
    "mixtral",
    "qwen3_moe",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "qwen3_next",
    "gpt_oss",
    "gemma4_text",
    "glm4_moe",
    "ministral3",
];

prop_compose! {
    pub fn models()(
        family in select(FAMILIES),
        layers in 1..12,
        kv_heads in select(vec![1, 2, 3, 4, 8, 24]),
        heads_per_kv in 1..5,
        intermediate in select(vec![1001, 12_288, 98_304]),
        vocab in select(vec![50_257, 49_152, 786_432]),
        positions in select(vec![512, 32_768, 131_072]),
        tied in any::<bool>(),
        biased in any::<bool>(),
        window in select(vec![100, 4096]),
        has_unlike_layers in proptest::bool::weighted(0.3),
    ) -> Description {
        let mut model = describe(json!({
            "model_type": family, "num_hidden_layers": layers, "num_key_value_heads": kv_heads,
            "num_attention_heads": kv_heads * heads_per_kv, "hidden_size": kv_heads * heads_per_kv * 128,
            "intermediate_size": intermediate, "vocab_size": vocab, "tie_word_embeddings": tied,
            "max_position_embeddings": positions, "attention_bias": biased, "mlp_bias": biased,
            "sliding_window": matches!(family, "mistral" | "gemma3_text" | "gemma4_text" | "gpt_oss").then_some(window),
            "hidden_size_per_layer_input": 0, "enable_moe_block": biased, "top_k_experts": 2,
            "moe_intermediate_size": 768,
            "num_experts": 8, "num_experts_per_tok": 2, "mlp_only_layers": [0, 3],
            "linear_num_key_heads": kv_heads, "linear_num_value_heads": kv_heads * heads_per_kv,
        }));
        if has_unlike_layers && model.layout == Layout::Linear {
            for it in model.attentions_mut().skip(1).step_by(2) {
                (it.kv_heads, it.head_dim) = (it.kv_heads / it.kv_heads.min(4), 2 * it.head_dim);
            }
        }
        model
    }
}

prop_compose! {
    pub fn options()(
        mode in select(vec![ModeChoice::Auto, ModeChoice::DeviceMap]),
        tp_fallback in select(vec![TpFallback::DeviceMap, TpFallback::ReduceGpus]),
        context in proptest::option::of(1..100_000usize),
        numerics in select(vec![Numerics::Reference, Numerics::Invariant]),
        chunk_tokens in proptest::option::of(1..5000usize),
        more_cache in proptest::option::weighted(0.3, 0..300_000usize),
        no_prefix_cache in any::<bool>(),
        quantize in select(vec![None, None, Some(Quantize::Int8), Some(Quantize::Int4)]),
        kv_cache in select(vec![CacheDType::Model, CacheDType::Model, CacheDType::Fp8]),
        host_memory in proptest::option::weighted(0.5, 0..40 * GIB),
    ) -> PlanOptions {
        let cache_tokens = more_cache.map(|more| context.unwrap_or(1) + more);
        let options = PlanOptions {
            mode, tp_fallback, context, numerics: Some(numerics), chunk_tokens, cache_tokens,
            no_prefix_cache, host_memory, ..PlanOptions::default()
        };
        match numerics {
            Numerics::Invariant => PlanOptions { quantize, kv_cache, ..options },
            Numerics::Reference => options,
        }
    }
}

fn assert_every_element_is_owned(model: &Description, plan: &Plan) {
    let mut held = BTreeMap::<_, Vec<Shard>>::new();
    for shard in plan.ranks.iter().flat_map(|rank| rank.shards(model, plan.numerics)) {
        held.entry(shard.tensor.id).or_default().push(shard);
    }
    for tensor in model.tensors() {
        use Part::*;
        let (part, held) = (tensor.id.part, &held[&tensor.id]);
        // These follow the query or value heads, which `assert_within_budget` checks.
        let is_shared = matches!(part, Key | Value | LinearQuery | LinearKey | QueryConv | KeyConv)
            || matches!(part, LinearInputs | BetaTimeStep);
        if plan.numerics == Numerics::Invariant && is_shared {
            continue;
        }
        if held.iter().all(|shard| shard.elements() == tensor.elements()) {
            let copies = match plan.mode {
                Mode::TensorParallel => plan.world_size(),
                _ if part == Embedding && model.tied_head => plan.world_size().min(2),
                _ => 1,
            };
            assert_eq!(held.len(), copies, "{tensor:?}");
            continue;
        }
        let by_rows = held.iter().any(|shard| shard.rows.len() < tensor.shape[0]);
        let by_heads = match plan.numerics {
            Numerics::Invariant => part == Query,
            Numerics::Reference if model.layout == Layout::Joined => false,
            Numerics::Reference => matches!(part, Query | Key | Value | AttentionOutput),
        };
        let layer = tensor.id.layer.filter(|_| by_heads);
        let unit = layer.map_or(1, |layer| model.layers[layer].mixer.value_dim());
        let mut next = 0;
        for shard in held {
            let block = if by_rows { &shard.rows } else { &shard.columns };
            assert_eq!((block.start, block.end % unit), (next, 0), "{shard:?}");
            next = block.end;
        }
        assert_eq!(next, tensor.shape[usize::from(!by_rows)]);
        assert_eq!(held.iter().map(|shard| shard.elements()).sum::<u64>(), tensor.elements());
    }
}

fn assert_cache_is_within_limits(model: &Description, options: &PlanOptions, plan: &Plan) {
    let page = if plan.numerics == Numerics::Invariant { PAGE_TOKENS } else { 1 };
    let sequence = plan.context.next_multiple_of(page);
    let contexts = if plan.numerics == Numerics::Invariant { 128 } else { 16 };
    assert!((sequence..=contexts * sequence).contains(&plan.token_capacity));
    assert!(plan.token_capacity.is_multiple_of(page));
    assert!(options.cache_tokens.is_none_or(|cap| plan.token_capacity < cap + page));
    assert_eq!(plan.paging.is_some(), plan.numerics == Numerics::Invariant);
    let Some(paging) = plan.paging else { return };

    assert!((PAGE_TOKENS..=sequence).contains(&paging.chunk_tokens));
    assert!(paging.chunk_tokens.is_multiple_of(PAGE_TOKENS));
    assert_eq!(paging.prefix_cache, !options.no_prefix_cache);
    let pages = sequence / PAGE_TOKENS;
    let in_windows = 7 * paging.window_pages_per_row() + paging.window_pages_in_prefill();
    for (pool, least) in Pool::ALL.into_iter().zip([pages, in_windows.min(pages), 16]) {
        match model.layers.iter().any(|layer| paging.pool_of(layer) == pool) {
            true => assert!(paging.blocks[pool] >= least.max(1), "{paging:?}"),
            false => assert_eq!(paging.blocks[pool], 0),
        }
    }
    assert!([0, plan.token_capacity / PAGE_TOKENS].contains(&paging.blocks[Pool::Pages]));
    assert!(paging.blocks[Pool::States] <= 192);
}

/// The sizes of the tensors that a rank allocates for a full cache.
pub fn cache_tensors(model: &Description, plan: &Plan, rank: &RankPlan) -> Vec<usize> {
    let is_fp8 = plan.paging.is_some_and(|paging| paging.dtype == CacheDType::Fp8);
    let block_bytes = |layer: usize, tokens: usize| {
        let own = &rank.layer_shards[layer];
        match model.layers[layer].mixer {
            Mixer::Attention(it) => {
                let head = if is_fp8 { it.head_dim + 1 } else { it.head_dim * plan.dtype.bytes() };
                2 * own.kv_heads.len() * head * tokens
            }
            Mixer::Linear(it) => {
                let values = own.heads.len() * it.value_dim;
                let channels = 2 * own.kv_heads.len() * it.key_dim + values;
                4 * (values * it.key_dim + (it.taps - 1) * channels)
            }
        }
    };
    let Some(paging) = plan.paging else {
        let layers = rank.layers.clone().filter(|&it| model.layers[it].attention().is_some());
        return vec![layers.map(|layer| block_bytes(layer, plan.token_capacity)).sum()];
    };
    let tensors = Pool::ALL.into_iter().flat_map(|pool| {
        let layers = rank.layers.clone().filter(|&it| paging.pool_of(&model.layers[it]) == pool);
        let bytes: usize = layers.map(|layer| block_bytes(layer, PAGE_TOKENS)).sum();
        let (blocks, slab) =
            (paging.blocks[pool], if pool == Pool::States { 1 } else { SLAB_PAGES });
        (0..blocks).step_by(slab).map(move |first| slab.min(blocks - first) * bytes)
    });
    tensors.collect()
}

fn assert_within_budget(model: &Description, machine: &Machine, plan: &Plan) {
    for (rank, rank_plan) in plan.ranks.iter().enumerate() {
        assert!(!rank_plan.layers.is_empty());
        assert!(plan.ranks[..rank].iter().all(|other| other.slot != rank_plan.slot));
        for (layer, own) in model.layers.iter().zip(&rank_plan.layer_shards) {
            let [heads, kv_heads] = layer.mixer.heads();
            let used = |head: usize| head / (heads / kv_heads);
            assert_eq!(own.kv_heads, used(own.heads.start)..used(own.heads.end - 1) + 1);
        }
        // A contiguous cache is a tensor for each task, so its rounding is left to the reserve.
        let is_rounded = |bytes: usize| plan.paging.is_some() && bytes >= 10 << 20;
        let rounded = |bytes: usize| {
            bytes.next_multiple_of(if is_rounded(bytes) { 2 << 20 } else { 1 }) as u64
        };
        let cache: u64 = cache_tensors(model, plan, rank_plan).into_iter().map(rounded).sum();
        let parts = rank_plan.memory_parts;
        assert!(cache <= parts.cache, "{cache} {parts:?}");
        assert!(plan.paging.is_none() || parts.cache <= 2 * cache, "{cache} {parts:?}");
        assert_eq!(parts.weights, plan.weight_bytes(model, rank));
        assert!(parts.reserve >= GIB && parts.activations > 0);
        assert_eq!(parts.sampling > 0, rank_plan.samples);
        assert_eq!(parts.total(), rank_plan.memory_bytes);
        assert!(rank_plan.memory_bytes <= machine.slots[rank_plan.slot].free_bytes);
    }
    if plan.mode == Mode::DeviceMap {
        let layers = plan.ranks.iter().flat_map(|rank_plan| rank_plan.layers.clone());
        assert!(layers.eq(0..model.layers.len()));
        assert!(plan.ranks[0].embeds && plan.ranks[plan.world_size() - 1].samples);
    }
}

/// The blocks cover `size` in order, and none is wider than it must be. Returns their widths.
fn assert_tiled(
    plan: &Plan,
    block: impl Fn(&RankPlan) -> &Range<usize>,
    size: usize,
    unit: usize,
) -> Vec<usize> {
    let widest = size.div_ceil(unit).div_ceil(plan.world_size()) * unit;
    let mut next = 0;
    for block in plan.ranks.iter().map(&block) {
        assert_eq!((block.start, block.start % unit), (next, 0));
        assert!((1..=widest).contains(&block.len()), "{block:?} of {size}");
        next = block.end;
    }
    assert_eq!(next, size);
    plan.ranks.iter().map(|rank| block(rank).len()).collect()
}

/// The fewest KV heads that all ranks hold together, by trying every even split of the heads.
fn fewest_kv_heads([heads, kv_heads]: [usize; 2], ranks: usize) -> usize {
    let (least, heads_per_kv) = (heads / ranks, heads / kv_heads);
    let held = |wider: u32| {
        let before = |rank: usize| rank * least + (wider % (1 << rank)).count_ones() as usize;
        (0..ranks)
            .map(|rank| before(rank + 1).div_ceil(heads_per_kv) - before(rank) / heads_per_kv)
            .sum()
    };
    let splits = (0..1u32 << ranks).filter(|wider| wider.count_ones() as usize == heads % ranks);
    splits.map(held).min().unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn invariant_shards_are_balanced_and_keep_the_fingerprint(
        model in models(),
        intermediate in 12..300usize,
        ranks in 2..12usize,
        threads in 1..9usize,
    ) {
        let mut model = Description { vocab: model.vocab.min(60_000), ..model };
        for layer in &mut model.layers {
            match &mut layer.feed_forward {
                FeedForward::Dense(mlp) => mlp.intermediate = intermediate,
                FeedForward::Experts(experts) => {
                    experts.mlp.intermediate = intermediate;
                    experts.shared.iter_mut().for_each(|it| it.mlp.intermediate = intermediate);
                }
            }
        }
        let [heads, _] = model.layers[0].mixer.heads();
        let numerics = Some(Numerics::Invariant);
        let on = |ranks, threads, mode| {
            let options = PlanOptions { mode, numerics, context: Some(100), ..Default::default() };
            plan(&model, DType::BFloat16, &cpu_ranks(ranks, threads), &options).unwrap()
        };
        let planned = on(ranks, threads, ModeChoice::Auto);
        prop_assert_eq!(&planned.fingerprint, &on(1, 1, ModeChoice::Auto).fingerprint);
        prop_assert_eq!(&planned.fingerprint, &on(ranks, 1, ModeChoice::DeviceMap).fingerprint);
        prop_assert_eq!(planned.reason.contains("attention head"), ranks > heads);
        if heads == 1 {
            prop_assert_eq!(planned.mode, Mode::DeviceMap);
            return Ok(());
        }
        let ranks = ranks.min(heads);
        prop_assert_eq!((planned.mode, planned.world_size()), (Mode::TensorParallel, ranks));

        for (index, layer) in model.layers.iter().enumerate() {
            let widths = assert_tiled(&planned, |rank| &rank.layer_shards[index].heads, heads, 1);
            prop_assert!(widths.iter().all(|&width| width >= heads / ranks));
            let kv_heads = planned.ranks.iter().map(|rank| rank.layer_shards[index].kv_heads.len());
            prop_assert_eq!(kv_heads.sum::<usize>(), fewest_kv_heads(layer.mixer.heads(), ranks));
        }
        let unit = if intermediate.div_ceil(16) < ranks { 1 } else { 16 };
        let is_dense = model.layers[0].mlp().is_some();
        for widths in [
            assert_tiled(&planned, |rank| match is_dense {
                true => &rank.layer_shards[0].intermediate,
                false => &rank.layer_shards[0].expert_intermediate,
            }, intermediate, unit),
            assert_tiled(&planned, |rank| &rank.hidden, model.hidden, 16),
            assert_tiled(&planned, |rank| &rank.vocab, model.vocab, 16),
        ] {
            prop_assert!(widths.iter().rev().is_sorted(), "{:?}", widths);
        }
    }

    #[test]
    fn plans_cover_the_model_within_budget_and_suggestions_fit(
        model in models(),
        dtype in select(DType::ALL.to_vec()),
        free in proptest::collection::vec(0..25u64, 1..9),
        options in options(),
    ) {
        let machine = cards(&free);
        let dtype = options.quantize.map_or(dtype, |_| DType::BFloat16);
        let insufficient = match plan_stored(&model, dtype, &machine, &options) {
            Ok(planned) => {
                let mut model = model;
                options.quantize.into_iter().for_each(|quantize| model.quantize(quantize));
                assert_every_element_is_owned(&model, &planned);
                assert_within_budget(&model, &machine, &planned);
                assert_cache_is_within_limits(&model, &options, &planned);
                let share = options.host_memory.unwrap_or(0) / free.len() as u64;
                prop_assert!(planned.ranks.iter().all(|rank| rank.host_bytes <= share));
                let options = PlanOptions {
                    chunk_tokens: None, cache_tokens: None, no_prefix_cache: false, ..options
                };
                let unlimited = plan(&model, dtype, &cards(&vec![1 << 20; free.len()]), &options);
                prop_assert_eq!(unlimited.unwrap().fingerprint, planned.fingerprint);
                return Ok(());
            }
            Err(PlanError::DoesNotFit(insufficient)) => insufficient,
            Err(other) => {
                prop_assert_eq!(model.family, "gpt2", "{}", other);
                return Ok(());
            }
        };
        prop_assert!(insufficient.missing_bytes > 0);
        for &suggestion in &insufficient.suggestions {
            let (mut dtype, mut machine, mut options) = (dtype, machine.clone(), options.clone());
            match suggestion {
                Suggestion::Context(tokens) => options.context = Some(tokens),
                Suggestion::DType(smaller) => dtype = smaller,
                Suggestion::Precision(lower) => {
                    options.quantize = lower.quantize.or(options.quantize);
                    options.kv_cache = lower.kv_cache.unwrap_or(options.kv_cache);
                    dtype = lower.dtype.unwrap_or(dtype);
                }
                Suggestion::HostMemory { gib, .. } => options.host_memory = Some(gib * GIB),
                Suggestion::DeviceMap => options.mode = ModeChoice::DeviceMap,
                Suggestion::TensorParallel => {
                    options.mode = ModeChoice::TensorParallel;
                    options.tp_fallback = TpFallback::ReduceGpus;
                }
                Suggestion::Cards { number, free_bytes } => {
                    machine = cards(&vec![free_bytes / GIB; number]);
                }
            }
            prop_assert!(plan_stored(&model, dtype, &machine, &options).is_ok(), "{}", insufficient);
        }
    }
}
