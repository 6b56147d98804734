//! Finding, checking and loading a prediction head or a draft model.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;

use crynux_tests::{Finished, Launch, Served, Tiny, f32_safetensors};
use safetensors::SafeTensors;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::faults::changed_files::retrain;
use crate::tiny_hub::TinyHub;

const HEAD_FILE: &str = "model_mtp.safetensors";

/// A short answer with three drafts a pass.
pub struct Answer {
    pub report: Value,
    pub stderr: String,
    /// The first 256 of the drafter's first token.
    pub draft_logits: Vec<f32>,
}

impl Answer {
    /// On two ranks, which must have a drafter.
    pub fn drafted(model: &Path) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        let answer = Self::from(Launch::run_on_cpu(2).option("--draft-logits", file.path()), model);
        let logits = fs::read(file.path()).unwrap();
        let logits = logits.as_chunks().0[..256].iter().map(|&bytes| f32::from_le_bytes(bytes));
        Self { draft_logits: logits.collect(), ..answer }
    }

    pub fn of(model: &Path) -> Self {
        Self::from(Launch::run_on_cpu(1), model)
    }

    fn from(launch: Launch, model: &Path) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let report = scratch.path().join("report");
        let Finished { status, stderr, .. } = (launch.option("--model", model))
            .args(["--prompt", "Name a river.", "--max-new-tokens", "6", "--temperature", "0"])
            .args(["--dtype", "float32", "--speculate", "3", "--digest"])
            .option("--report", &report)
            .finish();
        assert!(status.success(), "{stderr}");
        let report: Value = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
        assert!(report["logits_sha256"].is_string());
        Self { report, stderr, draft_logits: Vec::new() }
    }

    pub fn warnings(&self) -> Vec<&str> {
        self.stderr.lines().filter(|line| line.contains("without its prediction head")).collect()
    }
}

/// A copy of a hybrid model, with a head in two further files. Its layer is the model's third, and
/// the rest is in float32.
fn with_head(name: &str) -> TempDir {
    let folder = Tiny::made_by("quantized").copy_of(name);
    let path = |name: &str| folder.path().join(name);
    let bytes = fs::read(path("model.safetensors")).unwrap();
    fs::rename(path("model.safetensors"), path("model-1.safetensors")).unwrap();
    let model = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let layer = Vec::from_iter(model.iter().filter_map(|(name, tensor)| {
        Some((format!("mtp.layers.0.{}", name.strip_prefix("model.layers.2.")?), tensor.clone()))
    }));
    fs::write(path(HEAD_FILE), safetensors::serialize(layer.clone(), None).unwrap()).unwrap();
    let norms = ["norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"].map(|it| (it, vec![256]));
    let rest = norms.into_iter().chain([("fc", vec![256, 512])]);
    let rest = Vec::from_iter(rest.map(|(name, shape)| (format!("mtp.{name}.weight"), shape)));
    let mut values = (0..).map(|index: u32| ((index % 1013) as f32).sin() / 8.0);
    let floats = f32_safetensors(rest.clone(), |_, _| values.next().unwrap());
    fs::write(path("rest.safetensors"), floats).unwrap();

    let mut map = Map::new();
    map.extend(model.into_iter().map(|(name, _)| (name, "model-1.safetensors".into())));
    map.extend(layer.into_iter().map(|(name, _)| (name, HEAD_FILE.into())));
    map.extend(rest.into_iter().map(|(name, _)| (name, "rest.safetensors".into())));
    let index = json!({"weight_map": map}).to_string();
    fs::write(path("model.safetensors.index.json"), index).unwrap();
    folder
}

#[test]
fn a_quantised_head_drafts_as_its_dequantised_weights_do_and_the_model_runs_without_its_file() {
    let folder = with_head("modelopt");
    let packed = Answer::drafted(folder.path());
    let plain = Answer::drafted(with_head("modelopt-dequantized").path());
    assert!(packed.draft_logits.iter().any(|logit| logit.abs() > 0.1));
    for (packed, plain) in packed.draft_logits.iter().zip(&plain.draft_logits) {
        // The packed kernels round their inputs to 16 bits.
        assert!((packed - plain).abs() < 1e-2, "{packed} is not {plain}");
    }
    assert!(packed.warnings().is_empty() && packed.stderr.contains("from the prediction head"));

    fs::remove_file(folder.path().join(HEAD_FILE)).unwrap();
    let without = Answer::of(folder.path());
    assert!(matches!(without.warnings()[..], [only] if only.contains(HEAD_FILE)));
    assert_eq!(without.report["logits_sha256"], packed.report["logits_sha256"]);
}

#[test]
fn a_draft_model_with_other_tokens_is_refused_before_any_weights_are_downloaded() {
    let (hub, draft) = (TinyHub::start(), Tiny::get().copy_of("qwen3"));
    let path = draft.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let vocab = &mut tokenizer["model"]["vocab"];
    (vocab["a"], vocab["b"]) = (vocab["b"].take(), vocab["a"].take());
    fs::write(path, tokenizer.to_string()).unwrap();
    let ask = |draft: &OsStr| {
        let launch = Launch::run_on_cpu(1).option("--model", "fixtures/llama");
        hub.serving(launch.option("--draft", draft)).args(["--prompt", "Hi", "--max-new-tokens=2"])
    };
    ask(draft.path().as_ref()).fails_with(&["cannot draft with", r#"is "b", not "a""#]);
    ask("fixtures/absent".as_ref()).fails_with(&["cannot draft with fixtures/absent"]);
    let fitting = || ask("fixtures/qwen3".as_ref());
    fitting().option("--numerics", "reference").fails_with(&["--draft needs invariant"]);
    assert_eq!(hub.sent(".safetensors"), [""; 0]);
    fitting().succeeds();
    assert_eq!(hub.sent(".safetensors").len(), 2);
}

#[test]
fn a_server_s_draft_model_is_for_its_first_model_and_no_part_of_the_fingerprint() {
    let (models, draft) =
        (["llama", "qwen2"].map(|it| Tiny::get().model(it)), Tiny::get().copy_of("qwen3"));
    let serve = |option: &str, value: &OsStr| {
        let launch = Launch::new("serve").on_cpu(1).option(option, value);
        Served::start(models.iter().fold(launch, |all, model| all.option("--model", model)))
    };
    let ask = |served: &Served, model: &Path| {
        let request = json!({"model": model, "prompt": "Hello", "seed": 7, "max_tokens": 8});
        let mut answer = served.post("/v1/completions", &request).json();
        assert!(answer["system_fingerprint"].is_string(), "{answer}");
        (answer["system_fingerprint"].take(), answer["choices"].take())
    };
    let expected = ask(&serve("--speculate", "off".as_ref()), &models[0]);
    let served = serve("--draft", draft.path().as_ref());
    assert_eq!(ask(&served, &models[0]), expected);
    // The other model takes the ranks, so the first must load again.
    ask(&served, &models[1]);
    retrain(draft.path(), true);
    assert_eq!(ask(&served, &models[0]), expected);
    let log = served.launch.stderr();
    assert!(log.contains("as its files are now"), "{log}");
    assert_eq!(log.matches("the qwen3 draft model").count(), 2, "{log}");
}
