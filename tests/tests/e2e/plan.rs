//! `plan` decides from `config.json` alone, and says why.

use std::fs;

use crynux_tests::{Launch, Mode, shared};
use serde_json::{Value, json};
use tempfile::TempDir;

/// The bfloat16 weights of [`machine`]'s model: 32 layers, embeddings, head and the last norm.
const MODEL_BYTES: u64 = 2 * (32 * (4096 * (10240 + 3 * 11008) + 8192) + 2 * 32000 * 4096 + 4096);

/// A folder that holds a model's configuration and a list of cards.
fn machine(cards: usize, mib: u64) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 4096,
        "torch_dtype": "bfloat16",
    });
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let mut list = "index, uuid, name, utilization.gpu, memory.used, memory.total\n".to_owned();
    list.extend(
        (0..cards).map(|i| format!("{i}, GPU-{i:04}, NVIDIA A10, 0 %, 0 MiB, {mib} MiB\n")),
    );
    fs::write(folder.path().join("gpus.csv"), list).unwrap();
    folder
}

fn plan_on(machine: &TempDir) -> Launch {
    let launch = Launch::new("plan").option("--model", machine.path());
    launch.option("--gpus-from", machine.path().join("gpus.csv")).option("--platform", "linux")
}

/// Returns each rank's weight bytes.
#[track_caller]
fn assert_split(plan: &Value, mode: Mode, world_size: usize) -> Vec<u64> {
    assert_eq!(plan["mode"], mode.key(), "{plan:#}");
    assert_eq!(plan["world_size"], world_size, "{plan:#}");
    assert!(plan["reason"].is_string(), "{plan:#}");
    let ranks = plan["ranks"].as_array().unwrap();
    assert_eq!(ranks.len(), world_size);
    ranks.iter().map(|rank| rank["weight_bytes"].as_u64().unwrap()).collect()
}

#[test]
fn cards_that_divide_the_model_run_tensor_parallel() {
    let shards = assert_split(&plan_on(&machine(4, 24000)).json(), Mode::TensorParallel, 4);
    let replicated = 2 * (32000 + 65) * 4096;
    assert_eq!(shards, [(MODEL_BYTES - replicated) / 4 + replicated; 4]);
}

#[test]
fn other_counts_fall_back_to_a_device_map() {
    let plan = plan_on(&machine(3, 24000)).json();
    assert_eq!(assert_split(&plan, Mode::DeviceMap, 3).iter().sum::<u64>(), MODEL_BYTES);
    let reason = plan["reason"].as_str().unwrap();
    assert!(reason.contains("3 GPUs do not divide 32 attention heads"), "{reason}");
}

#[test]
fn the_other_fallback_uses_fewer_cards() {
    let plan = plan_on(&machine(3, 24000)).option("--tp-fallback", "reduce-gpus").json();
    assert_split(&plan, Mode::TensorParallel, 2);
}

#[test]
fn a_model_that_cannot_fit_is_refused() {
    plan_on(&machine(2, 4096)).fails_with(&["fit", "for serve", "for node"]);
}

#[test]
fn the_text_shows_serve_and_node_unless_numerics_are_given() {
    let machine = machine(3, 24000);
    let both = plan_on(&machine).succeeds();
    let [serve, node] = ["invariant", "reference"]
        .map(|numerics| plan_on(&machine).option("--numerics", numerics).succeeds());
    assert!(serve.contains("tensor parallel on 3 ranks") && node.contains("device map on 3 ranks"));
    let labelled = "== serve (invariant numerics) ==\n".to_owned() + &serve;
    assert_eq!(both, labelled + "\n== node (reference numerics) ==\n" + &node);
}

#[test]
fn where_only_serve_fits_the_text_says_so_and_json_fails() {
    let machine = machine(1, 24000);
    let plan = || plan_on(&machine).option("--context", "80000");
    let text = plan().succeeds();
    assert!(text.contains("context      80000 tokens"), "{text}");
    assert!(text.contains("(reference numerics) ==\nno plan: the model does not fit"), "{text}");
    plan().args(["--json"]).fails_with(&["does not fit"]);
}

#[test]
fn json_gives_the_parts_of_a_budget_and_the_pools() {
    let machine = machine(2, 24000);
    let reference = plan_on(&machine).json();
    assert_eq!((&reference["numerics"], reference.get("paging")), (&json!("reference"), None));
    let plan = plan_on(&machine)
        .args(["--numerics", "invariant", "--chunk-tokens", "100"])
        .env("CRYNUX_LAUNCH_CACHE_TOKENS", "6400")
        .env("CRYNUX_LAUNCH_NO_PREFIX_CACHE", "1")
        .json();
    let paging = json!({
        "page_tokens": 64, "pages": 100, "window_pages": 0, "states": 0, "window": null,
        "chunk_tokens": 128, "prefix_cache": false,
    });
    assert_eq!(plan["paging"], paging);
    let rank = &plan["ranks"][1];
    assert_eq!(rank["memory_parts"]["cache"], 6400 * 32 * 2 * 4 * 128 * 2);
    let parts = rank["memory_parts"].as_object().unwrap().values();
    assert_eq!(rank["memory_bytes"], parts.map(|bytes| bytes.as_u64().unwrap()).sum::<u64>());
}

#[test]
fn bad_sizes_of_the_cache_and_of_chunks_are_refused() {
    let machine = machine(1, 24000);
    for (options, cause) in [
        ("--chunk-tokens 0", "--chunk-tokens"),
        ("--chunk-tokens 32769", "32768"),
        ("--cache-tokens 0", "--cache-tokens"),
        (
            "--cache-tokens 100 --context 200",
            "error: --cache-tokens 100 is less than --context 200",
        ),
    ] {
        plan_on(&machine).args(options.split(' ')).fails_with(&[cause]);
    }
}

#[test]
#[ignore = "needs ../shared"]
fn without_weights_the_dtype_of_a_text_config_counts() {
    let configs = shared("model-configs");
    let machine = machine(4, 24564);
    let config = configs.join("Qwen--Qwen3.5-35B-A3B/config.json");
    fs::copy(config, machine.path().join("config.json")).unwrap();
    let plan = plan_on(&machine).json();
    assert_eq!(plan["dtype"], "bfloat16");
    assert_split(&plan, Mode::DeviceMap, 4);
}
