//! Prompts against compel, under a stand-in encoder in which every token, mask and weight shows.

use std::fs;

use crynux_launch::imagegen::{MAX_PROMPT_BYTES, PromptEncoder};
use crynux_protocol::diffusion::{Chunk, Conditioning};
use serde_json::{Value, json};

use super::{fixtures, numbers};

fn prompt_encoder(model: &str) -> PromptEncoder {
    PromptEncoder::load(&fixtures().model(model), model == "sdxl").unwrap()
}

fn sum(chunk: &Chunk) -> Vec<f64> {
    let mut sum = vec![0.0; chunk[0].tokens.len()];
    for term in chunk {
        let mut hash = 0;
        for (position, &token) in term.tokens.iter().enumerate() {
            if term.mask.as_ref().is_none_or(|mask| mask[position]) {
                hash += (token as usize + 1) * (position + 1);
            }
            sum[position] += f64::from(term.factors[position]) * (hash % 1009) as f64 / 1009.0;
        }
    }
    sum
}

fn agrees(ours: &Conditioning, sums: &Value, pooled: &Value) -> bool {
    let is_near = |(ours, theirs): (&f64, f64)| (ours - theirs).abs() < 1e-5 * (1.0 + theirs.abs());
    let encoder_agrees = |(encoder, chunks): (usize, &Vec<Chunk>)| {
        let ours: Vec<f64> = chunks.iter().flat_map(sum).collect();
        let theirs = sums.as_array().unwrap().iter().map(|position| numbers(position)[encoder]);
        ours.len() == theirs.len() && ours.iter().zip(theirs).all(is_near)
    };
    json!(ours.pooled) == *pooled && ours.encoders.iter().enumerate().all(encoder_agrees)
}

#[test]
fn random_prompts_are_read_as_compel_reads_them() {
    let (sd15, sdxl) = (prompt_encoder("sd15"), prompt_encoder("sdxl"));
    let cases = fixtures().expected()["prompts"].as_array().unwrap();
    let mut compared = 0;
    for case in cases.iter().filter(|case| case["error"].is_null()) {
        let prompt_encoder = if case["model"] == "sdxl" { &sdxl } else { &sd15 };
        let texts = ["prompt", "negative"].map(|key| case[key].as_str().unwrap());
        match prompt_encoder.encode_prompt(texts[0], texts[1], true) {
            Ok((prompt, negative)) => {
                for (side, ours) in [prompt, negative.unwrap()].iter().enumerate() {
                    assert!(agrees(ours, &case["sums"][side], &case["pooled"][side]), "{texts:?}");
                }
                compared += 1;
            }
            Err(error) => {
                assert!(error.to_string().ends_with("not supported"), "{texts:?}: {error}")
            }
        }
    }
    assert!(compared > cases.len() * 3 / 4, "only {compared} of {}", cases.len());
}

#[test]
fn what_is_not_implemented_or_past_a_limit_is_refused_by_name() {
    let prompt_encoder = prompt_encoder("sd15");
    for (text, cause) in [
        ("a cat.swap(dog)".to_owned(), ".swap()"),
        (r#"("a cat", "a dog").blend(1, 1)"#.to_owned(), ".blend()"),
        ("a cat withLora(fur, 1)".to_owned(), "withLora()"),
        ("(cat, dog).and(1)".to_owned(), "its 2 parts"),
        ("(".repeat(MAX_PROMPT_BYTES), "nested deeper"),
        ("cat ".repeat(2000), "16 chunks"),
        ("x".repeat(MAX_PROMPT_BYTES + 1), "32768 bytes"),
        (format!("cat{}", "+".repeat(1000)), "too large"),
    ] {
        let error = prompt_encoder.encode_prompt("a cat", &text, false).unwrap_err().to_string();
        assert!(error.contains("negative_prompt") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_tokenizer_in_one_file_reads_the_same() {
    let source = fixtures().model("sd15").join("tokenizer");
    let read = |name| fs::read_to_string(source.join(name)).unwrap();
    let vocabulary: Value = serde_json::from_str(&read("vocab.json")).unwrap();
    let merges = read("merges.txt");
    let merges: Vec<_> = merges.lines().skip(1).map(|line| line.split_once(' ')).collect();
    let folder = tempfile::tempdir().unwrap();
    let error = PromptEncoder::load(folder.path(), false).err().unwrap();
    assert!(error.to_string().contains("vocab.json"), "{error}");

    fs::create_dir(folder.path().join("tokenizer")).unwrap();
    let whole = json!({"added_tokens": [], "model": {"vocab": vocabulary, "merges": merges}});
    fs::write(folder.path().join("tokenizer/tokenizer.json"), whole.to_string()).unwrap();
    let read = |prompt_encoder: PromptEncoder| {
        prompt_encoder.encode_prompt("The old+ boat's 2 cats!", "", false).unwrap()
    };
    assert_eq!(
        read(PromptEncoder::load(folder.path(), false).unwrap()),
        read(prompt_encoder("sd15"))
    );
}
