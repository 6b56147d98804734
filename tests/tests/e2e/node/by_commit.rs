//! Release 3.8's frames, between stand-ins for its node and its stock worker.

use std::fs;

use crynux_tests::stand_in_node::{Worker, inference, model_file};
use crynux_tests::{Launch, chat_task};
use serde_json::{Value, json};

use super::rig::{
    EXECUTION, INVALID, NOT_DOWNLOADED, Rig, copy_endless, stop, verdicts, wait_for_log,
};
use crate::tiny_hub::{COMMIT, TinyHub};

pub(super) const MODEL: &str = "fixtures/llama";
const OTHER_COMMIT: &str = "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb";

pub(super) fn rig() -> Rig {
    let rig = Rig::new();
    fs::write(rig.path("version"), "3.8.0").unwrap();
    rig
}

fn download(worker: &mut Worker, id: &str, task_type: u8, files: Value) -> Value {
    worker.send_task(json!({
        "task_name": "download", "task_type": task_type, "task_id": id, "model": null,
        "model_files": files,
    }));
    worker.result(id)
}

/// A hub whose cache has the tiny Llama at [`COMMIT`], and the tiny Qwen under the same name at
/// [`OTHER_COMMIT`]. It has no `refs`.
pub(super) fn two_commits() -> TinyHub {
    let hub = TinyHub::start();
    for (commit, model) in [(COMMIT, "llama"), (OTHER_COMMIT, "qwen3")] {
        copy_endless(model, &hub.snapshot(MODEL).with_file_name(commit));
    }
    hub
}

pub(super) fn task(prompt: &str, changes: Value) -> Value {
    let mut task = chat_task(MODEL, prompt, json!({"max_new_tokens": 20, "do_sample": false}));
    task["version"] = "3.7.0".into();
    task.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    task
}

/// The bytes of `0.json`, or the traceback.
#[track_caller]
pub(super) fn run(
    rig: &Rig,
    worker: &mut Worker,
    id: &str,
    task: &Value,
    commit: &str,
) -> Result<String, String> {
    let mut frame = inference(id, 1, &task.to_string(), &rig.output(id));
    frame["models"] = json!([{"id": MODEL, "type": "base", "variant": null, "revision": null, "weight_file_name": ""}]);
    frame["execution_model_files"] = json!([model_file(MODEL, commit)]);
    frame["requested_model_cache_hash"] = format!("hash of {id}").into();
    worker.send_task(frame);
    let result = worker.result(id);
    if let Some(traceback) = result["traceback"].as_str() {
        return Err(traceback.into());
    }
    let hash = format!("hash of {id}");
    assert_eq!(
        result,
        json!({"status": "success", "execution_dtype": "float32", "model_cache_hash": hash})
    );
    Ok(fs::read_to_string(rig.output(id).join("0.json")).unwrap())
}

#[test]
fn a_download_reports_its_commits() {
    let (rig, hub) = (rig(), TinyHub::start());
    let (launch, mut worker) = rig.start(hub.serving(rig.delegating("download")));
    assert_eq!(worker.hello["version"], "3.8.0");
    let files =
        json!([model_file(MODEL, COMMIT), {"repository": "fixtures/qwen3", "format_kwargs": null}]);
    let fetched = json!([model_file(MODEL, COMMIT), model_file("fixtures/qwen3", COMMIT)]);
    assert_eq!(
        download(&mut worker, "llms", 1, files),
        json!({"status": "success", "model_files": fetched})
    );
    assert!(hub.snapshot(MODEL).join("model.safetensors").is_file());

    let mut pipeline = model_file("owner/pipeline", "");
    pipeline["format"] = "diffusers".into();
    let relayed = download(&mut worker, "pipeline", 0, json!([pipeline]));
    assert_eq!(relayed["model_files"][0]["revision"], "c".repeat(40));
    assert_eq!(rig.delegated(), ["pipeline"]);
    stop(launch);
}

