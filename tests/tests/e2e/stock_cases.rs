//! Real weights give the bytes that the stock worker wrote.

use std::fs;

use crynux_tests::{DISTILGPT2, Launch, Mode, SMOLLM2, fetch, run_tasks, shared};

const SMOLLM2_CASES: &[&str] = &[
    "greedy-length",
    "system-eos",
    "multi-turn",
    "unicode-emoji",
    "content-blocks",
    "do-sample-unset",
    "lenient",
    "tools-history",
    "repetition-penalty",
    "return-sequences",
    "beams",
    "sample-min-p",
    "sample-temperature",
    "sample-top-k",
    "sample-top-p",
    "sample-typical-p",
];
const DISTILGPT2_CASES: &[&str] = &["no-template", "no-template-sample"];

fn assert_stock_bytes(model: &str, cases: &[&str], ranks: usize) {
    let folder = shared("stock-cases");
    fetch(model);
    let tasks: Vec<_> = cases.iter().map(|case| folder.join(case).join("task.json")).collect();
    let outcomes = run_tasks(&tasks, ranks, Mode::DeviceMap).outcomes;
    let mut differences = Vec::new();
    for (case, outcome) in cases.iter().zip(outcomes) {
        let stock = fs::read_to_string(folder.join(case).join("0.json")).unwrap();
        if outcome.result != stock {
            differences.push(format!("{case}\n  ours  {}\n  stock {stock}", outcome.result));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

/// `node::alone` has the same cases on one rank.
#[test]
#[ignore = "needs ../shared"]
fn smollm2_on_two_stages() {
    assert_stock_bytes(SMOLLM2, SMOLLM2_CASES, 2);
}

#[test]
#[ignore = "needs ../shared"]
fn distilgpt2_on_one_rank() {
    assert_stock_bytes(DISTILGPT2, DISTILGPT2_CASES, 1);
}

#[test]
#[ignore = "needs ../shared"]
fn distilgpt2_on_two_stages() {
    assert_stock_bytes(DISTILGPT2, DISTILGPT2_CASES, 2);
}

#[test]
#[ignore = "needs ../shared"]
fn failures_have_the_stock_words() {
    let folder = shared("stock-cases");
    fetch(SMOLLM2);
    for case in [
        "error-model-missing",
        "error-negative-seed",
        "error-sample-temperature-zero",
        "invalid-null-in-generation-config",
        "invalid-role",
    ] {
        let stock = fs::read_to_string(folder.join(case).join("error.txt")).unwrap();
        let launch = Launch::run_on_cpu(1).option("--task", folder.join(case).join("task.json"));
        let run = launch.arg("--offline").finish();
        let kinds = ["Task args invalid", "Task model not downloaded", "Task execution error"];
        let named: Vec<_> = kinds.into_iter().filter(|kind| run.stderr.contains(kind)).collect();
        assert_eq!((run.status.code(), named), (Some(1), vec![stock.trim()]), "{case}: {run:?}");
    }
}

#[test]
#[ignore = "needs ../shared"]
fn stop_strings_work_where_the_stock_worker_fails() {
    let folder = shared("stock-cases");
    fetch(SMOLLM2);
    let recorded = folder.join("error-stop-strings/task.json");
    // The model never writes the recorded task's "five", so a copy stops at a word that it does.
    let stopping = tempfile::NamedTempFile::new().unwrap();
    fs::write(&stopping, fs::read_to_string(&recorded).unwrap().replace("five", "confusion"))
        .unwrap();
    let run = run_tasks(&[recorded.as_path(), stopping.path()], 1, Mode::DeviceMap);
    let (whole, stopped) = (run.outcomes[0].text(), &run.outcomes[1]);
    assert_eq!(Some(&*stopped.text()), whole.split_inclusive("confusion").next());
    assert!(stopped.text().len() < whole.len(), "{whole}");
    assert!(stopped.result.contains(r#""finish_reason": "stop""#), "{stopped:?}");
    assert!(run.log.contains("the stock worker fails on stop_strings"), "{}", run.log);
}
