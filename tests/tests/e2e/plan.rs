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
    plan_on(&machine(2, 4096)).fails_with(&["fit"]);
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
