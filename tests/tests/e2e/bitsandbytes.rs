//! Quantised tasks get the logits of transformers with bitsandbytes, bit for bit.
//!
//! The library computes in other ways on a card, and `gpu-check nf4` compares those.

use std::collections::BTreeSet;
use std::fs;

use crynux_protocol::bitsandbytes::VARIABLE;
use crynux_tests::{Launch, Mode, Served, Tiny, assert_same_outcomes, run_tasks_in};
use serde_json::{Value, json};

fn tiny() -> &'static Tiny {
    Tiny::made_by("bitsandbytes")
}

pub fn with_library(launch: Launch) -> Launch {
    launch.env(VARIABLE, tiny().expected()["library"].as_str().unwrap())
}

#[test]
fn every_family_and_setting_equals_transformers_on_one_rank_and_in_a_device_map() {
    let (tasks, expected) = tiny().all_cases(Mode::DeviceMap);
    // On a card the kernel depends on a matrix's shape, so it must be joined as transformers' is.
    let models = tiny().expected()[Mode::DeviceMap.key()].as_object().unwrap().values();
    let matrices: BTreeSet<String> = (models.flat_map(|cases| cases.as_array().unwrap()))
        .flat_map(|case| case["checksums"].as_array().unwrap())
        .map(|it| format!("{} x {}, whose checksum is {}", it[0], it[1], it[2]))
        .collect();
    for ranks in [1, 2] {
        let launch = with_library(Launch::run_on_cpu(ranks)).option("--log", "debug");
        let run = run_tasks_in(launch, &tasks, ranks, Mode::DeviceMap);
        let logged = run.log.lines().filter_map(|line| {
            Some(line.split_once("quantised a matrix of ")?.1.split_once(" rank=")?.0.to_owned())
        });
        assert_eq!(BTreeSet::from_iter(logged), matrices);
        assert_same_outcomes(&tasks, &run.outcomes, &expected);
    }
}

#[test]
fn a_rank_counts_the_bytes_that_transformers_holds() {
    let model = "vision-qwen3-5";
    let tasks = tiny().cases(model, Mode::DeviceMap).0;
    for (mode, at) in [("nf4", 0), ("int8", tasks.len() - 1)] {
        let launch = with_library(Launch::run_on_cpu(1));
        let run = run_tasks_in(launch, &tasks[at..=at], 1, Mode::DeviceMap);
        let expected = &tiny().expected()[Mode::DeviceMap.key()][model][at]["weight_bytes"];
        assert_eq!(run.report["ranks"][0]["weight_bytes"], *expected, "{mode}");
    }
}

#[test]
fn where_stock_would_split_it_a_task_runs_as_a_device_map_with_a_warning() {
    let (tasks, expected) = tiny().cases("qwen3", Mode::DeviceMap);
    let run = || with_library(Launch::run_on_cpu(2)).option("--task", &tasks[0]);
    let finished = run().finish();
    assert_eq!(finished.stdout.trim_end(), expected[0].result, "{}", finished.stderr);
    assert!(finished.stderr.contains("fails on a quantised task under tensor parallel"));
    run().option("--mode", "tensor-parallel").fails_with(&["matrices cannot be split"]);
    run().option("--numerics", "invariant").fails_with(&["needs reference numerics"]);
}

#[test]
fn a_server_runs_a_task_once_the_library_is_installed_and_until_then_says_how_to_get_it() {
    let (tasks, expected) = tiny().cases("qwen3", Mode::DeviceMap);
    let tasks = tasks.iter().map(|it| serde_json::from_slice(&fs::read(it).unwrap()).unwrap());
    let (tasks, folder): (Vec<Value>, _) = (tasks.collect(), tempfile::tempdir().unwrap());
    let advice = "pip install --no-deps --target FOLDER bitsandbytes==0.50.2";
    let run = Launch::run_on_cpu(1).env(VARIABLE, folder.path()).option("--task", "-");
    run.stdin(tasks[0].to_string()).fails_with(&["Task execution error", advice, VARIABLE]);

    let launch = Launch::new("serve").on_cpu(1).option("--model", tiny().model("qwen3"));
    let served = Served::start(launch.env(VARIABLE, folder.path()));
    let refusal = served.post("/v1/tasks", &tasks[0]).json();
    assert!(refusal["error"]["message"].as_str().unwrap().contains(advice), "{refusal}");

    let installed = format!("{}/bitsandbytes", tiny().expected()["library"].as_str().unwrap());
    std::os::unix::fs::symlink(installed, folder.path().join("bitsandbytes")).unwrap();
    let mut plain = tasks[0].clone();
    plain["quantization_config"] = json!(null);
    assert_ne!(served.post("/v1/tasks", &plain).text(), expected[0].result);
    for (task, expected) in tasks.iter().zip(&expected) {
        assert_eq!(served.post("/v1/tasks", task).text(), expected.result);
    }
}
