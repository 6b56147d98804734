//! `invariant` gives the digests that are committed, so no change of its bits goes unnoticed.
//!
//! After a change that is meant to alter them, run these with `CRYNUX_TESTS_UPDATE_GOLDEN=1`.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use crynux_tests::{
    Mode, Random, SMOLLM2, Tiny, chat_task, f32_safetensors, fetch, json_file, run_tasks_in,
    workspace,
};
use serde_json::{Value, json};

use super::rig::invariant;

const DTYPES: [&str; 3] = ["float32", "float16", "bfloat16"];
/// Longer than a page, a sliding window and a chunk of linear attention.
const LONG_PROMPT: &str =
    "The tide tables for the northern harbour list two floods a day, an hour later each day.";

/// A greedy task and a sampled one in each dtype, by name.
fn tasks(name: &str, model: &str, dtypes: &[&str]) -> Vec<(String, Value)> {
    let greedy = json!({"max_new_tokens": 8, "do_sample": false});
    let sampled = json!({
        "max_new_tokens": 8, "do_sample": true, "num_return_sequences": 2, "temperature": 1.4,
        "repetition_penalty": 1.3, "top_k": 40, "top_p": 0.95, "min_p": 0.02, "typical_p": 0.9,
    });
    let kinds = [("greedy", LONG_PROMPT, greedy), ("sampled", "Name a river.", sampled)];
    let mut tasks = Vec::new();
    for &dtype in dtypes {
        for (kind, prompt, settings) in &kinds {
            let mut task = chat_task(model, prompt, settings.clone());
            (task["dtype"], task["seed"]) = (dtype.into(), 7.into());
            tasks.push((format!("{name} {dtype} {kind}"), task));
        }
    }
    tasks
}

fn assert_golden(file: &str, tasks: &[(String, Value)], ranks: usize, mode: Mode) {
    let files: Vec<_> = tasks.iter().map(|(_, task)| json_file(task)).collect();
    // libtorch computes RoPE's frequencies, and would choose its kernels by the processor.
    let launch = invariant(ranks, 1).env("ATEN_CPU_CAPABILITY", "default");
    let outcomes = run_tasks_in(launch, &files, ranks, mode).outcomes;
    let names = tasks.iter().map(|(name, _)| name.clone());
    let actual: BTreeMap<_, _> =
        names.zip(outcomes.into_iter().map(|it| it.logits_sha256)).collect();

    let path = workspace().join("tests/fixtures/golden").join(file);
    if env::var_os("CRYNUX_TESTS_UPDATE_GOLDEN").is_some() {
        fs::write(&path, serde_json::to_string_pretty(&actual).unwrap() + "\n").unwrap();
    }
    let golden: BTreeMap<String, String> =
        serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let names = actual.keys().chain(golden.keys().filter(|name| !actual.contains_key(*name)));
    let changed: Vec<_> = names.filter(|&name| actual.get(name) != golden.get(name)).collect();
    assert!(changed.is_empty(), "on {ranks} ranks these differ from {file}: {changed:#?}");
}

/// Replaces the weights with ones that are the same on every machine, which torch's are not.
fn redraw_weights(model: &Path) {
    let path = model.join("model.safetensors");
    let file = fs::read(&path).unwrap();
    let length = u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
    let mut tensors: BTreeMap<String, Value> =
        serde_json::from_slice(&file[8..][..length]).unwrap();
    tensors.remove("__metadata__");

    let shape = |tensor: Value| serde_json::from_value(tensor["shape"].clone()).unwrap();
    let shapes = tensors.into_iter().map(|(name, tensor)| (name, shape(tensor)));
    let mut random = Random(1);
    let weights = f32_safetensors(shapes, |name, shape| {
        let (mean, range) = match shape {
            _ if name.ends_with(".bias") => (0.0, 0.3),
            _ if name.ends_with("A_log") => (-3.0, 3.0),
            [_] => (1.0, 0.6),
            _ => (0.0, 4.0 / (shape[shape.len() - 1] as f32).sqrt()),
        };
        mean + range * (random.fraction() - 0.5)
    });
    fs::write(path, weights).unwrap();
}

#[test]
fn every_family_gives_its_committed_digests() {
    let (mut models, mut all) = (Vec::new(), Vec::new());
    for tiny in [Tiny::get(), Tiny::modern(), Tiny::recent()] {
        for name in tiny.names() {
            let model = tiny.copy_of(name);
            redraw_weights(model.path());
            all.extend(tasks(name, model.path().to_str().unwrap(), &DTYPES));
            models.push(model);
        }
    }
    assert_golden("families.json", &all, 1, Mode::DeviceMap);
}

#[test]
fn smollm2_gives_its_committed_digests_whole_and_split() {
    fetch(SMOLLM2);
    let tasks = tasks("smollm2", SMOLLM2, &["bfloat16"]);
    for (ranks, mode) in [(1, Mode::DeviceMap), (2, Mode::TensorParallel), (2, Mode::DeviceMap)] {
        assert_golden("smollm2.json", &tasks, ranks, mode);
    }
}
