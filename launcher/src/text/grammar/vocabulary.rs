//! A model's tokens as llguidance needs them: a trie of their bytes, which all its grammars share.

use std::sync::Arc;

use crynux_protocol::job::Token;
use llguidance::ParserFactory;
use llguidance::api::ParserLimits;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use super::GrammarError;
use crate::text::prompt::{DecoderKind, Tokenizer, byte_level_char_to_byte, fallback_byte};

/// Starts the name of a token that has no text. It is never part of UTF-8.
const MARKER: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
/// The trie cannot hold a longer token.
const MAX_TOKEN_BYTES: usize = 1024;
// llguidance's defaults for these are too low to choose among 500 optional properties.
const MAX_ITEMS_IN_ROW: usize = 10_000;
const STEP_MAX_ITEMS: usize = 1_000_000;
const STEP_LEXER_FUEL: u64 = 1_000_000;

pub struct GrammarVocabulary(pub(super) ParserFactory);

impl GrammarVocabulary {
    /// `vocab` is the number of the model's logits, which may differ from the tokenizer's size.
    pub fn new(
        tokenizer: &Tokenizer,
        vocab: usize,
        eos_tokens: &[Token],
    ) -> Result<Self, GrammarError> {
        if tokenizer.decoder_kind() == DecoderKind::Other {
            let why = "its tokenizer is neither byte-level nor SentencePiece";
            return Err(GrammarError::Model(why.into()));
        }
        let eos_tokens =
            Vec::from_iter(eos_tokens.iter().copied().filter(|&it| (it as usize) < vocab));
        let Some(&first_eos) = eos_tokens.first() else {
            return Err(GrammarError::Model("it has no EOS token to end them with".into()));
        };
        let entry = |token| {
            let text = text_of(tokenizer, token).filter(|_| !eos_tokens.contains(&token));
            let name = || Some([&[MARKER], tokenizer.id_to_token(token)?.as_bytes()].concat());
            let usable = match text {
                Some(text) => Some(text).filter(|text| !text.contains(&MARKER)),
                None => name().filter(|name| name.len() > 1),
            };
            usable.filter(|bytes| bytes.len() <= MAX_TOKEN_BYTES).unwrap_or_default()
        };
        let entries = Vec::from_iter((0..vocab as Token).map(entry));
        let trie = TokTrie::from(&TokRxInfo::new(vocab as u32, first_eos), &entries);
        // This kind forces no tokenization on text that the grammar fixes, so the model picks its own.
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&eos_tokens)));
        let mut factory = ParserFactory::new_simple(&tokens)
            .map_err(|error| GrammarError::Model(error.to_string()))?;
        // The limits count work and not time, so a grammar fails on every machine or on none.
        *factory.quiet().limits_mut() = ParserLimits {
            max_items_in_row: MAX_ITEMS_IN_ROW,
            step_max_items: STEP_MAX_ITEMS,
            step_lexer_fuel: STEP_LEXER_FUEL,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(Self(factory))
    }
}

/// The bytes that a token adds to a reply, unless the detokenizer skips it.
fn text_of(tokenizer: &Tokenizer, token: Token) -> Option<Vec<u8>> {
    let piece = tokenizer.non_special_piece(token)?;
    Some(if tokenizer.decoder_kind() == DecoderKind::ByteLevel {
        let bytes: Option<Vec<u8>> = piece.chars().map(byte_level_char_to_byte).collect();
        bytes.unwrap_or_else(|| piece.into_bytes())
    } else {
        fallback_byte(&piece).map_or_else(|| piece.replace('▁', " ").into(), |byte| vec![byte])
    })
}
