//! A GGUF file's tokenizer, chat templates and generation settings, checked but not yet built.

use std::collections::BTreeMap;

use crynux_protocol::job::Token;
use serde_json::{Map, Value};

use super::error::Problem;
use super::header::TokenLists;
use crate::models::Unsupported;
use crate::models::fields::Fields;

const MODEL: &str = "tokenizer.ggml.model";
const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";
const TEMPLATE: &str = "tokenizer.chat_template";

/// By llama.cpp's names.
const PRE_TOKENIZERS: [(&str, PreTokenizer); 14] = [
    ("gpt-2", PreTokenizer::Gpt2),
    ("smollm", PreTokenizer::SmolLm),
    ("llama-bpe", PreTokenizer::Llama3),
    ("llama3", PreTokenizer::Llama3),
    ("llama-v3", PreTokenizer::Llama3),
    ("smaug-bpe", PreTokenizer::Cl100k),
    ("dbrx", PreTokenizer::Cl100k),
    ("gpt-4o", PreTokenizer::O200k),
    ("glm4", PreTokenizer::Glm4),
    ("tekken", PreTokenizer::Tekken),
    ("pixtral", PreTokenizer::Tekken),
    ("qwen2", PreTokenizer::Qwen2),
    ("deepseek-r1-qwen", PreTokenizer::Qwen2),
    ("qwen35", PreTokenizer::Qwen35),
];
/// A special token's role in a chat template, and in the file's keys.
const ROLES: [(&str, &str); 4] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
];
/// A file keeps only one of a model's EOS tokens, so as in llama.cpp the others are known by name.
const END_TOKENS: [&str; 12] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
];
/// Some converters type these and the end tokens as ordinary text, which would then never match.
const START_TOKENS: [&str; 3] = ["<|im_start|>", "<start_of_turn>", "<bos>"];

pub struct Vocabulary {
    pub model: TokenizerModel,
    /// By id.
    pub tokens: Vec<(String, TokenKind)>,
    /// The tokens that a chat template knows by role, such as `bos_token`.
    pub named: BTreeMap<&'static str, Token>,
    pub adds_bos: bool,
    /// By name. The usual one is `default`.
    pub templates: BTreeMap<String, String>,
    /// As in `generation_config.json`.
    pub generation_config: Map<String, Value>,
}

