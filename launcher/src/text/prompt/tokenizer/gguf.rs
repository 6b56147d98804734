//! Builds, from a GGUF file's vocabulary, the tokenizer that the model's `tokenizer.json` holds.

use crynux_protocol::job::Token;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, Result, Tokenizer};

use super::stages::{self, QWEN2_PATTERN, QWEN35_PATTERN, Stages, TEKKEN_PATTERN, replace};
use crate::models::gguf::{PreTokenizer, TokenKind, TokenizerModel, Vocabulary};

const CL100K_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const O200K_PATTERN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// No SentencePiece model merges a piece this long, and the search for its merges is quadratic.
const MAX_PIECE_BYTES: usize = 128;
/// Phi-3's special tokens that leave the whitespace after them.
const UNSTRIPPED: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

pub fn build(vocabulary: &Vocabulary) -> Result<Tokenizer> {
    let Vocabulary { model, tokens, named, adds_bos, .. } = vocabulary;
    // Added tokens are in it too, which is how they keep their ids. Of two equal tokens, the first
    // counts.
    let used = tokens.iter().enumerate().rev().filter(|(_, (_, kind))| *kind != TokenKind::Unused);
    let vocab: Vocab = used.map(|(id, (text, _))| (text.clone(), id as Token)).collect();
    let text_of = |role| named.get(role).map(|&id| tokens[id as usize].0.clone());
    let of_pieces = |vocab, merges| {
        let bpe = BPE::builder().vocab_and_merges(vocab, merges).byte_fallback(true);
        text_of("unk_token").into_iter().fold(bpe, |bpe, it| bpe.unk_token(it).fuse_unk(true))
    };

    let (bpe, own_stages, strips) = match model {
        TokenizerModel::ByteLevel { pre_tokenizer, merges } => {
            let merges = listed_merges(merges, &vocab)?;
            let bpe = BPE::builder().vocab_and_merges(vocab, merges);
            (
                bpe.ignore_merges(pre_tokenizer.takes_whole_words()),
                byte_level(*pre_tokenizer),
                false,
            )
        }
        TokenizerModel::ListedPieces { merges } => {
            let merges = listed_merges(merges, &vocab)?;
            (of_pieces(vocab, merges), sentencepiece(false, false), false)
        }
        TokenizerModel::SentencePiece {
            scores,
            adds_space,
            adds_space_once,
            strips_after_markers,
        } => {
            let merges = implied_merges(tokens, scores, &vocab);
            let bpe = of_pieces(vocab, merges);
            (bpe, sentencepiece(*adds_space, *adds_space_once), *strips_after_markers)
        }
    };
    let mut tokenizer = Tokenizer::new(bpe.build()?);
    stages::install(&mut tokenizer, own_stages)?;

    let added = |(text, kind): &(String, TokenKind)| {
        let token = AddedToken::from(text, *kind == TokenKind::Special).normalized(false);
        token.rstrip(strips && !UNSTRIPPED.contains(&text.as_str()))
    };
    let whole = tokens.iter().filter(|it| matches!(it.1, TokenKind::Special | TokenKind::Added));
    tokenizer.add_tokens(&Vec::from_iter(whole.map(added)));
    if let Some((&id, text)) = named.get("bos_token").zip(text_of("bos_token"))
        && *adds_bos
    {
        let bos = SpecialToken::new("bos".into(), vec![id], vec![text])?;
        let mut template = TemplateProcessing::builder();
        template.try_single("bos $A")?.special_tokens(vec![bos]);
        tokenizer.with_post_processor(Some(template.build()?));
    }
    Ok(tokenizer)
}

fn listed_merges(merges: &[String], vocab: &Vocab) -> Result<Merges> {
    let parse = |(index, merge): (usize, &String)| match merge.split_once(' ') {
        Some((left, right)) if vocab.contains_key(&[left, right].concat()) => {
            Ok((left.into(), right.into()))
        }
        _ => Err(format!("its merge number {index} does not give a token").into()),
    };
    merges.iter().enumerate().map(parse).collect()
}

/// SentencePiece joins any two pieces that make a third, starting with the best score.
fn implied_merges(tokens: &[(String, TokenKind)], scores: &[f32], vocab: &Vocab) -> Merges {
    let mut ranked = Vec::new();
    for (id, (text, kind)) in tokens.iter().enumerate() {
        if *kind == TokenKind::Normal && text.len() <= MAX_PIECE_BYTES {
            ranked.extend(text.char_indices().skip(1).filter_map(|(at, _)| {
                Some(((id, *vocab.get(&text[..at])?, *vocab.get(&text[at..])?), text.split_at(at)))
            }));
        }
    }
    ranked.sort_by(|(a, _), (b, _)| scores[b.0].total_cmp(&scores[a.0]).then(a.cmp(b)));
    ranked.into_iter().map(|(_, (left, right))| (left.into(), right.into())).collect()
}

fn byte_level(pre_tokenizer: PreTokenizer) -> Stages {
    let bytes = || stages::byte_level(false, true);
    let sequence = |steps: Value| json!({"type": "Sequence", "pretokenizers": steps});
    let words = match pre_tokenizer {
        PreTokenizer::Gpt2 => sequence(json!([bytes()])),
        PreTokenizer::SmolLm => {
            sequence(json!([{"type": "Digits", "individual_digits": true}, bytes()]))
        }
        PreTokenizer::Llama3 | PreTokenizer::Cl100k | PreTokenizer::Glm4 => {
            stages::words_as_bytes(CL100K_PATTERN, false)
        }
        PreTokenizer::O200k => stages::words_as_bytes(O200K_PATTERN, false),
        PreTokenizer::Tekken => stages::words_as_bytes(TEKKEN_PATTERN, false),
        PreTokenizer::Qwen2 => return stages::qwen(QWEN2_PATTERN, false),
        PreTokenizer::Qwen35 => return stages::qwen(QWEN35_PATTERN, false),
    };
    [Value::Null, words, bytes()]
}

fn sentencepiece(adds_space: bool, adds_space_once: bool) -> Stages {
    let decoder = stages::sentencepiece_decoder(adds_space);
    if !adds_space {
        [replace(" ", "▁"), Value::Null, decoder]
    } else if adds_space_once {
        [Value::Null, stages::metaspace("first"), decoder]
    } else {
        let steps = json!([{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]);
        [json!({"type": "Sequence", "normalizers": steps}), Value::Null, decoder]
    }
}
