//! Tiny tokenizers for tests. In the two with bytes, a byte's token is its value.

use std::fs;

use crynux_protocol::job::Token;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::Tokenizer;

pub const BOS: Token = 256;
pub const EOS: Token = 257;
/// The one merged token: a space and an `a`.
pub const SPACED_A: Token = 258;

pub fn bytes(text: &str) -> Vec<Token> {
    text.bytes().map(Token::from).collect()
}

pub fn folder(files: &[(&str, Value)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content.as_str().map_or_else(|| content.to_string(), String::from))
            .unwrap();
    }
    folder
}

pub fn load(files: &[(&str, Value)]) -> Tokenizer {
    Tokenizer::load(folder(files).path(), super::TokenizerMode::AutoTokenizer(Default::default()))
        .unwrap()
}

/// A `tokenizer.json` that puts BOS first, and asks for a truncation that must not happen.
fn file(vocabulary: impl Iterator<Item = String>, merges: Value) -> Value {
    let vocab: Value = vocabulary.zip(0_u32..).collect();
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        "truncation": {"max_length": 2, "stride": 0, "strategy": "LongestFirst"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
    })
}

pub fn byte_level_file() -> Value {
    let alphabet = ByteLevel::alphabet();
    let mut substitutes = '\u{100}'..;
    let to_char = |byte| {
        Some(char::from(byte)).filter(|c| alphabet.contains(c)).or_else(|| substitutes.next())
    };
    let others = ["<s>", "</s>", "Ġa", "©Ã", "two words", "12"].map(String::from);
    file((0..=255_u8).filter_map(to_char).map(String::from).chain(others), json!(["Ġ a", "1 2"]))
}

fn with_class(class: &str, file: Value, config: Value) -> Tokenizer {
    let mut merged = json!({"tokenizer_class": class, "bos_token": "<s>", "eos_token": "</s>"});
    merged.as_object_mut().unwrap().extend(config.as_object().unwrap().clone());
    load(&[("tokenizer.json", file), ("tokenizer_config.json", merged)])
}

pub fn byte_level(config: Value) -> Tokenizer {
    with_class("GPT2Tokenizer", byte_level_file(), config)
}

pub fn sentencepiece(config: Value) -> Tokenizer {
    let others = ["<s>", "</s>", "▁a", "▁", "a"].map(String::from);
    let vocabulary = (0..256).map(|byte| format!("<0x{byte:02X}>")).chain(others);
    with_class("LlamaTokenizer", file(vocabulary, json!([["▁", "a"]])), config)
}

pub fn word_level() -> Tokenizer {
    let vocab = json!({"?": 0, "it": 1, "'s": 2, ".": 3, "'": 4});
    let file = json!({"model": {"type": "WordLevel", "vocab": vocab, "unk_token": "?"}});
    load(&[("tokenizer.json", file)])
}
