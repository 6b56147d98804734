//! Compares converted models with their oracles: the `gguf` package, and transformers.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crynux_launch::models::gguf::GgufModel;
use crynux_launch::text::prompt::Tokenizer;
use crynux_protocol::description::TILE_ROWS;
use crynux_protocol::weights::Encoding;
use crynux_protocol::weights::gguf::{BlockType, GgufTensor};
use crynux_quant::{Reader, Row, Tiles};
use crynux_tests::Launch;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::fixtures;

/// Names another folder that `reference.gguf` has filled.
const FOLDER: &str = "CRYNUX_TESTS_GGUF";

/// A line of `expected.jsonl`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Case {
    file: String,
    prompt: Option<String>,
    prompt_ids: Vec<u32>,
    /// Those after the prompt, from transformers in float32 with the file's values as its weights.
    logits: Vec<f32>,
    tensors: Vec<Stored>,
    texts: Vec<(String, Vec<u32>)>,
    template: Option<String>,
}

#[derive(Deserialize)]
struct Stored {
    name: String,
    file: String,
    offset: u64,
    r#type: u32,
    shape: [usize; 2],
    sha256: String,
}

fn folder() -> PathBuf {
    env::var_os(FOLDER).map_or_else(fixtures, PathBuf::from)
}

/// The fixtures have some of every kind.
fn cases(is_wanted: impl Fn(&Case) -> bool) -> Vec<Case> {
    let lines = fs::read_to_string(folder().join("expected.jsonl")).unwrap();
    let all = lines.lines().map(|line| serde_json::from_str(line).unwrap());
    let wanted: Vec<_> = all.filter(is_wanted).collect();
    assert!(folder() != fixtures() || !wanted.is_empty());
    wanted
}

/// The report, and the logits of three steps.
fn run(launch: Launch, case: &Case) -> (Value, Vec<f32>) {
    let scratch = tempfile::tempdir().unwrap();
    let [report, logits] = ["report", "logits"].map(|name| scratch.path().join(name));
    (launch.option("--model", folder().join(&case.file)))
        .option("--prompt", case.prompt.as_ref().unwrap())
        .args(["--max-new-tokens", "3", "--digest"])
        .option("--report", &report)
        .option("--logits", &logits)
        .succeeds();
    let logits = fs::read(logits).unwrap();
    let logits = logits.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
    (serde_json::from_slice(&fs::read(report).unwrap()).unwrap(), logits)
}

/// The checksum of a tensor's values, after they have been packed into tiles and read back.
fn digest(stored: &Stored, file: &[u8]) -> String {
    let encoding = Encoding::Gguf(GgufTensor {
        file: 0,
        offset: stored.offset,
        block_type: BlockType::from_id(stored.r#type).unwrap(),
        row_order: None,
        column_order: None,
        transform: None,
    });
    let ([rows, depth], files) = (stored.shape, [file]);
    let reader = Reader::open(&encoding, depth, &files).unwrap();
    let (mut hash, mut values) = (Sha256::new(), vec![0.0; depth]);
    for row in 0..rows {
        match &reader {
            Reader::Floats(reader) => reader.read(row, &mut values),
            Reader::Quantized(reader) => {
                let tiles = Tiles::new(reader.format(), depth);
                let [mut read, mut unpacked] = [(); 2].map(|()| Row::new(tiles.format, depth));
                let mut tile = vec![0; tiles.tile_bytes()];
                reader.read(row, &mut read);
                tiles.pack(&read, row % TILE_ROWS, &mut tile);
                tiles.unpack(&tile, row % TILE_ROWS, &mut unpacked);
                unpacked.dequantize(&mut values);
            }
        }
        hash.update(values.iter().map(|it| it.to_le_bytes()).collect::<Vec<_>>().as_flattened());
    }
    hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn values_equal_the_gguf_packages() {
    let all = Vec::from_iter(cases(|_| true).into_iter().flat_map(|case| case.tensors));
    for tensors in all.chunk_by(|a, b| a.file == b.file) {
        let file = fs::read(folder().join(&tensors[0].file)).unwrap();
        for stored in tensors {
            assert_eq!(digest(stored, &file), stored.sha256, "{} of {}", stored.name, stored.file);
        }
    }
    let has_type = |wanted: &BlockType| all.iter().any(|stored| stored.r#type == *wanted as u32);
    assert!(folder() != fixtures() || BlockType::ALL.iter().all(has_type));
}

#[test]
fn prompts_and_logits_are_the_originals() {
    for case in &cases(|case| case.prompt.is_some()) {
        let (report, logits) = run(Launch::run_on_cpu(1).option("--dtype", "float32"), case);
        assert_eq!(report["prompt_ids"], json!(case.prompt_ids), "{}", case.file);
        assert!(!logits.is_empty() && logits.len().is_multiple_of(case.logits.len()));
        let squares = |(ours, theirs): (&f32, &f32)| (ours - theirs).powi(2);
        let error: f32 = logits.iter().zip(&case.logits).map(squares).sum();
        let error = (error / case.logits.iter().map(|it| it * it).sum::<f32>()).sqrt();
        println!("{}: a relative error of {error:.1e}", case.file);
        // The kernels for packed matrices round their inputs to 16 bits, which shows more in real
        // models, whose activations have outliers.
        let limit = if case.file.starts_with("SmolLM2") { 5e-3 } else { 1e-3 };
        assert!(error < limit, "{}", case.file);
    }
}

#[test]
fn any_number_of_ranks_gives_one_digest() {
    let is_wanted = |case: &Case| !case.tensors.is_empty() || case.file.starts_with("qwen3-5-moe");
    for case in &cases(is_wanted) {
        let digests = [1, 2, 3].map(|ranks| {
            let (report, _) = run(Launch::run_on_cpu(ranks), case);
            let lacks_heads = report["reason"].as_str().unwrap().contains("only 2 attention heads");
            assert_eq!(report["world_size"], if lacks_heads { 2 } else { ranks }, "{report:#}");
            println!("{}: {} on {ranks}: {}", case.file, report["mode"], report["logits_sha256"]);
            report["logits_sha256"].as_str().unwrap().to_owned()
        });
        assert!(digests.iter().all(|digest| *digest == digests[0]), "{}", case.file);
    }
}

#[test]
fn texts_get_the_original_tokenizers_tokens() {
    for case in &cases(|case| !case.texts.is_empty()) {
        let path = folder().join(&case.file);
        let vocabulary = GgufModel::open(&[path]).unwrap().0.vocabulary.unwrap();
        let tokenizer = Tokenizer::of_gguf(&vocabulary, Path::new(&case.file)).unwrap();
        for (text, ids) in &case.texts {
            assert_eq!(&tokenizer.encode(text).unwrap().plain, ids, "{}: {text:?}", case.file);
            if ids.iter().all(|&id| tokenizer.non_special_piece(id).is_some()) {
                assert_eq!(&tokenizer.decode(ids).unwrap(), text, "{}", case.file);
            }
        }
        assert!(
            case.template.is_none()
                || vocabulary.templates.get("default") == case.template.as_ref()
        );
        println!("{}: {} texts", case.file, case.texts.len());
    }
}
