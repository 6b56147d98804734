//! Naming a GGUF model to each command.

use std::fs;
use std::os::unix::fs::symlink;

use crynux_tests::{Launch, Served, chat_task, json_file};
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::{Edited, LLAMA, MIXTRAL, PARTS, fixtures};
use crate::node::web::{Answer, Web};
use crate::tiny_hub::{COMMIT, TinyHub, tree};

const REPO: &str = "owner/tiny-GGUF";
const UNSUPPORTED: &str = "tiny-IQ2_XXS.gguf";

/// Unlike the hub, it sends a whole file when it is asked for a range.
fn answer(path: &str) -> Answer {
    if path.starts_with("/api/") {
        let names = PARTS.iter().chain([&MIXTRAL, &UNSUPPORTED]);
        let files = Vec::from_iter(names.map(|name| json!({"rfilename": name})));
        return ("200 OK".into(), json!({"sha": COMMIT, "siblings": files}).to_string().into());
    }
    let Edited(bytes) = match path.rsplit('/').next().unwrap() {
        UNSUPPORTED => Edited::of(LLAMA).with_type("blk.0.ffn_up.weight", 16),
        name => Edited::of(name),
    };
    let hash = String::from_iter(Sha256::digest(&bytes).iter().map(|it| format!("{it:02x}")));
    (format!("200 OK\r\netag: \"{hash}\""), bytes)
}

fn folder_of(names: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    names.iter().for_each(|it| symlink(fixtures().join(it), folder.path().join(it)).unwrap());
    folder
}

fn plan() -> Launch {
    Launch::new("plan").on_cpu(1)
}

#[test]
fn a_model_is_named_by_its_file_any_part_or_its_folder() {
    let folder = folder_of(&PARTS);
    fs::write(folder.path().join("mmproj-F16.gguf"), "a vision tower").unwrap();
    let plan_of = |model: &str| plan().within(&folder).option("--model", model);
    let expected = plan_of(PARTS[0]).json();
    for name in [PARTS[2], "."] {
        assert_eq!(plan_of(name).json()["fingerprint"], expected["fingerprint"], "{name}");
    }
    assert_eq!(expected["numerics"], "invariant");

    fs::copy(fixtures().join(LLAMA), folder.path().join("sha256-0123")).unwrap();
    plan_of("sha256-0123").succeeds();
    plan_of("absent.gguf").fails_with(&["there is no file absent.gguf"]);
    plan_of(PARTS[0]).option("--numerics", "reference").fails_with(&["quantised", "invariant"]);
    fs::copy(fixtures().join(LLAMA), folder.path().join(LLAMA)).unwrap();
    plan_of(".").fails_with(&["several GGUF models", PARTS[0], LLAMA]);
}

#[test]
fn a_tag_is_planned_or_refused_before_the_download_and_then_runs_offline() {
    let hub = TinyHub::of(Web::start(answer));
    let [good, bad] = ["Q4_K_M", "IQ2_XXS"].map(|tag| format!("{REPO}:{tag}"));
    let run = |model: &str| {
        let launch = Launch::run_on_cpu(1).args(["--prompt", "Hi", "--max-new-tokens", "8"]);
        hub.serving(launch).option("--model", model)
    };
    let download = |model: &str| hub.serving(Launch::new("download")).arg(model);

    hub.serving(plan()).option("--model", &good).succeeds();
    for launch in [run(&bad), download(&bad)] {
        launch.fails_with(&["blk.0.ffn_up.weight", "type IQ2_XXS"]);
    }
    for launch in [run(REPO), download(REPO)] {
        launch.fails_with(&[&format!("as in {good}"), "Q4_K_S"]);
    }
    assert!(!hub.snapshot(REPO).exists());

    let first = hub.snapshot(REPO).join(PARTS[0]);
    assert_eq!(download(&good).succeeds().trim_end(), first.to_str().unwrap());
    assert_eq!(Vec::from_iter(tree(&hub.snapshot(REPO))), PARTS);
    let requests = hub.web.requests().len();
    assert_ne!(run(&good).succeeds().trim(), "");
    assert_eq!(hub.web.requests().len(), requests);
}

#[test]
fn serve_answers_chats_and_no_crynux_task() {
    let model = fixtures().join(MIXTRAL).into_os_string().into_string().unwrap();
    let served = Served::start(Launch::new("serve").on_cpu(1).option("--model", &model));
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let chat = json!({"model": model, "messages": messages, "max_tokens": 4, "temperature": 0});
    let usage = &served.post("/v1/chat/completions", &chat).json()["usage"];
    assert_eq!([&usage["prompt_tokens"], &usage["completion_tokens"]], [21, 4]);

    let task = chat_task(&model, "Hi", json!({}));
    let refusal = served.post("/v1/tasks", &task);
    assert_eq!(refusal.status, 400);
    assert!(refusal.text().contains("GGUF"));
}

/// The stock worker loads no GGUF model, not even one of floats.
#[test]
fn a_crynux_task_cannot_name_one() {
    let folder = folder_of(&[LLAMA]);
    for (model, cause) in [(LLAMA, "GGUF"), ("owner/repo:F16", "GGUF"), (".", "no config.json")] {
        let task = json_file(&chat_task(model, "Hi", json!({})));
        let launch = Launch::run_on_cpu(1).within(&folder).arg("--offline");
        launch.option("--task", task.path()).fails_with(&[cause]);
    }
}

#[test]
fn bench_decode_takes_its_formats() {
    let launch = Launch::new("bench").arg("decode").on_cpu(1);
    let launch = launch.args(["--prompt-tokens", "8", "--new-tokens", "4"]);
    let report = launch.option("--model", fixtures().join(PARTS[0])).json();
    assert_eq!(report["numerics"], "invariant", "{report:#}");
}
