//! `run --logits`.

use std::fs;

use crynux_tests::{Launch, Mode, SMOLLM2, Tiny, chat_task, fetch, json_file, run_tasks_in};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::rig::invariant;

#[test]
fn the_file_holds_what_the_digest_hashes() {
    let model = Tiny::get().model("qwen3");
    let settings = json!({"max_new_tokens": 5, "do_sample": true, "num_return_sequences": 2});
    let task = json_file(&chat_task(model.to_str().unwrap(), "Name a river.", settings));
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("logits");
    for launch in [Launch::run_on_cpu(2), invariant(2, 1)] {
        let run = run_tasks_in(launch.option("--logits", &file), &[&task], 2, Mode::TensorParallel);
        let logits = fs::read(&file).unwrap();
        let digest: String =
            Sha256::digest(&logits).iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(digest, run.outcomes[0].logits_sha256);
        let steps = run.report["completion_ids"][1].as_array().unwrap().len();
        assert_eq!(logits.len(), steps * 2 * 320 * size_of::<f32>());
    }
}

#[test]
fn too_much_is_refused_and_leaves_no_file() {
    fetch(SMOLLM2);
    let folder = tempfile::tempdir().unwrap();
    let launch = || invariant(1, 1).option("--logits", folder.path().join("logits"));
    let endless = launch().args(["--prompt", "Hi", "--max-new-tokens", "20000"]);
    endless.fails_with(&["--logits", "2.0 GiB", "10922 or fewer"]);
    launch().args(["--task", "a.json", "--task", "b.json"]).fails_with(&["--logits", "one task"]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}
