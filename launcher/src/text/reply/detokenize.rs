//! Turns generated tokens into text as they come.

use std::mem;

use crynux_protocol::job::Token;

use crate::text::prompt::python::is_space;
use crate::text::prompt::{
    DecoderKind, Tokenizer, TokenizerError, byte_level_char_to_byte, fallback_byte,
};

/// Returns text in parts, each as soon as no later token can change it. Together they are the tokens
/// decoded in one call, with both ends stripped as Python does.
pub struct IncrementalDetokenizer {
    tokenizer: Tokenizer,
    /// Bytes that later ones may still complete, or make invalid.
    bytes: Vec<u8>,
    /// Every token, for a tokenizer whose text is only certain at the end.
    tokens: Vec<Token>,
    /// Spaces that are dropped if nothing follows them.
    pending_spaces: String,
    started: bool,
    is_verbatim: bool,
    /// The special tokens that are not skipped.
    markers: Vec<(Token, &'static str)>,
}

impl IncrementalDetokenizer {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let (bytes, tokens, pending_spaces) = Default::default();
        Self {
            tokenizer: tokenizer.clone(),
            bytes,
            tokens,
            pending_spaces,
            started: false,
            is_verbatim: false,
            markers: Vec::new(),
        }
    }

    /// Keeps the spaces at both ends.
    pub fn verbatim(tokenizer: &Tokenizer) -> Self {
        Self { is_verbatim: true, ..Self::new(tokenizer) }
    }

    /// Gives these as text, even where they are special tokens.
    pub fn keeping(self, markers: impl Iterator<Item = &'static str>) -> Self {
        let special = |marker| Some((self.tokenizer.special_token(marker)?, marker));
        Self { markers: markers.filter_map(special).collect(), ..self }
    }

    /// Returns the text that is now certain, which is often none.
    pub fn push(&mut self, token: Token) -> Result<String, TokenizerError> {
        if let Some(&(_, marker)) = self.markers.iter().find(|marker| marker.0 == token) {
            return Ok(self.flush() + &self.strip(marker));
        }
        let Some(piece) = self.tokenizer.non_special_piece(token) else { return Ok(String::new()) };
        let text = match (self.tokenizer.decoder_kind(), fallback_byte(&piece)) {
            (DecoderKind::ByteLevel, _) => {
                let bytes: Option<Vec<u8>> = piece.chars().map(byte_level_char_to_byte).collect();
                self.bytes.extend(bytes.unwrap_or_else(|| piece.into_bytes()));
                self.take_whole_characters()
            }
            (DecoderKind::SentencePiece, Some(byte)) => {
                self.bytes.push(byte);
                String::new()
            }
            (DecoderKind::SentencePiece, None) => self.take_byte_run() + &piece.replace('▁', " "),
            (DecoderKind::Other, _) => {
                self.tokens.push(token);
                String::new()
            }
        };
        Ok(self.strip(&text))
    }

    /// Returns the bytes that are waiting, so that a special token's text can come after them.
    fn flush(&mut self) -> String {
        let text = match self.tokenizer.decoder_kind() {
            DecoderKind::SentencePiece => self.take_byte_run(),
            _ => String::from_utf8_lossy(&mem::take(&mut self.bytes)).into_owned(),
        };
        self.strip(&text)
    }

    /// Returns the rest of the text.
    pub fn finish(mut self) -> Result<String, TokenizerError> {
        if self.tokenizer.decoder_kind() != DecoderKind::Other {
            return Ok(self.flush());
        }
        let text = self.tokenizer.decode(&self.tokens)?;
        Ok(self.strip(&text))
    }

    fn take_whole_characters(&mut self) -> String {
        let tail = self.bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.bytes.len() - if is_unfinished { tail.len() } else { 0 };
        String::from_utf8_lossy(self.bytes.drain(..whole).as_slice()).into_owned()
    }

    /// One bad byte turns every byte of its run into U+FFFD, so a run waits for its end.
    fn take_byte_run(&mut self) -> String {
        String::from_utf8(mem::take(&mut self.bytes))
            .unwrap_or_else(|broken| "\u{fffd}".repeat(broken.as_bytes().len()))
    }

    fn strip(&mut self, text: &str) -> String {
        if self.is_verbatim {
            return text.into();
        }
        let text = if self.started { text } else { text.trim_start_matches(is_space) };
        let (body, pending_spaces) = text.split_at(text.trim_end_matches(is_space).len());
        if body.is_empty() {
            self.pending_spaces.push_str(pending_spaces);
            return String::new();
        }
        self.started = true;
        mem::replace(&mut self.pending_spaces, pending_spaces.into()) + body
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::text::prompt::fixtures::{self, bytes};

    fn deltas(tokenizer: &Tokenizer, tokens: &[Token]) -> Vec<String> {
        let mut stream = IncrementalDetokenizer::new(tokenizer);
        let mut deltas: Vec<_> = tokens.iter().map(|&token| stream.push(token).unwrap()).collect();
        deltas.push(stream.finish().unwrap());
        deltas
    }

    #[test]
    fn text_comes_as_soon_as_it_is_certain() {
        let mut tokens = bytes(" a é\u{1c}🚀");
        tokens.pop();
        let expected = ["", "a", "", "", " é", "", "", "", "", "\u{1c}\u{fffd}"];
        assert_eq!(deltas(&fixtures::byte_level(json!({})), &tokens), expected);

        let tokens = [fixtures::SPACED_A, 0xc3, 0xa9, fixtures::SPACED_A];
        assert_eq!(deltas(&fixtures::sentencepiece(json!({})), &tokens), ["a", "", "", "é a", ""]);
    }

    #[test]
    fn joined_deltas_equal_the_whole_text() {
        let tokenizers = [
            fixtures::byte_level(json!({})),
            fixtures::sentencepiece(json!({})),
            fixtures::word_level(),
        ];
        let kinds = tokenizers.each_ref().map(Tokenizer::decoder_kind);
        assert_eq!(kinds, [DecoderKind::ByteLevel, DecoderKind::SentencePiece, DecoderKind::Other]);
        let run = prop_oneof![
            (0..256_u32).prop_map(|byte| vec![byte]),
            (0..8_u32).prop_map(|word| vec![word]),
            (256..266_u32).prop_map(|token| vec![token]),
            prop::sample::select(
                &[" ", "\n", "\u{1f}", "\u{3000}", "é", "漢", "🚀", "\u{fffd}"][..]
            )
            .prop_map(bytes),
        ];
        let config =
            ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(1000) };
        proptest!(config, |(runs in prop::collection::vec(run, 0..12))| {
            let tokens = runs.concat();
            for tokenizer in &tokenizers {
                let whole = tokenizer.decode(&tokens).unwrap();
                prop_assert_eq!(deltas(tokenizer, &tokens).concat(), whole.trim_matches(is_space));
            }
        });
    }
}
