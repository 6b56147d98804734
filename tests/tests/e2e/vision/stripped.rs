//! A checkpoint without its vision tower answers text as the whole one does, and refuses images.

use std::fs;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use crynux_tests::{Launch, Mode, Served, Tiny, run_tasks};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::inputs::file;

const WEIGHTS: &str = "model.safetensors";
const TOWER: [&str; 4] = ["visual.", "vision", "connector.", "projector."];

fn maker_of(name: &str) -> &'static Tiny {
    let is_newer = ["gemma3", "gemma4", "mistral3"].contains(&name);
    Tiny::made_by(if is_newer { "towers" } else { "vision" })
}

/// Returns the names that the whole checkpoint had, too.
fn stripped(name: &str) -> (TempDir, Vec<String>) {
    let model = maker_of(name).copy_of(name);
    let bytes = fs::read(model.path().join(WEIGHTS)).unwrap();
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let mut header: Map<String, Value> = serde_json::from_slice(header).unwrap();
    header.remove("__metadata__");
    let (names, mut kept) = (header.keys().cloned().collect(), Vec::new());
    header.retain(|name, _| !TOWER.iter().any(|part| name.contains(part)));
    for offsets in header.values_mut().map(|tensor| &mut tensor["data_offsets"]) {
        let [start, end] = [0, 1].map(|index| offsets[index].as_u64().unwrap() as usize);
        *offsets = json!([kept.len(), kept.len() + end - start]);
        kept.extend(&data[start..end]);
    }
    let mut header = Value::from(header).to_string();
    header += &" ".repeat(header.len().next_multiple_of(8) - header.len());
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &kept].concat();
    fs::write(model.path().join(WEIGHTS), file).unwrap();
    (model, names)
}

fn read(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// No text passes through the tower, so transformers' outcomes for the whole model hold.
#[track_caller]
fn assert_answers_text(name: &str, model: &Path, ranks: usize, mode: Mode) {
    let tiny = maker_of(name);
    let (tasks, outcomes) = tiny.cases(name, mode);
    let is_text = |(task, _): &(PathBuf, _)| task.to_string_lossy().contains("greedy-text");
    let [whole, own] = [&*tiny.model(name), model].map(|path| path.to_str().unwrap().to_owned());
    let (tasks, expected): (Vec<_>, Vec<_>) = (tasks.into_iter().zip(outcomes).filter(is_text))
        .map(|(task, mut outcome)| {
            let copy = model.join(task.file_name().unwrap());
            fs::write(&copy, fs::read_to_string(task).unwrap().replace(&whole, &own)).unwrap();
            outcome.result = outcome.result.replace(&whole, &own);
            (copy, outcome)
        })
        .unzip();
    assert!(tasks.len() >= 2, "{name} has {tasks:?}");
    assert_eq!(run_tasks(&tasks, ranks, mode).outcomes, expected, "{name}");
}

#[test]
fn every_family_answers_text_with_transformers_bits() {
    let older = ["idefics3", "smolvlm", "qwen2-5-vl", "qwen3-vl", "qwen3-5", "qwen3-5-moe"];
    for name in older.into_iter().chain(["gemma3", "gemma4", "mistral3"]) {
        assert_answers_text(name, stripped(name).0.path(), 1, Mode::DeviceMap);
    }
    assert_answers_text("qwen3-5", stripped("qwen3-5").0.path(), 2, Mode::TensorParallel);
}

#[test]
fn the_index_may_still_name_the_tower_and_its_settings_may_be_gone() {
    let (model, names) = stripped("qwen3-5");
    let path = |name| model.path().join(name);
    fs::rename(path(WEIGHTS), path("1.safetensors")).unwrap();
    let owners = Value::from_iter(names.into_iter().map(|name| (name, "1.safetensors")));
    fs::write(path("model.safetensors.index.json"), json!({"weight_map": owners}).to_string())
        .unwrap();
    let mut config = read(&path("config.json"));
    config.as_object_mut().unwrap().remove("vision_config").unwrap();
    fs::write(path("config.json"), config.to_string()).unwrap();
    fs::remove_file(path("preprocessor_config.json")).unwrap();
    assert_answers_text("qwen3-5", model.path(), 1, Mode::DeviceMap);
}

#[test]
fn the_plan_holds_no_tower() {
    let (model, whole) = (stripped("qwen3-5").0, Tiny::made_by("vision").model("qwen3-5"));
    let [without, with] = [model.path(), &whole].map(|model| {
        let plan = Launch::new("plan").on_cpu(1).option("--model", model);
        let plan = plan.option("--dtype", "float32").json();
        let file = fs::read(model.join(WEIGHTS)).unwrap();
        let stored = file.len() as u64 - 8 - u64::from_le_bytes(*file.first_chunk().unwrap());
        (plan["ranks"][0]["weight_bytes"].as_u64().unwrap(), stored)
    });
    assert_eq!(with.0 - without.0, with.1 - without.1);
}

#[test]
fn every_way_in_refuses_an_image_and_takes_text_as_for_a_vision_model() {
    let model = stripped("qwen3-5").0;
    let (image, bytes) = (model.path().join("image.png"), file("rgb-8.png"));
    fs::write(&image, &bytes).unwrap();
    let run = Launch::run_on_cpu(1).option("--model", model.path()).option("--image", image);
    run.option("--prompt", "What is it?").fails_with(&["reads only text"]);

    let launch = Launch::new("serve").on_cpu(1).option("--numerics", "reference");
    let served = Served::start(launch.option("--model", model.path()));
    let ask = |content: Value| json!({"model": model.path(), "messages": [{"role": "user", "content": content}]});
    let base64 = BASE64_STANDARD.encode(bytes);
    let url = json!({"url": format!("data:image/png;base64,{base64}")});
    for (path, block) in [
        ("/v1/chat/completions", json!({"type": "image_url", "image_url": url})),
        ("/v1/tasks", json!({"type": "image", "base64": base64})),
    ] {
        let reply = served.post(path, &ask(json!([block])));
        assert_eq!(reply.status, 400);
        assert!(reply.text().contains("lacks the vision tensor"));
    }

    // The stock worker shows one row of a vision model's text.
    let mut task = ask("Hi".into());
    task["generation_config"] =
        json!({"max_new_tokens": 2, "do_sample": true, "num_return_sequences": 2});
    let result = Launch::run_on_cpu(1).option("--task", "-").stdin(task.to_string()).succeeds();
    let result: Value = serde_json::from_str(&result).unwrap();
    assert_eq!(result["choices"].as_array().unwrap().len(), 1);
    assert!(served.post("/v1/tasks", &task).text().contains("draws on the missing tower"));
    task["generation_config"] = json!({"max_new_tokens": 2, "repetition_penalty": 1.1});
    assert_eq!(served.post("/v1/tasks", &task).status, 200);
}
