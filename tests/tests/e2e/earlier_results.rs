//! What `run` does with the files that are there already.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crynux_tests::{Launch, Tiny, chat_task};
use serde_json::json;
use tempfile::TempDir;

/// A folder with tasks, in which `run` writes to `out`.
struct Rig(TempDir);

impl Rig {
    fn new() -> Self {
        let (rig, model) = (Self(tempfile::tempdir().unwrap()), Tiny::get().model("gpt2"));
        let task =
            |model: &str, prompt: &str| chat_task(model, prompt, json!({"max_new_tokens": 3}));
        let model = model.to_str().unwrap();
        for (name, task) in [
            ("first", task(model, "Hi")),
            ("second", task(model, "Good morning")),
            ("invalid", task("", "Hi")),
            ("no-model", task("owner/absent", "Hi")),
            ("too-long", task(model, &"a".repeat(600))),
        ] {
            fs::write(rig.path(name), task.to_string()).unwrap();
        }
        rig
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn run(&self, tasks: &[&str]) -> Launch {
        let launch = Launch::run_on_cpu(1).within(self.0.path()).arg("--offline");
        launch.args(["--output-dir", "out"]).args(tasks.iter().flat_map(|task| ["--task", task]))
    }

    /// All below `out`. A folder has no bytes.
    fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let (mut files, mut folders) = (BTreeMap::new(), vec![self.path("out")]);
        while let Some(folder) = folders.pop() {
            for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
                let name = path.strip_prefix(self.path("out")).ok().and_then(Path::to_str);
                files.insert(name.unwrap().into(), fs::read(&path).unwrap_or_default());
                folders.extend(path.is_dir().then_some(path));
            }
        }
        files
    }

    fn names(&self) -> String {
        self.files().into_keys().collect::<Vec<_>>().join(" ")
    }
}

const RECORDS: [&str; 4] = ["--report", "out/report", "--trace", "out/trace"];
const REFUSALS: [(&str, &str); 4] = [
    ("mistyped", "cannot read the task"),
    ("invalid", "Task args invalid"),
    ("no-model", "not downloaded"),
    ("too-long", "512"),
];

#[test]
fn a_refused_task_or_prompt_changes_no_file() {
    let rig = Rig::new();
    let run = |task| rig.run(&[task]).args(RECORDS).args(["--logits", "out/logits"]);
    run("first").succeeds();
    let before = rig.files();
    for (task, cause) in REFUSALS {
        run(task).fails_with(&[cause]);
        assert!(rig.files() == before, "{task}");
    }
    let prompt = Launch::run_on_cpu(1).within(rig.0.path()).option("--prompt", "a".repeat(600));
    prompt.option("--model", Tiny::get().model("gpt2")).args(RECORDS).fails_with(&["512"]);
    assert!(rig.files() == before);

    run("second").succeeds();
    assert_eq!(rig.names(), "0.json logits report trace");
    assert!(rig.files().iter().all(|(name, bytes)| before[name] != *bytes));
}

#[test]
fn one_refused_task_stops_the_others_only_to_keep_earlier_results() {
    let rig = Rig::new();
    rig.run(&["first", "invalid"]).fails_with(&["1 of 2 tasks failed"]);
    assert_eq!(rig.names(), "0 0/0.json 1");

    rig.run(&["first", "first"]).args(RECORDS).succeeds();
    let before = rig.files();
    for (task, cause) in REFUSALS {
        rig.run(&["second", task]).args(RECORDS).fails_with(&["is kept", task, cause]);
        assert!(rig.files() == before, "{task}");
    }
}

#[test]
fn no_earlier_result_passes_for_one_of_a_smaller_batch() {
    let rig = Rig::new();
    rig.run(&["first"; 3]).succeeds();
    assert_eq!(rig.names(), "0 0/0.json 1 1/0.json 2 2/0.json");
    rig.run(&["second"; 2]).succeeds();
    assert_eq!(rig.names(), "0 0/0.json 1 1/0.json");
}

#[test]
fn results_of_another_layout_or_kind_stay() {
    let rig = Rig::new();
    rig.run(&["first"; 2]).succeeds();
    fs::write(rig.path("out/0.png"), crynux_launch::imagegen::encode_png(1, 1, &[0; 3])).unwrap();
    for tasks in [1, 2] {
        rig.run(&vec!["second"; tasks]).succeeds();
        assert_eq!(rig.names(), "0 0.json 0.png 0/0.json 1 1/0.json");
    }
}

#[test]
fn a_task_that_fails_as_it_runs_leaves_no_earlier_result_beside_the_others() {
    let rig = Rig::new();
    rig.run(&["first"; 2]).args(["--report", "out/report"]).succeeds();
    let model = Tiny::get().model("gpt2");
    let task = chat_task(model.to_str().unwrap(), &"a".repeat(488), json!({"max_new_tokens": 99}));
    fs::write(rig.path("fills"), task.to_string()).unwrap();
    let run = rig.run(&["second", "fills"]).args(["--report", "out/report"]);
    run.fails_with(&["the context was full"]);
    assert_eq!(rig.names(), "0 0/0.json 1");
}

#[test]
fn files_that_are_not_ours_stay() {
    let rig = Rig::new();
    rig.run(&["first"; 4]).succeeds();
    fs::create_dir(rig.path("out/2024")).unwrap();
    fs::copy(rig.path("out/0/0.json"), rig.path("out/2024/0.json")).unwrap();
    for name in ["out/0.json", "out/0.png", "out/1/1.json", "out/2/notes", "out/3/0.json"] {
        fs::write(rig.path(name), r#"{"model": "mine", "usage": {}}"#).unwrap();
    }
    let run = rig.run(&["second"; 2]).finish();
    assert!(run.status.success() && run.stderr.contains("1.json with the result"), "{run:?}");
    let names = "0 0.json 0.png 0/0.json 1 1/0.json 1/1.json 2 2/notes 2024 2024/0.json 3 3/0.json";
    assert_eq!(rig.names(), names);
}
