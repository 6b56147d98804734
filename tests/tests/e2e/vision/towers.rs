//! Every vision tower gives transformers' bits, however its language model is split.

use std::fs;
use std::path::PathBuf;

use crynux_tests::{
    Launch, Mode, Tiny, assert_outcomes, assert_same_outcomes, fetch, run_tasks, run_tasks_in,
    shared,
};

const SMOLVLM: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";

/// Each model has text alone, one image, two, two sampled rows and two beams.
fn idefics_and_qwen() -> &'static Tiny {
    Tiny::made_by("vision")
}

fn gemma_mistral_and_qwen_moe() -> &'static Tiny {
    Tiny::made_by("towers")
}

fn assert_equals_transformers_unsharded(tiny: &Tiny) {
    for ranks in [1, 2] {
        assert_outcomes(tiny.cases_without(&[], Mode::DeviceMap), ranks, Mode::DeviceMap);
    }
}

fn assert_invariant(tiny: &Tiny) {
    let (tasks, expected) = tiny.cases_without(&[], Mode::DeviceMap);
    let name = |task: &PathBuf| task.file_name().unwrap().to_string_lossy().into_owned();
    let (tasks, expected): (Vec<_>, Vec<_>) =
        tasks.into_iter().zip(expected).filter(|(task, _)| !name(task).contains("beams")).unzip();
    let run = |ranks: usize, threads: &str, mode| {
        let launch = Launch::new("run").args(["--device", "cpu", "--numerics", "invariant"]);
        let launch = launch.option("--ranks", ranks.to_string()).option("--threads", threads);
        run_tasks_in(launch, &tasks, ranks, mode).outcomes
    };
    let whole = run(1, "2", Mode::DeviceMap);
    assert_same_outcomes(&tasks, &run(2, "1", Mode::DeviceMap), &whole);
    assert_same_outcomes(&tasks, &run(3, "1", Mode::TensorParallel), &whole);
    // Rounding is too small in float32 to turn these choices, so a difference is a wrong rule.
    for (task, (actual, expected)) in tasks.iter().zip(whole.iter().zip(&expected)) {
        if name(task).starts_with("float32-greedy") {
            assert_eq!(actual.result, expected.result, "{}", task.display());
        }
    }
}

#[test]
fn idefics_and_qwen_on_one_rank_and_as_a_device_map() {
    assert_equals_transformers_unsharded(idefics_and_qwen());
}

#[test]
fn idefics_and_qwen_under_tensor_parallel() {
    let cases = idefics_and_qwen().cases_without(&["qwen3-vl"], Mode::TensorParallel);
    assert_outcomes(cases, 2, Mode::TensorParallel);
}

#[test]
fn idefics_and_qwen_are_invariant_on_any_ranks_and_threads() {
    assert_invariant(idefics_and_qwen());
}

#[test]
fn gemma_mistral_and_qwen_moe_on_one_rank_and_as_a_device_map() {
    assert_equals_transformers_unsharded(gemma_mistral_and_qwen_moe());
}

#[test]
fn gemma_mistral_and_qwen_moe_under_tensor_parallel() {
    let cases = gemma_mistral_and_qwen_moe().cases_without(&[], Mode::TensorParallel);
    assert_outcomes(cases, 2, Mode::TensorParallel);
}

#[test]
fn gemma_mistral_and_qwen_moe_are_invariant_on_any_ranks_and_threads() {
    assert_invariant(gemma_mistral_and_qwen_moe());
}

fn assert_stock_bytes(cases: &[&str], ranks: usize, mode: Mode) {
    let folder = shared("stock-cases");
    fetch(SMOLVLM);
    let tasks: Vec<_> = cases.iter().map(|case| folder.join(case).join("task.json")).collect();
    for (case, outcome) in cases.iter().zip(run_tasks(&tasks, ranks, mode).outcomes) {
        let stock = fs::read_to_string(folder.join(case).join("0.json")).unwrap();
        assert_eq!(outcome.result, stock, "{case}");
    }
}

// The tower takes half a minute for each image on each rank, so the modes share the two cases. The
// launcher decodes a file, whatever the mode.

#[test]
#[ignore = "needs ../shared"]
fn real_weights_on_one_rank() {
    assert_stock_bytes(&["vlm-png"], 1, Mode::DeviceMap);
}

#[test]
#[ignore = "needs ../shared"]
fn real_weights_on_two_stages() {
    assert_stock_bytes(&["vlm-jpeg"], 2, Mode::DeviceMap);
}

#[test]
#[ignore = "needs ../shared"]
fn real_weights_on_three_tensor_parallel_ranks() {
    assert_stock_bytes(&["vlm-png"], 3, Mode::TensorParallel);
}
