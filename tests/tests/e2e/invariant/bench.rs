//! What `bench decode` counts. Its speeds are not judged.

use crynux_tests::{Launch, SHALLOW_LAYERS, Tiny, shallow_smollm2};

/// The model has 3 layers of hidden size 128, with 8 heads on 4 KV heads of size 16, in float32.
fn bench(numerics: &str, prompt_tokens: &str) -> Launch {
    bench_of(numerics, prompt_tokens, "200")
}

fn bench_of(numerics: &str, prompt_tokens: &str, new_tokens: &str) -> Launch {
    let launch = Launch::new("bench").arg("decode").on_cpu(1).option("--numerics", numerics);
    let launch = launch.option("--model", Tiny::get().model("llama"));
    launch.args(["--prompt-tokens", prompt_tokens, "--new-tokens", new_tokens, "--runs", "1"])
}

#[test]
fn a_batch_reads_the_weights_once_and_every_task_its_cache() {
    let bytes = |tasks| {
        let launch =
            Launch::new("bench").arg("decode").on_cpu(1).option("--model", shallow_smollm2());
        let launch = launch.args(["--prompt-tokens", "20", "--new-tokens", "16", "--runs", "1"]);
        let report = launch.args(["--numerics", "invariant", "--tasks", tasks]).json();
        report["bytes_per_step"].as_u64().unwrap()
    };
    // Each layer has 3 KV heads of size 64 in bfloat16, halfway through the answer.
    let cache = SHALLOW_LAYERS as u64 * 2 * 3 * 64 * 2 * (20 + 8);
    assert_eq!(bytes("4") - bytes("1"), 3 * cache);
}

#[test]
fn a_shard_is_reported_with_what_it_leaves_out() {
    let report = bench("invariant", "20").option("--shard-of", "3").json();
    assert_eq!([&report["shard_of"], &report["world_size"]], [3, 1]);
    assert!(report.get("speculation").is_none());
    assert_eq!(report["collectives_per_token"], 3 * 4 + 1);
    // Three parts as wide as the widest: 48 of 128 columns, 80 of 208 and 112 of 320 logits.
    assert_eq!(report["gathered_bytes_per_token"], 3 * (3 * (3 * 48 + 80) + 112) * 4);
}

#[test]
fn speculation_is_reported_with_its_source_and_its_passes() {
    let short = || bench_of("invariant", "20", "41");
    let report = short().args(["--speculate", "7", "--scripted-drafts", "1"]).json();
    let scripted = &report["speculation"];
    assert_eq!(scripted["source"], "scripted");
    // Each of five passes gives one token of its own.
    assert_eq!([&scripted["drafted_tokens"], &scripted["accepted_tokens"]], [40 - 5; 2]);
    assert_eq!(scripted["tokens_per_pass"], 8.0);

    let drafted = short().option("--draft", Tiny::get().model("qwen3")).json();
    assert_eq!(drafted["speculation"]["source"], "draft_model");
}

#[test]
fn what_cannot_be_timed_is_refused() {
    bench("reference", "20").option("--shard-of", "2").fails_with(&["--numerics invariant"]);
    bench("invariant", "20").option("--shard-of", "9").fails_with(&["only 8 attention heads"]);
    bench("invariant", "400").fails_with(&["--prompt-tokens 400", "--new-tokens 200", "512"]);
    let scripted = |numerics| bench(numerics, "20").option("--scripted-drafts", "0.7");
    scripted("reference").fails_with(&["--numerics invariant"]);
    scripted("invariant").option("--speculate", "off").fails_with(&["--speculate off"]);
}