pub enum TokenizerModel {
    ByteLevel {
        pre_tokenizer: PreTokenizer,
        /// Two tokens each, with a space between them.
        merges: Vec<String>,
    },
    /// SentencePiece's tokens with a list of merges, as Gemma 4 has.
    ListedPieces { merges: Vec<String> },
    SentencePiece {
        /// One for each token. Those of higher scores are merged first.
        scores: Vec<f32>,
        adds_space: bool,
        /// Whether only the start of the text gets that space, or also text after a special token.
        adds_space_once: bool,
        /// Whether the tokens that mark a turn take the whitespace after them, as Phi-3's do.
        strips_after_markers: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PreTokenizer {
    Gpt2,
    SmolLm,
    Llama3,
    Cl100k,
    O200k,
    Glm4,
    Tekken,
    Qwen2,
    Qwen35,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    Normal,
    /// Matched whole, and left out of decoded text.
    Special,
    /// Matched whole.
    Added,
    /// Pads the vocabulary to the embedding's size.
    Unused,
}

impl Vocabulary {
    pub(super) fn new(metadata: &Map<String, Value>, lists: TokenLists) -> Result<Self, Problem> {
        let (fields, TokenLists { tokens, merges, scores, types }) = (Fields(metadata), lists);
        let model = tokenizer_model(fields, merges, scores)?;
        let scores = match &model {
            TokenizerModel::SentencePiece { scores, .. } => scores.len(),
            _ => tokens.len(),
        };
        if tokens.is_empty() || [types.len(), scores] != [tokens.len(); 2] {
            let problem = "its tokens, their types or their scores are missing or differ in number";
            return Err(Problem::Damaged(problem.into()));
        }
        let with_kind = |(text, ggml_type): (String, i64)| {
            let kind = token_kind(&text, ggml_type);
            (text, kind)
        };
        let tokens = Vec::from_iter(tokens.into_iter().zip(types).map(with_kind));

        let id_of = |role: &str| {
            let id = fields.get(&format!("tokenizer.ggml.{role}_token_id"))?.as_u64()?;
            // Some files say -1 for a token that they lack.
            (id < tokens.len() as u64).then_some(id as Token)
        };
        let mut end_tokens = Vec::from_iter(["eos", "eot", "eom"].into_iter().filter_map(id_of));
        for (id, (text, _)) in (0..).zip(&tokens) {
            if END_TOKENS.contains(&text.as_str()) {
                end_tokens.extend(Some(id).filter(|id| !end_tokens.contains(id)));
            }
        }
        // In gpt-oss's format `<|end|>` only ends one of a turn's messages.
        let is_named = |id: &Token, name| tokens[*id as usize].0 == name;
        if end_tokens.iter().any(|id| is_named(id, "<|return|>")) {
            end_tokens.retain(|id| !is_named(id, "<|end|>"));
        }
        let mut generation_config = sampling_defaults(fields)?;
        generation_config.insert("eos_token_id".into(), end_tokens.into());

        let adds_bos = |usually| fields.flag("tokenizer.ggml.add_bos_token", usually);
        let adds_bos = match model {
            TokenizerModel::ByteLevel { pre_tokenizer, .. } => {
                adds_bos(matches!(pre_tokenizer, PreTokenizer::Llama3 | PreTokenizer::Tekken))?
            }
            TokenizerModel::SentencePiece { .. } => adds_bos(true)?,
            // Gemma 4 needs it, and its first files say otherwise.
            TokenizerModel::ListedPieces { .. } => true,
        };
        Ok(Self {
            named: ROLES.iter().filter_map(|&(role, key)| Some((role, id_of(key)?))).collect(),
            adds_bos,
            templates: templates(fields),
            model,
            tokens,
            generation_config,
        })
    }
}

impl PreTokenizer {
    /// Whether a word that is in the vocabulary is one token, even if no merges lead to it.
    pub fn takes_whole_words(self) -> bool {
        matches!(self, Self::Llama3 | Self::Tekken | Self::Glm4)
    }
}

fn tokenizer_model(
    fields: Fields,
    merges: Vec<String>,
    scores: Vec<f32>,
) -> Result<TokenizerModel, Unsupported> {
    let architecture = fields.text("general.architecture", None)?;
    match fields.optional_text(MODEL)? {
        Some("gpt2") => {
            let name = fields.optional_text(PRE_TOKENIZER)?;
            let name = name.or((architecture == "gpt2").then_some("gpt-2"));
            let known = PRE_TOKENIZERS.iter().find(|(known, _)| Some(*known) == name);
            let &(_, pre_tokenizer) = known.ok_or_else(|| {
                let names = PRE_TOKENIZERS.map(|(name, _)| name).join(", ");
                fields.unsupported(PRE_TOKENIZER, format!("the pre-tokenizers are {names}"))
            })?;
            Ok(TokenizerModel::ByteLevel { pre_tokenizer, merges })
        }
        Some("llama") => {
            let scheme = fields.optional_text("tokenizer.ggml.metaspace.prepend_scheme")?;
            Ok(TokenizerModel::SentencePiece {
                scores,
                adds_space: fields.flag("tokenizer.ggml.add_space_prefix", true)?
                    && scheme != Some("never"),
                adds_space_once: scheme == Some("first"),
                strips_after_markers: architecture == "phi3",
            })
        }
        Some("gemma4") => Ok(TokenizerModel::ListedPieces { merges }),
        _ => Err(fields.unsupported(MODEL, "the tokenizers are gpt2, llama and gemma4")),
    }
}

fn token_kind(text: &str, ggml_type: i64) -> TokenKind {
    match ggml_type {
        2 | 3 => TokenKind::Special,
        4 => TokenKind::Added,
        5 => TokenKind::Unused,
        _ if START_TOKENS.contains(&text) || END_TOKENS.contains(&text) => TokenKind::Special,
        _ => TokenKind::Normal,
    }
}

fn templates(fields: Fields) -> BTreeMap<String, String> {
    let template = |(key, source): (&String, &Value)| {
        let name = match key.strip_prefix(TEMPLATE)? {
            "" => "default",
            suffix => suffix.strip_prefix('.')?,
        };
        Some((name.into(), source.as_str()?.into()))
    };
    fields.0.iter().filter_map(template).collect()
}

/// The file does not say whether to sample, so it does if it says how.
fn sampling_defaults(fields: Fields) -> Result<Map<String, Value>, Unsupported> {
    let mut config = Map::new();
    let number = |key: &str| fields.get(&format!("general.sampling.{key}"))?.as_f64();
    for (key, name) in [("temp", "temperature"), ("top_p", "top_p"), ("min_p", "min_p")] {
        config.extend(number(key).map(|value| (name.into(), value.into())));
    }
    if fields.has("general.sampling.top_k") {
        config.insert("top_k".into(), fields.integer("general.sampling.top_k", 0)?.max(0).into());
    }
    if number("temp").is_some_and(|temperature| temperature <= 0.0) {
        config.shift_remove("temperature");
    } else if !config.is_empty() {
        config.insert("do_sample".into(), true.into());
    }
    config.extend(number("penalty_repeat").map(|it| ("repetition_penalty".into(), it.into())));
    Ok(config)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn turn_markers_that_are_typed_as_text_are_still_special() {
        let metadata = json!({
            "general.architecture": "gemma3", MODEL: "llama", "tokenizer.ggml.eos_token_id": 0,
        });
        let lists = TokenLists {
            tokens: ["<eos>", "<b>", "<start_of_turn>", "<end_of_turn>"].map(String::from).into(),
            merges: Vec::new(),
            scores: vec![0.0; 4],
            types: vec![3, 1, 1, 1],
        };
        let vocabulary = Vocabulary::new(metadata.as_object().unwrap(), lists).unwrap();
        let is_special = vocabulary.tokens.iter().map(|(_, kind)| *kind == TokenKind::Special);
        assert_eq!(Vec::from_iter(is_special), [true, false, true, true]);
        assert_eq!(vocabulary.generation_config["eos_token_id"], json!([0, 3]));
    }

    #[test]
    fn the_end_of_a_harmony_message_does_not_end_the_answer() {
        let metadata = json!({
            "general.architecture": "gpt-oss", MODEL: "gpt2", PRE_TOKENIZER: "gpt-4o",
            "tokenizer.ggml.eot_token_id": 0,
        });
        for (last, expected) in [("<|return|>", json!([1, 2])), ("a", json!([0, 1]))] {
            let tokens = ["<|end|>", "<|call|>", last].map(String::from).into();
            let lists = TokenLists { tokens, merges: vec![], scores: vec![], types: vec![3; 3] };
            let vocabulary = Vocabulary::new(metadata.as_object().unwrap(), lists).unwrap();
            assert_eq!(vocabulary.generation_config["eos_token_id"], expected);
        }
    }
}
