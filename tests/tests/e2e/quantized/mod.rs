//! Quantised safetensors checkpoints: a tiny model for each format, from `reference.quantized`.

mod lies;

use std::fs;
use std::path::PathBuf;

use crynux_launch::models::ModelConfig;
use crynux_tests::{Launch, Served, Tiny, chat_task, json_file, same_weights};
use serde_json::{Value, json};

fn tiny() -> &'static Tiny {
    Tiny::made_by("quantized")
}

fn names() -> impl Iterator<Item = &'static str> {
    tiny().expected().as_array().unwrap().iter().map(|name| name.as_str().unwrap())
}

fn dequantized(name: &str) -> PathBuf {
    tiny().model(&format!("{name}-dequantized"))
}

/// Each model's greedy tokens, with the likeliest ones' log-probabilities.
fn answers(models: &[PathBuf], ranks: usize, dtype: &str) -> Vec<Vec<Value>> {
    let launch = Launch::new("serve").on_cpu(ranks).option("--dtype", dtype);
    let launch = if ranks > 1 { launch.option("--mode", "tensor-parallel") } else { launch };
    let served = Served::start(models.iter().fold(launch, |all, it| all.option("--model", it)));
    let answer = |model: &PathBuf| {
        let request = json!({
            "model": model, "messages": [{"role": "user", "content": "Name a river."}],
            "max_tokens": 4, "temperature": 0, "logprobs": true, "top_logprobs": 20,
        });
        let answer = served.post("/v1/chat/completions", &request).json();
        let steps = answer["choices"][0]["logprobs"]["content"].as_array();
        steps.filter(|steps| steps.len() == 4).unwrap_or_else(|| panic!("{answer}")).clone()
    };
    models.iter().map(answer).collect()
}

#[test]
fn every_format_is_repacked_without_loss() {
    for name in names() {
        let counts = same_weights(&tiny().model(name), &dequantized(name));
        let [quantized, packed] = counts.unwrap_or_else(|error| panic!("{name}: {error}"));
        // Only routers are dequantised.
        assert!(packed > quantized * 99 / 100, "{name}: {packed} of {quantized} are packed");
    }
}

#[test]
fn the_settings_alone_give_the_formats_that_the_weights_have() {
    for name in names() {
        let copy = tiny().copy_of(name);
        let formats = || ModelConfig::load(copy.path()).unwrap().description.formats;
        let stored = formats();
        fs::remove_file(copy.path().join("model.safetensors")).unwrap();
        assert_eq!(formats(), stored, "{name}");
    }
}

#[test]
fn every_format_is_the_same_on_one_two_and_three_ranks() {
    let models = Vec::from_iter(names().map(|name| tiny().model(name)));
    let whole = answers(&models, 1, "auto");
    for ranks in [2, 3] {
        for ((name, split), whole) in names().zip(answers(&models, ranks, "auto")).zip(&whole) {
            assert_eq!(split, *whole, "{name} on {ranks} ranks");
        }
    }
}

#[test]
fn every_format_answers_as_its_dequantised_weights_do() {
    let models = Vec::from_iter(names().flat_map(|name| [tiny().model(name), dequantized(name)]));
    for (name, pair) in names().zip(answers(&models, 1, "float32").chunks(2)) {
        for (packed, plain) in pair[0].iter().zip(&pair[1]) {
            assert_eq!(packed["bytes"], plain["bytes"], "{name}");
            let logprob = |step: &Value, place: usize| {
                step["top_logprobs"][place]["logprob"].as_f64().unwrap()
            };
            let differences = (0..20).map(|place| logprob(packed, place) - logprob(plain, place));
            let largest = differences.map(f64::abs).fold(0.0, f64::max);
            // The packed kernels round their inputs to 16 bits.
            assert!(largest < 1e-2, "{name} is off by {largest}");
        }
    }
}

#[test]
fn reference_numerics_and_crynux_tasks_refuse_a_quantised_checkpoint() {
    let (model, results) = (tiny().model("awq"), tempfile::tempdir().unwrap());
    let prompt = || Launch::run_on_cpu(1).option("--model", &model).option("--prompt", "Hi");
    prompt().option("--numerics", "reference").fails_with(&["quantised", "needs invariant"]);
    prompt().option("--quantize", "int4").fails_with(&["already quantised"]);
    let task = json_file(&chat_task(model.to_str().unwrap(), "Hi", json!({})));
    for (numerics, why) in [("reference", "Crynux tasks"), ("invariant", "is not supported")] {
        let launch =
            Launch::run_on_cpu(1).option("--numerics", numerics).option("--task", task.path());
        launch.option("--output-dir", results.path()).fails_with(&["a quantised checkpoint", why]);
    }
}
