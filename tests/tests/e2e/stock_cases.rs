//! Real weights give the bytes that the stock worker wrote.

use std::fs;

use crynux_tests::{DISTILGPT2, Mode, SMOLLM2, fetch, run_tasks, shared};

const SMOLLM2_CASES: &[&str] = &[
    "greedy-length",
    "system-eos",
    "multi-turn",
    "unicode-emoji",
    "content-blocks",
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

fn assert_stock_bytes(model: &'static str, cases: &[&str], ranks: usize) {
    let Some(folder) = shared("stock-cases") else { return };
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

#[test]
fn smollm2_on_one_rank() {
    assert_stock_bytes(SMOLLM2, SMOLLM2_CASES, 1);
}

#[test]
fn smollm2_on_two_stages() {
    assert_stock_bytes(SMOLLM2, SMOLLM2_CASES, 2);
}

#[test]
fn distilgpt2_on_one_rank() {
    assert_stock_bytes(DISTILGPT2, DISTILGPT2_CASES, 1);
}

#[test]
fn distilgpt2_on_two_stages() {
    assert_stock_bytes(DISTILGPT2, DISTILGPT2_CASES, 2);
}
