//! `--quantize` and `--kv-cache` in every command that plans.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crynux_tests::{Launch, Mode, Served, Tiny, run_tasks_in};
use serde_json::{Value, json};

use super::rig::invariant;
use crate::machines::rendezvous::Rendezvous;

const INT8: &[&str] = &["--quantize", "int8"];
const INT4: &[&str] = &["--quantize", "int4"];
const FP8: &[&str] = &["--kv-cache", "fp8"];
const BOTH: &[&str] = &["--quantize", "int4", "--kv-cache", "fp8"];

/// Biases, transposed matrices, a tied head, experts, linear attention, and each dtype.
fn tasks() -> Vec<PathBuf> {
    let plain = ["llama-biases", "gpt2", "qwen3"].map(|name| (Tiny::get(), name));
    let modern = ["gemma3", "qwen3-5-moe", "phi3"].map(|name| (Tiny::modern(), name));
    let cases = plain.into_iter().chain(modern).map(|(tiny, it)| tiny.cases(it, Mode::DeviceMap).0);
    cases.flatten().filter(|task| task.to_string_lossy().contains("greedy")).collect()
}

/// The model has 3 layers of hidden size 128, with 8 heads on 4 KV heads of size 16, in float32.
fn on_llama(command: &str) -> Launch {
    let launch = Launch::of(crynux_tests::launcher()).args(command.split(' ')).on_cpu(1);
    launch.option("--model", Tiny::get().model("llama"))
}

#[test]
fn one_digest_on_any_ranks_and_machines() {
    let tasks = tasks();
    let run = |launch, ranks, mode| {
        let run = run_tasks_in(launch, &tasks, ranks, mode);
        (run.report["fingerprint"].clone(), run.outcomes)
    };
    let [exact, int8, both] =
        [&[], INT8, BOTH].map(|options| run(invariant(1, 1).args(options), 1, Mode::DeviceMap));
    for (index, task) in tasks.iter().enumerate() {
        let digests = [&exact, &int8, &both].map(|run| &run.1[index].logits_sha256);
        assert_eq!(BTreeSet::from(digests).len(), 3, "{}", task.display());
    }
    for mode in [Mode::TensorParallel, Mode::DeviceMap] {
        assert_eq!(run(invariant(2, 1).args(BOTH), 2, mode), both, "{mode:?}");
        assert_eq!(run(invariant(3, 1).args(BOTH), 3, mode), both, "{mode:?}");
    }
    assert_eq!(run(invariant(3, 1).args(INT8), 3, Mode::TensorParallel), int8);

    // A follower takes the leader's plan, whatever its own options are.
    let rendezvous = Rendezvous::new();
    let follower = rendezvous.machine(1, invariant(1, 1)).option("--task", &tasks[0]).start();
    let leader = rendezvous.machine(0, invariant(1, 1).args(BOTH));
    assert_eq!(run(leader, 2, Mode::TensorParallel), both);
    assert!(follower.finish().status.success());
}

#[test]
fn each_option_takes_invariant_and_has_its_own_fingerprint() {
    let plans = [&["--numerics", "invariant"], INT8, INT4, FP8, BOTH]
        .map(|options| on_llama("plan").args(options).json());
    assert!(plans.iter().all(|plan| plan["numerics"] == "invariant"));
    let fingerprints = plans.iter().map(|plan| plan["fingerprint"].as_str().unwrap());
    assert_eq!(BTreeSet::from_iter(fingerprints).len(), plans.len());

    let [exact, _, _, fp8, both] = &plans;
    let cache = |plan: &Value| plan["ranks"][0]["memory_parts"]["cache"].as_u64().unwrap();
    assert_eq!(cache(fp8) / (16 + 1), cache(exact) / (16 * 4));
    assert_eq!((exact.get("quantized"), exact.get("kv_cache")), (None, None));
    assert_eq!(both["kv_cache"], "fp8");
    let text = on_llama("plan").args(BOTH).succeeds();
    assert!(text.contains("as int4 in groups of 32") && text.contains("KV cache as fp8"), "{text}");
}

#[test]
fn serve_answers_as_run_does_and_keeps_crynux_tasks_exact() {
    let served = Served::start(on_llama("serve").args(BOTH));
    let messages = json!([{"role": "user", "content": "Hello"}]);
    let chat = json!({"messages": messages, "max_tokens": 24, "temperature": 0});
    let answer = served.post("/v1/chat/completions", &chat).json();
    let run = |options| on_llama("run --prompt Hello --max-new-tokens 24").args(options).succeeds();
    let content = answer["choices"][0]["message"]["content"].as_str().unwrap();
    assert_eq!(run(BOTH).trim(), content.trim());
    assert_ne!(run(&[]).trim(), content.trim());

    let (tasks, expected) = Tiny::get().cases("llama", Mode::DeviceMap);
    let task = serde_json::from_slice(&std::fs::read(&tasks[0]).unwrap()).unwrap();
    assert_eq!(served.post("/v1/tasks", &task).text(), expected[0].result);
}

#[test]
fn the_bandwidth_limit_is_that_of_the_packed_bytes() {
    let bench = on_llama("bench decode --prompt-tokens 20 --new-tokens 16 --runs 1");
    let report = bench.args(INT8).args(FP8).json();
    // A row of 128 has one scale. The MLP's 208 columns are no multiple of 32, and stay float32.
    let layer = (2 * 128 + 2 * 64 + 2 * 208) * (128 + 2) + (208 + 2) * 128 * 4;
    let cache = 2 * 4 * (16 + 1) * (20 + 8);
    assert_eq!(report["bytes_per_step"], 3 * (layer + cache) + 320 * (128 + 2));
    assert_eq!([&report["numerics"], &report["kv_cache"]], ["invariant", "fp8"]);
}

#[test]
fn they_are_refused_where_they_cannot_apply() {
    let task = &Tiny::get().cases("llama", Mode::DeviceMap).0[0];
    let pipeline = Tiny::made_by("diffusion").model("sd15");
    for options in [INT4, FP8] {
        let name = options[0];
        for command in ["plan", "run --prompt Hi", "serve --listen 127.0.0.1:0", "bench decode"] {
            let launch = on_llama(command).args(options).option("--numerics", "reference");
            launch.fails_with(&[name, "needs invariant numerics"]);
        }
        for launch in [
            Launch::run_on_cpu(1).option("--task", task),
            Launch::new("node").arg("--unverified"),
            on_llama("verify --delegate false"),
        ] {
            launch.args(options).fails_with(&[name, "Crynux tasks"]);
        }
        for command in ["plan", "image --prompt cat", "serve --listen 127.0.0.1:0"] {
            let launch = Launch::of(crynux_tests::launcher()).args(command.split(' ')).on_cpu(1);
            let launch = launch.option("--model", &pipeline).args(options);
            launch.fails_with(&[name, "only for language models"]);
        }
    }
}
