//! Tasks are read however people save or send them, and results go only where they belong.

use std::fs;
use std::path::Path;

use crynux_tests::{Launch, Mode, Tiny, chat_task, run_tasks, windows_text};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let (tasks, expected) = Tiny::get().cases("llama", Mode::DeviceMap);
    let saved = NamedTempFile::new().unwrap();
    fs::write(&saved, windows_text(&fs::read_to_string(&tasks[0]).unwrap())).unwrap();
    assert_eq!(run_tasks(&[saved], 1, Mode::DeviceMap).outcomes, expected[..1]);
}

#[test]
fn a_task_on_stdin_is_answered_on_stdout() {
    let (tasks, expected) = Tiny::get().cases("llama", Mode::DeviceMap);
    let launch = Launch::run_on_cpu(1).option("--task", "-").stdin(fs::read(&tasks[0]).unwrap());
    assert_eq!(launch.succeeds().trim_end(), expected[0].result);
}

#[test]
fn stdin_holds_one_task() {
    Launch::run_on_cpu(1).option("--task", "-").option("--task", "-").fails_with(&["only once"]);
}

#[test]
fn a_report_on_stdout_follows_the_result() {
    let (tasks, expected) = Tiny::get().cases("llama", Mode::DeviceMap);
    let launch = Launch::run_on_cpu(1).option("--task", &tasks[0]);
    let stdout = launch.option("--report", "/dev/stdout").succeeds();
    let (result, report) = stdout.split_once('\n').unwrap();
    assert_eq!(result, expected[0].result);
    assert_eq!(serde_json::from_str::<Value>(report).unwrap()["world_size"], 1);
}

#[test]
fn a_failure_leaves_no_earlier_result() {
    let folder = tempfile::tempdir().unwrap();
    let files = ["0.json", "report.json", "1.json"].map(|name| folder.path().join(name));
    files.iter().for_each(|file| fs::write(file, "earlier").unwrap());
    let launch = Launch::run_on_cpu(1).option("--task", "-").stdin("{");
    let run = launch.option("--output-dir", folder.path()).option("--report", &files[1]).finish();
    assert_eq!(run.status.code(), Some(1));
    assert_eq!(files.map(|file| file.exists()), [false, false, true]);
    assert!(run.stderr.contains("1.json with the result"), "{}", run.stderr);
}

#[test]
fn no_output_replaces_a_task_or_another_output() {
    let folder = tempfile::tempdir().unwrap();
    let [zero, task] = ["0.json", "task.json"].map(|name| folder.path().join(name));
    let run = |task: &Path| {
        fs::write(task, "kept").unwrap();
        Launch::run_on_cpu(1).option("--task", task).option("--output-dir", folder.path().join("."))
    };
    run(&task).option("--report", &zero).fails_with(&["both a result and the report"]);
    run(&zero).fails_with(&["both a task and a result"]);
    run(&task).option("--report", &task).fails_with(&["both a task and the report"]);
    assert_eq!([zero, task].map(|file| fs::read(file).unwrap()), [b"kept"; 2]);
}

#[test]
fn a_task_that_falls_back_to_the_cpu_is_warned_of() {
    let warns = |device: &str| {
        let launch = Launch::new("run").env("CUDA_VISIBLE_DEVICES", "").option("--device", device);
        launch.option("--task", "-").finish().stderr.contains("the CPU gives other bytes")
    };
    assert!(warns("auto") && !warns("cpu"));
}

#[test]
fn a_template_keeps_its_byte_order_mark_as_in_transformers() {
    let model = Tiny::get().copy_of("llama");
    fs::write(model.path().join("chat_template.jinja"), "\u{feff}{{ messages[0].content }}")
        .unwrap();
    let task = chat_task(model.path().to_str().unwrap(), "Hi", json!({"max_new_tokens": 1}));
    let prompt_tokens = || {
        let result = Launch::run_on_cpu(1).option("--task", "-").stdin(task.to_string()).succeeds();
        serde_json::from_str::<Value>(&result).unwrap()["usage"]["prompt_tokens"].as_u64().unwrap()
    };
    let marked = prompt_tokens();
    fs::write(model.path().join("chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    // A byte is a token.
    assert_eq!(marked, prompt_tokens() + 3);
}
