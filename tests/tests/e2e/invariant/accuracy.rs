//! Against float64, `invariant` logits are at most 1.5 times as far off as `reference` logits.

use std::fs;
use std::path::Path;
use std::process::Command;

use crynux_tests::{Launch, Mode, SMOLLM2, Tiny, workspace};
use serde_json::Value;

const STEPS: u64 = 24;
/// Two runs that are both wrong could have any ratio, so the error is bounded by itself too.
const LARGEST_RELATIVE_ERROR: [(&str, f64); 3] =
    [("bfloat16", 1e-1), ("float16", 1e-2), ("float32", 1e-4)];

/// A name, a model's folder, and a dtype with its bound.
type Case<'a> = (&'a str, &'a Path, (&'a str, f64));

fn assert_accurate(cases: &[Case]) {
    let (folder, scripts) = (tempfile::tempdir().unwrap(), workspace().join("scripts"));
    let mut python = Command::new(scripts.join("python"));
    python.current_dir(&scripts).args(["-m", "reference.float64"]);
    for (name, model, (dtype, _)) in cases {
        for numerics in ["invariant", "reference"] {
            let [report, logits] = ["json", "f32"]
                .map(|kind| folder.path().join(format!("{name}-{dtype}-{numerics}.{kind}")));
            let launch = Launch::run_on_cpu(1).args(["--numerics", numerics, "--dtype", dtype]);
            let launch =
                launch.option("--model", model).option("--max-new-tokens", STEPS.to_string());
            let launch = launch.option("--prompt", "Tell a long story about a ship.");
            launch.option("--report", &report).option("--logits", &logits).succeeds();
            python.arg("--run").arg(model).args([report, logits]);
        }
    }
    let output = python.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let errors: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(errors.len(), 2 * cases.len());

    let mut too_far = Vec::new();
    for ((name, _, (dtype, bound)), pair) in cases.iter().zip(errors.chunks(2)) {
        assert!(pair.iter().all(|errors| errors["steps"] == STEPS), "{pair:?}");
        let [ours, theirs, logits] = [&pair[0]["rms"], &pair[1]["rms"], &pair[1]["logits_rms"]]
            .map(|number| number.as_f64().unwrap());
        println!("{name} in {dtype}: {ours:.2e} against {theirs:.2e}, {:.2}x", ours / theirs);
        if ours > 1.5 * theirs || theirs > bound * logits {
            too_far.push((name, dtype));
        }
    }
    assert!(too_far.is_empty(), "{too_far:?}");
}

#[test]
fn on_real_weights() {
    let folder = Launch::new("download").arg(SMOLLM2).succeeds();
    let model = Path::new(folder.trim_end());
    assert_accurate(&LARGEST_RELATIVE_ERROR.map(|dtype| ("SmolLM2", model, dtype)));
}

#[test]
fn on_every_family() {
    let tiny = Tiny::get();
    let models: Vec<_> = tiny.names().map(|name| (name, tiny.copy_of(name))).collect();
    let mut cases = Vec::new();
    for (name, model) in &models {
        // With no end token, every run has all its steps.
        fs::write(model.path().join("generation_config.json"), r#"{"eos_token_id": null}"#)
            .unwrap();
        let settings = model.path().join("tokenizer_config.json");
        let mut tokenizer: Value = serde_json::from_slice(&fs::read(&settings).unwrap()).unwrap();
        tokenizer["eos_token"] = Value::Null;
        fs::write(settings, tokenizer.to_string()).unwrap();
        let dtypes =
            if ["llama-biases", "mistral", "qwen3", "gpt2"].contains(name) { 3 } else { 1 };
        let dtypes = LARGEST_RELATIVE_ERROR.into_iter().take(dtypes);
        cases.extend(dtypes.map(|dtype| (*name, model.path(), dtype)));
    }
    assert_accurate(&cases);
}

/// Here `reference` stands in for float64: it has transformers' bits, and a tiny model's choices
/// would hide a small mistake.
#[test]
fn modern_families_have_the_float32_logits_of_reference() {
    let (tiny, file) = (Tiny::modern(), tempfile::NamedTempFile::new().unwrap());
    for name in tiny.names() {
        let tasks = tiny.cases(name, Mode::DeviceMap).0;
        let task = tasks.iter().find(|task| task.ends_with("float32-greedy-long.json")).unwrap();
        let [ours, theirs] = ["invariant", "reference"].map(|numerics| {
            let launch = Launch::run_on_cpu(1).args(["--numerics", numerics]);
            launch.option("--task", task).option("--logits", file.path()).succeeds();
            let bytes = fs::read(&file).unwrap();
            Vec::from_iter(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)))
        });
        assert_eq!(ours.len(), theirs.len(), "{name}");
        let errors: f32 = ours.iter().zip(&theirs).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (errors / theirs.iter().map(|logit| logit * logit).sum::<f32>()).sqrt();
        println!("{name}: {error:.1e}");
        assert!(error < 2e-5, "{name} is off by {error}");
    }
}
