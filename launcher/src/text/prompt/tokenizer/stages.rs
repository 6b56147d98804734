//! The stages around a tokenizer's model, described as `tokenizer.json` describes them.

use serde_json::{Value, json};
use tokenizers::{DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Result, Tokenizer};

/// The pre-tokenizer regex of `Qwen2Tokenizer`, which overrides the file's.
pub const QWEN2_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// `Qwen3_5Tokenizer` keeps combining marks in their word.
pub const QWEN35_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Of Mistral's tokenizers from Nemo on.
pub const TEKKEN_PATTERN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The normaliser, pre-tokenizer and decoder. Each may be null.
pub type Stages = [Value; 3];

pub fn install(tokenizer: &mut Tokenizer, stages: Stages) -> Result<()> {
    // Some of the library's readers borrow their strings, so they need text.
    let [normalizer, words, decoder] = stages.map(|stage| stage.to_string());
    tokenizer.with_normalizer(serde_json::from_str::<Option<NormalizerWrapper>>(&normalizer)?);
    tokenizer.with_pre_tokenizer(serde_json::from_str::<Option<PreTokenizerWrapper>>(&words)?);
    tokenizer.with_decoder(serde_json::from_str::<Option<DecoderWrapper>>(&decoder)?);
    Ok(())
}

pub fn byte_level(prefix_space: bool, use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": true, "use_regex": use_regex})
}

/// Cuts text into the words that `pattern` matches, and those into bytes.
pub fn words_as_bytes(pattern: &str, prefix_space: bool) -> Value {
    let words = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    json!({"type": "Sequence", "pretokenizers": [words, byte_level(prefix_space, false)]})
}

/// Corrects a Mistral tokenizer that was converted with another model's regex, as transformers'
/// `fix_mistral_regex` does. False if it has no regex in the usual place.
pub fn fix_mistral_regex(tokenizer: &mut Tokenizer) -> Result<bool> {
    let mut saved = serde_json::to_value(tokenizer.get_pre_tokenizer())?;
    let Some(first) = saved.pointer_mut("/pretokenizers/0") else { return Ok(false) };
    *first = words_as_bytes(TEKKEN_PATTERN, false)["pretokenizers"][0].take();
    let fixed: PreTokenizerWrapper = serde_json::from_str(&saved.to_string())?;
    tokenizer.with_pre_tokenizer(Some(fixed));
    Ok(true)
}

pub fn qwen(pattern: &str, prefix_space: bool) -> Stages {
    [json!({"type": "NFC"}), words_as_bytes(pattern, prefix_space), byte_level(prefix_space, true)]
}

pub fn replace(from: &str, to: &str) -> Value {
    json!({"type": "Replace", "pattern": {"String": from}, "content": to})
}

pub fn metaspace(prepend_scheme: &str) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": false})
}

pub fn sentencepiece_decoder(prefix_space: bool) -> Value {
    json!({"type": "Sequence", "decoders": [
        replace("▁", " "),
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": u8::from(prefix_space), "stop": 0},
    ]})
}
