//! Builds the tokenizer that a transformers class makes from `tokenizer.json`.

use std::collections::HashSet;
use std::fmt;

use crynux_protocol::job::Token;
use serde::Deserialize;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{
    AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, Result, Tokenizer,
};

use super::class::TokenizerClass;
use super::config::TokenizerConfig;

/// The pre-tokenizer regex of `Qwen2Tokenizer`, which overrides the file's.
pub const QWEN2_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// `Qwen3_5Tokenizer` keeps combining marks in their word.
pub const QWEN35_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Deserialize)]
struct Saved<Model> {
    model: Model,
    #[serde(default)]
    added_tokens: Vec<SavedToken>,
    #[serde(default)]
    padding: Value,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    post_processor: Option<PostProcessorWrapper>,
    decoder: Option<DecoderWrapper>,
}

#[derive(Deserialize)]
struct SavedToken {
    id: Token,
    #[serde(flatten)]
    token: AddedToken,
}

/// A BPE model, read in one pass. The library's own reader buffers the vocabulary and merges
/// several times.
#[derive(Deserialize)]
struct SavedBpe {
    vocab: Vocab,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

pub fn build(json: &str, settings: &mut TokenizerConfig) -> Result<Tokenizer> {
    let class = settings.class;
    match serde_json::from_str::<Saved<SavedBpe>>(json) {
        Ok(saved) => assemble(saved, settings, |model| Ok(model.build(class)?.into())),
        Err(_) if class == TokenizerClass::AsSaved => {
            assemble(serde_json::from_str(json)?, settings, Ok)
        }
        Err(error) => Err(error.into()),
    }
}

fn assemble<Model>(
    saved: Saved<Model>,
    settings: &mut TokenizerConfig,
    build_model: impl FnOnce(Model) -> Result<ModelWrapper>,
) -> Result<Tokenizer> {
    let mut tokenizer = Tokenizer::new(build_model(saved.model)?);
    tokenizer.with_post_processor(saved.post_processor);
    if let Some([normalizer, pre_tokenizer, decoder]) = class_stages(settings) {
        // Some of the library's readers borrow their strings, so they need text.
        tokenizer.with_normalizer(serde_json::from_str::<Option<NormalizerWrapper>>(
            &normalizer.to_string(),
        )?);
        tokenizer.with_pre_tokenizer(Some(serde_json::from_str::<PreTokenizerWrapper>(
            &pre_tokenizer.to_string(),
        )?));
        tokenizer.with_decoder(Some(serde_json::from_str::<DecoderWrapper>(&decoder.to_string())?));
    } else {
        tokenizer.with_normalizer(saved.normalizer);
        tokenizer.with_pre_tokenizer(saved.pre_tokenizer);
        tokenizer.with_decoder(saved.decoder);
        let tokens: Vec<_> = saved.added_tokens.iter().map(|saved| saved.token.clone()).collect();
        tokenizer.add_tokens(&tokens);
    }
    if settings.is_legacy {
        settings.added.extend(saved.added_tokens.into_iter().map(|saved| (saved.id, saved.token)));
    }
    if let Some(token) = saved.padding["pad_token"].as_str() {
        settings.default_pad_token(token);
    }
    settings.apply_fallback_tokens(|token| tokenizer.token_to_id(token).is_some());
    add_tokens(&mut tokenizer, settings);
    tokenizer.set_encode_special_tokens(settings.flag("split_special_tokens") == Some(true));
    Ok(tokenizer)
}

/// The normaliser, pre-tokenizer and decoder that a class puts in place of the saved ones.
fn class_stages(settings: &TokenizerConfig) -> Option<[Value; 3]> {
    let prefix_space =
        settings.flag("add_prefix_space").unwrap_or(settings.class == TokenizerClass::Llama);
    let byte_level = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": true, "use_regex": use_regex});
    Some(match settings.class {
        TokenizerClass::AsSaved => return None,
        TokenizerClass::Gpt2 => [Value::Null, byte_level(true), byte_level(true)],
        TokenizerClass::Qwen2 | TokenizerClass::Qwen35 => {
            let pattern = if settings.class == TokenizerClass::Qwen2 {
                QWEN2_PATTERN
            } else {
                QWEN35_PATTERN
            };
            let words = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
            let stages = json!({"type": "Sequence", "pretokenizers": [words, byte_level(false)]});
            [json!({"type": "NFC"}), stages, byte_level(true)]
        }
        TokenizerClass::Gemma => {
            let replace =
                |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
            let words = json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false});
            let decoders = json!([replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]);
            [replace(" ", "▁"), words, json!({"type": "Sequence", "decoders": decoders})]
        }
        TokenizerClass::Llama => {
            let scheme = match (prefix_space, settings.flag("legacy")) {
                (false, _) => "never",
                (true, Some(true)) => "always",
                (true, _) => "first",
            };
            let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
            let decoders = json!([
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": u8::from(prefix_space), "stop": 0},
            ]);
            [Value::Null, spaces, json!({"type": "Sequence", "decoders": decoders})]
        }
    })
}

