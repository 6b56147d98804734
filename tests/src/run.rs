//! Runs task files and collects their results and the report.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{Finished, Launch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    DeviceMap,
    TensorParallel,
}

/// All that must be equal when two runs of a task are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// The bytes of `0.json`.
    pub result: String,
    pub logits_sha256: String,
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
}

pub struct Run {
    pub report: Value,
    /// In the order of the tasks.
    pub outcomes: Vec<Outcome>,
    pub log: String,
}

impl Mode {
    /// As in a report or a plan.
    pub fn key(self) -> &'static str {
        match self {
            Self::DeviceMap => "device_map",
            Self::TensorParallel => "tensor_parallel",
        }
    }
}

impl Outcome {
    pub fn new(result: String, figures: &Value) -> Self {
        Self {
            result,
            logits_sha256: figures["logits_sha256"].as_str().expect("a digest").to_owned(),
            prompt_tokens: figures["prompt_tokens"].as_u64().expect("a prompt's length"),
            completion_tokens: figures["completion_tokens"].as_u64().expect("a reply's length"),
        }
    }

    /// The text of the first choice.
    pub fn text(&self) -> String {
        let result: Value = serde_json::from_str(&self.result).unwrap();
        result["choices"][0]["message"]["content"].as_str().unwrap().to_owned()
    }
}

/// Runs the tasks together in one launch on CPU ranks, and checks that the split was as asked.
pub fn run_tasks(tasks: &[impl AsRef<Path>], ranks: usize, mode: Mode) -> Run {
    run_tasks_in(Launch::run_on_cpu(ranks), tasks, ranks, mode)
}

/// The same, for a `run` that already has its ranks and any other options.
pub fn run_tasks_in(launch: Launch, tasks: &[impl AsRef<Path>], ranks: usize, mode: Mode) -> Run {
    let folder = tempfile::tempdir().unwrap();
    let (results, report) = (folder.path().join("results"), folder.path().join("report.json"));
    let launch = launch.option("--mode", mode.key().replace('_', "-"));
    let launch = launch.option("--output-dir", &results).option("--report", &report);
    let launch = tasks.iter().fold(launch, |launch, task| launch.option("--task", task.as_ref()));
    let Finished { status, stderr: log, .. } = launch.arg("--digest").finish();
    assert!(status.success(), "{status}:\n{log}");

    let report: Value = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
    assert_eq!(report["mode"], mode.key(), "{report:#}");
    assert_eq!(report["world_size"], ranks, "{report:#}");
    // The report has only the first model's plan, and the log has each.
    for plan in log.lines().filter(|line| line.contains(" numerics, ")) {
        assert!(plan.contains(&format!(" INFO {ranks} ")), "not on {ranks} ranks: {plan}");
    }
    let outcomes = match tasks.len() {
        1 => vec![Outcome::new(only_result(&results), &report)],
        count => (0..count)
            .map(|index| {
                Outcome::new(only_result(&results.join(index.to_string())), &report["tasks"][index])
            })
            .collect(),
    };
    Run { report, outcomes, log }
}

/// Runs the tasks in one launch, and compares their outcomes with those given.
#[track_caller]
pub fn assert_outcomes((tasks, expected): (Vec<PathBuf>, Vec<Outcome>), ranks: usize, mode: Mode) {
    assert_same_outcomes(&tasks, &run_tasks(&tasks, ranks, mode).outcomes, &expected);
}

/// Lists every task that differs.
#[track_caller]
pub fn assert_same_outcomes(tasks: &[PathBuf], actual: &[Outcome], expected: &[Outcome]) {
    let differences: Vec<_> = (tasks.iter().zip(actual.iter().zip(expected)))
        .filter(|(_, (actual, expected))| actual != expected)
        .map(|(task, (actual, expected))| {
            format!("{}\n  actual   {actual:?}\n  expected {expected:?}", task.display())
        })
        .collect();
    let (count, listing) = (differences.len(), differences.join("\n"));
    assert!(differences.is_empty(), "{count} of {} tasks differ:\n{listing}", tasks.len());
}

/// A node hashes what it finds in the folder, so nothing else may be there.
fn only_result(folder: &Path) -> String {
    let entries = fs::read_dir(folder).unwrap_or_else(|error| panic!("{folder:?}: {error}"));
    let names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(names, ["0.json"]);
    fs::read_to_string(folder.join("0.json")).unwrap()
}
