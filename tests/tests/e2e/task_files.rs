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
fn ignored_keys_are_named_and_change_no_byte() {
    let (tasks, expected) = Tiny::get().cases("llama", Mode::DeviceMap);
    let mut task: Value = serde_json::from_slice(&fs::read(&tasks[0]).unwrap()).unwrap();
    let run = |task: &Value| {
        let run = Launch::run_on_cpu(1).option("--task", "-").stdin(task.to_string()).finish();
        let named = run.stderr.lines().filter_map(|line| line.split_once(" has no effect"));
        let named: Vec<_> = named.map(|(start, _)| start.rsplit(' ').next().unwrap()).collect();
        (named.join(" "), run.stdout.trim_end().to_owned())
    };
    assert_eq!(run(&task), (String::new(), expected[0].result.clone()));

    task["generation_config"]["temprature"] = 2.into();
    task["messages"][0]["contents"] = "Hi".into();
    task["sead"] = Value::Null;
    let named = "messages[0].contents generation_config.temprature sead";
    assert_eq!(run(&task), (named.into(), expected[0].result.clone()));

    task["messages"][0].as_object_mut().unwrap().remove("content");
    assert_eq!(run(&task), (named.into(), String::new()));
}

#[test]
fn an_image_task_of_a_later_release_is_not_supported() {
    let task = json!({"version": "3.7.0", "base_model": {"name": "a/b"}, "prompt": "a"});
    let launch = Launch::run_on_cpu(1).option("--task", "-").stdin(task.to_string());
    launch.fails_with(&["Task execution error", "image task", "not supported"]);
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
        launch.option("--task", "-").finish().stderr.contains("the CPU gives different results")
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
