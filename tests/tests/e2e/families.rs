//! Tiny random models give transformers' logits and results, bit for bit, in every dtype.

use crynux_tests::{Mode, Tiny, assert_outcomes};

fn assert_equals_transformers(tiny: &Tiny, model: &str, ranks: usize, mode: Mode) {
    assert_outcomes(tiny.cases(model, mode), ranks, mode);
}

#[test]
fn plain_families_equal_transformers_on_one_rank() {
    assert_outcomes(Tiny::get().cases_without(&[], Mode::DeviceMap), 1, Mode::DeviceMap);
}

#[test]
fn plain_families_equal_transformers_under_its_tensor_parallel_plan() {
    let cases = Tiny::get().cases_without(&["gpt2"], Mode::TensorParallel);
    assert_outcomes(cases, 2, Mode::TensorParallel);
}

#[test]
fn modern_families_equal_transformers_on_one_rank_and_as_a_device_map() {
    for ranks in [1, 2] {
        assert_outcomes(Tiny::modern().cases_without(&[], Mode::DeviceMap), ranks, Mode::DeviceMap);
    }
}

#[test]
fn modern_families_equal_transformers_under_its_tensor_parallel_plan() {
    let cases = Tiny::modern().cases_without(&[], Mode::TensorParallel);
    assert_outcomes(cases, 2, Mode::TensorParallel);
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
