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
use super::stages::{self, QWEN2_PATTERN, QWEN35_PATTERN, Stages, byte_level, replace};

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
    if let Some(own) = class_stages(settings) {
        stages::install(&mut tokenizer, own)?;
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
fn class_stages(settings: &TokenizerConfig) -> Option<Stages> {
    let prefix_space =
        settings.flag("add_prefix_space").unwrap_or(settings.class == TokenizerClass::Llama);
    Some(match settings.class {
        TokenizerClass::AsSaved => return None,
        TokenizerClass::Gpt2 => {
            [Value::Null, byte_level(prefix_space, true), byte_level(prefix_space, true)]
        }
        TokenizerClass::Qwen2 => stages::qwen(QWEN2_PATTERN, prefix_space),
        TokenizerClass::Qwen35 => stages::qwen(QWEN35_PATTERN, prefix_space),
        TokenizerClass::Gemma => {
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
            [Value::Null, stages::metaspace(scheme), stages::sentencepiece_decoder(prefix_space)]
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