#[test]
fn a_pass_holds_for_the_allocated_commit_and_for_each_way_to_end() {
    let (rig, hub) = (rig(), two_commits());
    // Past 20 tokens, an answer soon meets an EOS token that is not the tokenizer's.
    let endings = json!({"min_new_tokens": 20, "eos_token_id": Vec::from_iter(128..256)});
    fs::write(hub.snapshot(MODEL).join("generation_config.json"), endings.to_string()).unwrap();
    let (mut launch, mut worker) = rig.start(hub.serving(rig.self_verifying(1)));
    let plain = |prompt| task(prompt, json!({}));
    let first = run(&rig, &mut worker, "first", &plain("One"), COMMIT).unwrap();
    wait_for_log(&mut launch, "now runs natively", 1);
    let by_branch = task("One", json!({"revision": "main"}));
    assert_eq!(run(&rig, &mut worker, "native", &by_branch, COMMIT).as_ref(), Ok(&first));

    let text =
        serde_json::from_str::<Value>(&first).unwrap()["choices"][0]["message"]["content"].take();
    let met: String = text.as_str().unwrap().chars().skip(4).take(2).collect();
    let stopping = |string: &str| {
        let settings = json!({"max_new_tokens": 20, "do_sample": false, "stop_strings": [string]});
        task("One", json!({"generation_config": settings}))
    };
    assert_eq!(
        run(&rig, &mut worker, "unmet", &stopping("never met"), COMMIT).as_ref(),
        Ok(&first)
    );
    wait_for_log(&mut launch, "now runs natively: stop_strings", 1);
    assert_ne!(run(&rig, &mut worker, "met", &stopping(&met), COMMIT).unwrap(), first);
    wait_for_log(&mut launch, "now runs natively: ending at a stop string", 1);
    // Only the native answer shows that it ends in a way that has not been compared.
    let longer = task("One", json!({"generation_config": {"max_new_tokens": 99}}));
    assert!(run(&rig, &mut worker, "longer", &longer, COMMIT).unwrap().contains("\"stop\""));
    wait_for_log(&mut launch, "now runs natively: ending at another EOS token", 1);

    assert_ne!(run(&rig, &mut worker, "other", &plain("One"), OTHER_COMMIT).unwrap(), first);
    let constrained = task("One", json!({"response_format": {"type": "json_object"}}));
    let quantised = json!({"quant_method": "fp8", "quant_kwargs": {}});
    for (id, task) in [
        ("constrained", constrained),
        ("quantised", task("One", json!({"quantization_config": quantised}))),
    ] {
        assert!(run(&rig, &mut worker, id, &task, COMMIT).unwrap_err().starts_with("stock: "));
    }
    assert_eq!(
        rig.delegated(),
        ["first", "unmet", "met", "longer", "other", "constrained", "quantised"]
    );
    assert!(hub.web.requests().is_empty());
    let log = stop(launch);
    assert!(
        log.contains("\"longer\" runs natively") && log.contains(&format!("at {OTHER_COMMIT}")),
        "{log}"
    );
}

#[test]
fn alone_it_gives_the_releases_verdicts() {
    let (rig, hub) = (Rig::new(), two_commits());
    let launch = rig.alone("inference").option("--stock-version", "3.8.0");
    let (launch, mut worker) = rig.start(hub.serving(launch));
    assert_eq!(worker.hello["version"], "3.8.0");
    for (changes, commit, verdict) in [
        (json!({"quantize_bits": null}), COMMIT, INVALID),
        (json!({"revision": OTHER_COMMIT}), COMMIT, EXECUTION),
        (json!({"model": "owner/unallocated"}), COMMIT, EXECUTION),
        (json!({}), "", EXECUTION),
        (json!({}), &"d".repeat(40), NOT_DOWNLOADED),
    ] {
        assert_eq!(
            verdicts(&run(&rig, &mut worker, "refused", &task("One", changes), commit)),
            [verdict]
        );
    }
    stop(launch);
}

#[test]
fn verify_records_the_commit_and_tests_the_releases_own_rules() {
    let (rig, hub) = (rig(), two_commits());
    let program = crynux_tests::launcher();
    let stock = format!(
        "exec '{}' node --unverified --stock-version 3.8.0 --device cpu --threads 1",
        program.display()
    );
    let verify = |stock: &str| {
        let launch = Launch::new("verify").on_cpu(1).args(["--model", MODEL, "--revision", COMMIT]);
        hub.serving(
            launch.option("--delegate", stock).option("--records", rig.path("records.json")),
        )
    };
    let comparison = verify(&stock).json()["comparisons"][0].take();
    assert!(
        comparison["conditions"]["files"].as_str().unwrap().ends_with(COMMIT),
        "{comparison:#}"
    );
    for feature in ["stop_strings", "ending at a stop string", "tool_choice auto"] {
        assert!(
            comparison["covered"].as_array().unwrap().contains(&feature.into()),
            "{comparison:#}"
        );
    }
    for (version, cause) in [("3.5.0", "drop --revision"), ("3.9.0", "release 3.9.0")] {
        fs::write(rig.path("version"), version).unwrap();
        verify(&rig.delegate()).fails_with(&[cause]);
    }
}
