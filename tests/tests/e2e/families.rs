//! Tiny random models give transformers' logits and results, bit for bit, in every dtype.

use std::path::PathBuf;

use crynux_tests::{Mode, Outcome, Tiny, run_tasks};

fn assert_equals_transformers(tiny: &Tiny, model: &str, ranks: usize, mode: Mode) {
    assert_outcomes(tiny.cases(model, mode), ranks, mode);
}

fn assert_outcomes((tasks, expected): (Vec<PathBuf>, Vec<Outcome>), ranks: usize, mode: Mode) {
    let actual = run_tasks(&tasks, ranks, mode).outcomes;
    let differences: Vec<_> = (tasks.iter().zip(actual.iter().zip(&expected)))
        .filter(|(_, (actual, expected))| actual != expected)
        .map(|(task, (actual, expected))| {
            format!("{}\n  actual   {actual:?}\n  expected {expected:?}", task.display())
        })
        .collect();
    let (count, listing) = (differences.len(), differences.join("\n"));
    assert!(differences.is_empty(), "{count} of {} tasks differ:\n{listing}", tasks.len());
}

macro_rules! with_a_tensor_parallel_plan {
    ($tiny:expr; $($model:ident),* $(,)?) => {$(
        mod $model {
            use super::*;

            #[test]
            fn one_rank() {
                let model = stringify!($model).replace('_', "-");
                assert_equals_transformers($tiny, &model, 1, Mode::DeviceMap);
            }

            #[test]
            fn tensor_parallel() {
                let model = stringify!($model).replace('_', "-");
                assert_equals_transformers($tiny, &model, 2, Mode::TensorParallel);
            }
        }
    )*};
}

with_a_tensor_parallel_plan!(
    Tiny::get();
    llama,
    llama_tied,
    llama_llama3_rope,
    llama_yarn_rope,
    llama_linear_rope,
    llama_biases,
    llama_ungrouped,
    llama_token_rules,
    mistral,
    qwen2,
    qwen2_sliding,
    qwen3,
);

with_a_tensor_parallel_plan!(
    Tiny::modern();
    mixtral,
    qwen3_moe,
    qwen3_5,
    qwen3_5_moe,
    gemma3,
    phi3,
    phi3_long,
);

#[test]
fn a_device_map_of_any_modern_family_equals_one_rank() {
    for model in Tiny::modern().names() {
        assert_equals_transformers(Tiny::modern(), model, 2, Mode::DeviceMap);
    }
}

#[test]
fn recent_families_equal_transformers_on_one_rank_and_as_a_device_map() {
    for ranks in [1, 2] {
        assert_outcomes(Tiny::recent().all_cases(Mode::DeviceMap), ranks, Mode::DeviceMap);
    }
}

#[test]
fn recent_families_equal_transformers_under_its_tensor_parallel_plan() {
    assert_outcomes(Tiny::recent().all_cases(Mode::TensorParallel), 2, Mode::TensorParallel);
}

/// Only the models in which it differs from 5.14.1. `gpu-check` compares every family.
#[test]
fn tasks_for_stock_3_8_get_the_bits_of_transformers_5_19() {
    for (ranks, mode) in [(1, Mode::DeviceMap), (2, Mode::TensorParallel)] {
        assert_outcomes(Tiny::made_by("transformers_5_19").all_cases(mode), ranks, mode);
    }
}

#[test]
fn a_stage_may_have_only_linear_layers() {
    assert_equals_transformers(Tiny::modern(), "qwen3-5", 3, Mode::DeviceMap);
}

#[test]
fn gpt2_on_one_rank() {
    assert_equals_transformers(Tiny::get(), "gpt2", 1, Mode::DeviceMap);
}

#[test]
fn gpt2_keeps_its_tied_head_across_stages() {
    assert_equals_transformers(Tiny::get(), "gpt2", 2, Mode::DeviceMap);
}

#[test]
fn later_stages_know_which_of_their_layers_slide() {
    assert_equals_transformers(Tiny::get(), "qwen2-sliding", 3, Mode::DeviceMap);
}

#[test]
fn the_last_stage_applies_token_rules_to_the_whole_sequence() {
    assert_equals_transformers(Tiny::get(), "llama-token-rules", 2, Mode::DeviceMap);
}
