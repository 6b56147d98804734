//! Every vision tower gives transformers' bits, however its language model is split.

use std::fs;
use std::path::PathBuf;

use crynux_tests::{
    Launch, Mode, Outcome, Tiny, assert_same_outcomes, fetch, run_tasks, run_tasks_in, shared,
};

const SMOLVLM: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";

type Cases = (Vec<PathBuf>, Vec<Outcome>);

fn assert_equals_transformers((tasks, expected): &Cases, ranks: usize, mode: Mode) {
    assert_same_outcomes(tasks, &run_tasks(tasks, ranks, mode).outcomes, expected);
}

fn assert_invariant((tasks, expected): Cases) {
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

/// Each model has text alone, one image, two, two sampled rows and two beams.
macro_rules! towers {
    ($($group:ident: $maker:literal, without a tensor parallel plan: $unsharded:expr;)*) => {$(
        mod $group {
            use super::*;

            fn whole() -> Cases {
                Tiny::made_by($maker).cases_without(&[], Mode::DeviceMap)
            }

            #[test]
            fn one_rank_and_a_device_map() {
                assert_equals_transformers(&whole(), 1, Mode::DeviceMap);
                assert_equals_transformers(&whole(), 2, Mode::DeviceMap);
            }

            #[test]
            fn tensor_parallel() {
                let cases = Tiny::made_by($maker).cases_without($unsharded, Mode::TensorParallel);
                assert_equals_transformers(&cases, 2, Mode::TensorParallel);
            }

            #[test]
            fn invariant_on_any_ranks_and_threads() {
                assert_invariant(whole());
            }
        }
    )*};
}

towers! {
    idefics_and_qwen: "vision", without a tensor parallel plan: &["qwen3-vl"];
    gemma_mistral_and_qwen_moe: "towers", without a tensor parallel plan: &[];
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