/// Adds the listed tokens, then the special ones still unknown. The order decides new ids.
fn add_tokens(tokenizer: &mut Tokenizer, settings: &TokenizerConfig) {
    let named = || settings.named.iter().map(|(_, token)| token);
    let special = || named().chain(&settings.extra);
    let mut tokens: Vec<AddedToken> = settings.added.values().cloned().collect();
    for token in &mut tokens {
        token.special |= named().any(|named| named.content == token.content);
    }
    let saved = tokenizer.get_added_vocabulary().get_vocab().keys().cloned();
    let mut known: HashSet<String> =
        saved.chain(tokens.iter().map(|token| token.content.clone())).collect();
    tokens.extend(special().filter(|token| known.insert(token.content.clone())).cloned());
    tokenizer.add_tokens(&tokens);
    if settings.class == TokenizerClass::Qwen2 {
        let plain: Vec<_> = special().map(|token| AddedToken::from(&token.content, true)).collect();
        tokenizer.add_tokens(&plain);
    }
}

impl SavedBpe {
    fn build(self, class: TokenizerClass) -> Result<BPE> {
        let merges = self.merges.into_iter().map(|Merge(left, right)| (left, right)).collect();
        let mut builder = BPE::builder().vocab_and_merges(self.vocab, merges);
        match class {
            TokenizerClass::Gpt2 | TokenizerClass::Qwen2 | TokenizerClass::Qwen35 => {}
            TokenizerClass::Llama => builder = builder.fuse_unk(true).byte_fallback(true),
            TokenizerClass::Gemma => {
                builder = builder.fuse_unk(true).byte_fallback(true).unk_token("<unk>".into());
            }
            TokenizerClass::AsSaved => {
                builder = builder
                    .fuse_unk(self.fuse_unk == Some(true))
                    .byte_fallback(self.byte_fallback == Some(true))
                    .ignore_merges(self.ignore_merges == Some(true));
                if let Some(token) = self.unk_token {
                    builder = builder.unk_token(token);
                }
                if let Some(prefix) = self.continuing_subword_prefix {
                    builder = builder.continuing_subword_prefix(prefix);
                }
                if let Some(suffix) = self.end_of_word_suffix {
                    builder = builder.end_of_word_suffix(suffix);
                }
            }
        }
        builder.build()
    }
}

/// A BPE merge, saved as `["a", "b"]`, or in older files as `"a b"`.
struct Merge(String, String);

impl<'de> Deserialize<'de> for Merge {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_any(MergeVisitor)
    }
}

struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Merge;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a pair of tokens")
    }

    fn visit_str<E: de::Error>(self, pair: &str) -> std::result::Result<Merge, E> {
        let (left, right) = pair.split_once(' ').ok_or_else(|| E::invalid_length(1, &self))?;
        Ok(Merge(left.into(), right.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> std::result::Result<Merge, A::Error> {
        let mut next =
            |index| pair.next_element()?.ok_or_else(|| de::Error::invalid_length(index, &self));
        Ok(Merge(next(0)?, next(1)?))
    }
}
