//! Bad input gets one error that names the cause, and leaves no process and no result.

use std::fs;
use std::path::Path;

use crynux_tests::{Launch, Tiny, chat_task};
use serde_json::{Value, json};
use tempfile::TempDir;

const WEIGHTS: &str = "model.safetensors";

fn task_for(model: &Path, prompt: &str) -> String {
    chat_task(model.to_str().unwrap(), prompt, json!({"max_new_tokens": 4})).to_string()
}

#[track_caller]
fn assert_refused(task: &str, causes: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    let (file, results) = (folder.path().join("task.json"), folder.path().join("results"));
    fs::write(&file, task).unwrap();
    fs::create_dir(&results).unwrap();
    let launch = Launch::run_on_cpu(2).option("--task", file).option("--output-dir", &results);
    launch.fails_with(causes);
    assert_eq!(fs::read_dir(results).unwrap().count(), 0, "a failure left files");
}

fn damaged(file: &str, damage: impl FnOnce(&mut Vec<u8>)) -> TempDir {
    let model = Tiny::get().copy_of("llama");
    let mut bytes = fs::read(model.path().join(file)).unwrap();
    damage(&mut bytes);
    fs::write(model.path().join(file), bytes).unwrap();
    model
}

fn with_config(change: impl FnOnce(&mut Value)) -> TempDir {
    damaged("config.json", |bytes| {
        let mut config = serde_json::from_slice(bytes).unwrap();
        change(&mut config);
        *bytes = config.to_string().into_bytes();
    })
}

#[test]
fn truncated_weights() {
    let model = damaged(WEIGHTS, |bytes| bytes.truncate(bytes.len() / 2));
    assert_refused(&task_for(model.path(), "Hi"), &[WEIGHTS, "truncated"]);
}

#[test]
fn empty_weights() {
    let model = damaged(WEIGHTS, Vec::clear);
    assert_refused(&task_for(model.path(), "Hi"), &[WEIGHTS]);
}

#[test]
fn an_lfs_pointer_for_weights() {
    let oid = "5".repeat(64);
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize 9\n");
    let model = damaged(WEIGHTS, |bytes| *bytes = pointer.into_bytes());
    assert_refused(&task_for(model.path(), "Hi"), &[WEIGHTS, "LFS"]);
}

#[test]
fn a_missing_tensor() {
    let name = "model.layers.1.mlp.up_proj.weight";
    let model = damaged(WEIGHTS, |bytes| {
        let start = bytes.windows(name.len()).position(|text| text == name.as_bytes()).unwrap();
        bytes[start + name.len() - 1] = b'_';
    });
    assert_refused(&task_for(model.path(), "Hi"), &[name]);
}

#[test]
fn tensors_of_another_shape_than_the_config_says() {
    let model = with_config(|config| config["intermediate_size"] = 416.into());
    assert_refused(&task_for(model.path(), "Hi"), &["mlp", "208", "416"]);
}

#[test]
fn an_unknown_architecture() {
    let model = with_config(|config| {
        config["model_type"] = "abacus".into();
        config["architectures"] = json!(["AbacusForCausalLM"]);
    });
    assert_refused(&task_for(model.path(), "Hi"), &["abacus", "not supported"]);
}

#[test]
fn a_prompt_past_the_context() {
    // The model has 512 positions, and a byte is a token.
    assert_refused(&task_for(&Tiny::get().model("gpt2"), &"a".repeat(600)), &["prompt", "512"]);
}

#[test]
fn a_broken_config() {
    let model = damaged("config.json", |bytes| bytes.truncate(40));
    assert_refused(&task_for(model.path(), "Hi"), &["config.json"]);
}

#[test]
fn a_broken_task() {
    assert_refused(r#"{"model": "a/b", "messages": ["#, &["Task args invalid"]);
}

#[test]
fn a_missing_task_file() {
    let folder = tempfile::tempdir().unwrap();
    let launch = Launch::run_on_cpu(1).option("--task", folder.path().join("absent.json"));
    launch.fails_with(&["absent.json"]);
}

#[test]
fn cuda_without_a_driver() {
    // The loader finds this before any real driver's library, and cannot load it.
    let libraries = tempfile::tempdir().unwrap();
    fs::write(libraries.path().join("libnvidia-ml.so.1"), "").unwrap();
    let launch = Launch::new("run").option("--device", "cuda").option("--prompt", "Hi");
    let launch = launch.env("LD_LIBRARY_PATH", libraries.path());
    launch.option("--model", Tiny::get().model("llama")).fails_with(&["driver"]);
}
