//! Against float64, `invariant` logits are at most 1.5 times as far off as `reference` logits.

use std::fs;
use std::path::Path;
use std::time::Duration;

use crynux_protocol::description::DType;
use crynux_protocol::job::{Job, Token};
use crynux_protocol::plan::Numerics;
use crynux_tests::{CpuGroup, Mode, SMOLLM2, Tiny, fetch, python};
use serde_json::{Value, json};

const STEPS: usize = 24;
/// Two runs that are both wrong could have any ratio, so the error is bounded by itself too.
const LARGEST_RELATIVE_ERROR: [(DType, f64); 3] =
    [(DType::BFloat16, 1e-1), (DType::Float16, 1e-2), (DType::Float32, 1e-4)];
/// "Tell a long story about a ship." in SmolLM2's chat template.
const SMOLLM2_PROMPT: &[Token] = &[
    1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411, 407,
    19712, 8182, 2, 198, 1, 4093, 198, 31530, 253, 986, 1977, 563, 253, 5575, 30, 2, 198, 1, 520,
    9531, 198,
];

/// A name, a model's folder, and a dtype with its bound.
type Case<'a> = (&'a str, &'a Path, (DType, f64));

/// One rank runs all of a test's models, since starting a rank costs more than a tiny model's task.
fn one_rank() -> CpuGroup {
    CpuGroup::start(1, Mode::DeviceMap, Duration::from_secs(120))
}

/// The tiny models' chat template around a message, in their tokens: bytes, and these two.
fn tiny_prompt(message: &str) -> Vec<Token> {
    let (start, end) = ([257], [258]);
    let bytes = |text: &str| Vec::from_iter(text.bytes().map(Token::from));
    let user = bytes(&format!("user\n{message}"));
    [&start[..], &user, &end, &bytes("\n"), &start, &bytes("assistant\n")].concat()
}

fn greedy(prompt: &[Token], steps: usize) -> Job {
    Job { keep_logits: true, ..Job::greedy(prompt.into(), steps) }
}

fn assert_accurate(prompt: &[Token], cases: &[Case]) {
    let (folder, group) = (tempfile::tempdir().unwrap(), one_rank());
    let mut python = python::command("reference.float64");
    for &(name, model, (dtype, _)) in cases {
        for numerics in [Numerics::Invariant, Numerics::Reference] {
            let [report, logits] = ["json", "f32"]
                .map(|kind| folder.path().join(format!("{name}-{dtype}-{numerics}.{kind}")));
            let llm = group.open_as(model.to_str().unwrap(), dtype, numerics);
            let run =
                group.engine.submit(&llm.model, greedy(prompt, STEPS)).unwrap().wait().unwrap();
            let tokens = json!({"dtype": dtype.to_string(), "prompt_ids": prompt, "completion_ids": run.rows});
            fs::write(&report, tokens.to_string()).unwrap();
            fs::write(&logits, run.logits).unwrap();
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
    let model = fetch(SMOLLM2);
    let cases = LARGEST_RELATIVE_ERROR.map(|dtype| ("SmolLM2", &*model, dtype));
    assert_accurate(SMOLLM2_PROMPT, &cases);
}

#[test]
fn on_every_family() {
    let tiny = Tiny::get();
    let models: Vec<_> = tiny.names().map(|name| (name, tiny.model(name))).collect();
    let mut cases = Vec::new();
    for (name, model) in &models {
        let dtypes =
            if ["llama-biases", "mistral", "qwen3", "gpt2"].contains(name) { 3 } else { 1 };
        let dtypes = LARGEST_RELATIVE_ERROR.into_iter().take(dtypes);
        cases.extend(dtypes.map(|dtype| (*name, &**model, dtype)));
    }
    assert_accurate(&tiny_prompt("Tell a long story about a ship."), &cases);
}

/// Here `reference` stands in for float64: it has transformers' bits, and a tiny model's choices
/// would hide a small mistake.
#[test]
fn newer_families_have_the_float32_logits_of_reference() {
    let group = one_rank();
    // It is longer than a sliding window and a chunk of linear attention.
    let prompt = tiny_prompt(
        "The tide tables for the northern harbour list two floods a day, an hour later each day. ",
    );
    let sets = [Tiny::modern(), Tiny::recent()].into_iter();
    for (name, model) in sets.flat_map(|tiny| tiny.names().map(|name| (name, tiny.model(name)))) {
        let [ours, theirs] = [Numerics::Invariant, Numerics::Reference].map(|numerics| {
            let llm = group.open_as(model.to_str().unwrap(), DType::Float32, numerics);
            let run = group.engine.submit(&llm.model, greedy(&prompt, 6)).unwrap().wait().unwrap();
            Vec::from_iter(run.logits.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)))
        });
        assert_eq!(ours.len(), theirs.len(), "{name}");
        let errors: f32 = ours.iter().zip(&theirs).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (errors / theirs.iter().map(|logit| logit * logit).sum::<f32>()).sqrt();
        println!("{name}: {error:.1e}");
        assert!(error < 2e-5, "{name} is off by {error}");
    }
}
