//! Plans for the configurations of published models.

use std::path::{Path, PathBuf};

use crynux_protocol::description::DType;
use crynux_protocol::draft::Speculation;
use crynux_protocol::plan::{Mode, Pool};

use super::fixtures::{GIB, cards, consumer_cards, invariant};
use crate::models::ModelConfig;
use crate::planner::{PlanOptions, TpFallback, plan};

/// Each model's parameter count, and the numbers of cards up to 8 that run it tensor parallel.
const SUPPORTED: &[(&str, u64, &[usize])] = &[
    ("Qwen--Qwen2.5-72B", 72_706_203_648, &[2, 4, 8]),
    ("Qwen--Qwen2.5-7B-Instruct", 7_615_616_512, &[2, 4]),
    ("Qwen--Qwen2.5-VL-7B-Instruct", 8_292_166_656, &[2, 4]),
    ("Qwen--Qwen3-30B-A3B", 30_532_122_624, &[2, 4]),
    ("Qwen--Qwen3-VL-4B-Instruct", 4_437_815_808, &[]),
    ("Qwen--Qwen3.5-27B", 27_356_728_560, &[2, 4]),
    ("Qwen--Qwen3.5-35B-A3B", 35_107_181_936, &[2]),
    ("google--gemma-3-27b-it", 27_432_406_640, &[2, 4, 8]),
    ("google--gemma-3-4b-it", 4_300_079_472, &[2, 4]),
    ("microsoft--Phi-3-mini-128k-instruct", 3_821_079_552, &[2, 4, 8]),
    ("mistralai--Mixtral-8x7B-v0.1", 46_702_792_704, &[2, 4, 8]),
    ("Qwen--Qwen3-0.6B", 596_049_920, &[2, 4, 8]),
    ("Qwen--Qwen3-32B", 32_762_123_264, &[2, 4, 8]),
    ("Qwen--Qwen3-8B", 8_190_735_360, &[2, 4, 8]),
    ("meta-llama--Llama-3.1-70B-Instruct", 70_553_706_496, &[2, 4, 8]),
    ("meta-llama--Llama-3.1-8B-Instruct", 8_030_261_248, &[2, 4, 8]),
    ("meta-llama--Llama-3.2-3B-Instruct", 3_212_749_824, &[2, 4, 8]),
    ("mistralai--Mistral-7B-v0.1", 7_241_732_096, &[2, 4, 8]),
];

fn configurations() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/model-configs")
}

#[test]
#[ignore = "needs ../shared"]
fn consumer_cards_hold_long_contexts_under_invariant() {
    for (name, number, states) in [
        ("Qwen--Qwen3.5-27B", 4, 30),
        ("meta-llama--Llama-3.1-8B-Instruct", 2, 0),
        ("google--gemma-3-27b-it", 4, 0),
    ] {
        let model = ModelConfig::load(&configurations().join(name)).unwrap().description;
        let [plan, with_look_up] = [Speculation::Off, Speculation::Auto].map(|speculation| {
            let options = PlanOptions { speculate: Some(speculation), ..invariant() };
            plan(&model, DType::BFloat16, &consumer_cards(number), &options).unwrap()
        });
        assert!(plan.context >= 131_072, "{name}: {}", plan.context);
        assert_eq!(
            (with_look_up.speculation, with_look_up.context),
            (Speculation::Auto, plan.context)
        );
        assert!(plan.paging.unwrap().blocks[Pool::States] >= states, "{name}: {:?}", plan.paging);
    }
}

#[test]
#[ignore = "needs ../shared"]
fn two_consumer_cards_and_64_gib_hold_gpt_oss_120b() {
    let folder = configurations().join("../more-configs/openai--gpt-oss-120b");
    let model = ModelConfig::load(&folder).unwrap().description;
    let options = PlanOptions { context: Some(32_768), host_memory: Some(64 * GIB), ..invariant() };
    let plan = plan(&model, DType::BFloat16, &consumer_cards(2), &options).unwrap();
    assert_eq!((plan.mode, plan.context), (Mode::TensorParallel, 32_768));
    assert!(plan.ranks.iter().all(|rank| (10 * GIB..12 * GIB).contains(&rank.host_bytes)));
}

#[test]
#[ignore = "needs ../shared"]
fn real_configurations_are_planned_or_refused() {
    let root = configurations();
    let entries = root.read_dir().expect("../shared has the data");
    for folder in entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()) {
        if !SUPPORTED.iter().any(|(name, ..)| folder.ends_with(name)) {
            let message = ModelConfig::load(&folder).unwrap_err().to_string();
            assert!(message.contains("diffusers"), "{message}");
        }
    }
    for (name, parameters, sizes) in SUPPORTED.iter().copied() {
        let config = ModelConfig::load(&root.join(name)).unwrap();
        let (model, dtype) = (&config.description, config.dtype.unwrap_or(DType::BFloat16));
        assert_eq!(model.parameters(), parameters, "{name}");
        for number in 1..=8 {
            let exact = sizes.iter().find(|&&size| size == number);
            let reduced = sizes.iter().rfind(|&&size| size <= number);
            for (tp_fallback, size) in
                [(TpFallback::DeviceMap, exact), (TpFallback::ReduceGpus, reduced)]
            {
                let options = PlanOptions { tp_fallback, ..PlanOptions::default() };
                let plan = plan(model, dtype, &cards(&vec![180; number]), &options).unwrap();
                let expected =
                    size.map_or((Mode::DeviceMap, number), |&size| (Mode::TensorParallel, size));
                assert_eq!((plan.mode, plan.world_size()), expected, "{name}: {}", plan.reason);
            }
        }
    }
}
