//! Every vision tower gives transformers' bits, however its language model is split.

use std::fs;
use std::path::PathBuf;

use crynux_tests::{Launch, Mode, Outcome, Tiny, fetch, run_tasks, run_tasks_in, shared};

const SMOLVLM: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";

type Cases = (Vec<PathBuf>, Vec<Outcome>);

fn assert_all_equal(tasks: &[PathBuf], actual: &[Outcome], expected: &[Outcome]) {
    let differences: Vec<_> = (tasks.iter().zip(actual.iter().zip(expected)))
        .filter(|(_, (actual, expected))| actual != expected)
        .map(|(task, (actual, expected))| {
            format!("{}\n  actual   {actual:?}\n  expected {expected:?}", task.display())
        })
        .collect();
    let (count, listing) = (differences.len(), differences.join("\n"));
    assert!(differences.is_empty(), "{count} of {} tasks differ:\n{listing}", tasks.len());
}

fn assert_equals_transformers((tasks, expected): &Cases, ranks: usize, mode: Mode) {
    assert_all_equal(tasks, &run_tasks(tasks, ranks, mode).outcomes, expected);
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
    assert_all_equal(&tasks, &run(2, "1", Mode::DeviceMap), &whole);
    assert_all_equal(&tasks, &run(3, "1", Mode::TensorParallel), &whole);
    // Rounding is too small in float32 to turn these choices, so a difference is a wrong rule.
    for (task, (actual, expected)) in tasks.iter().zip(whole.iter().zip(&expected)) {
        if name(task).starts_with("float32-greedy") {
            assert_eq!(actual.result, expected.result, "{}", task.display());
        }
    }
}

/// Each model has text alone, one image, two, two sampled rows and two beams.
macro_rules! towers {
    ($($maker:ident::$model:ident $(+ $sharded:ident)?),* $(,)?) => {$(
        mod $model {
            use super::*;

            fn cases(mode: Mode) -> Cases {
                Tiny::made_by(stringify!($maker)).cases(&stringify!($model).replace('_', "-"), mode)
            }

            #[test]
            fn one_rank_and_a_device_map() {
                assert_equals_transformers(&cases(Mode::DeviceMap), 1, Mode::DeviceMap);
                assert_equals_transformers(&cases(Mode::DeviceMap), 2, Mode::DeviceMap);
            }

            $(#[test]
            fn $sharded() {
                assert_equals_transformers(&cases(Mode::TensorParallel), 2, Mode::TensorParallel);
            })?

            #[test]
            fn invariant_on_any_ranks_and_threads() {
                assert_invariant(cases(Mode::DeviceMap));
            }
        }
    )*};
}

towers!(
    vision::idefics3 + tensor_parallel,
    vision::smolvlm + tensor_parallel,
    vision::qwen2_5_vl + tensor_parallel,
    vision::qwen3_vl,
    vision::qwen3_5 + tensor_parallel,
    vision::qwen3_5_moe + tensor_parallel,
    towers::gemma3 + tensor_parallel,
    towers::gemma4 + tensor_parallel,
    towers::mistral3 + tensor_parallel,
    towers::qwen3_vl_moe + tensor_parallel,
);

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
