//! Stop strings in a row's decoded new text, which has no special tokens and nothing of the prompt.

use std::fmt;
use std::sync::Arc;

use crynux_protocol::job::Token;

use crate::text::prompt::Tokenizer;

/// The stock worker searches this many tokens more than the longest string has bytes, and at least
/// `MIN_WINDOW`. The sizes show in its results, since a window that begins inside a run of
/// byte-fallback tokens decodes the whole run to U+FFFD.
const WINDOW_MARGIN: usize = 8;
const MIN_WINDOW: usize = 32;

/// The matching state of one row. A clone continues from the same position.
#[derive(Clone)]
pub struct DecodedStopStrings {
    strings: Arc<[String]>,
    tokenizer: Tokenizer,
    window: usize,
    /// The row's tokens that have text.
    tokens: Vec<Token>,
}

impl DecodedStopStrings {
    pub fn new(strings: Vec<String>, tokenizer: &Tokenizer) -> Self {
        let longest = strings.iter().map(String::len).max().unwrap_or(0);
        let window = (longest + WINDOW_MARGIN).max(MIN_WINDOW);
        Self { strings: strings.into(), tokenizer: tokenizer.clone(), window, tokens: Vec::new() }
    }

    /// Whether the row's text holds a string after its next token.
    pub fn stops_at(&mut self, token: Token) -> bool {
        if self.tokenizer.non_special_piece(token).is_none() {
            return false;
        }
        self.tokens.push(token);
        // A row that cannot be decoded fails when its result is made.
        let matches =
            |tokens| self.tokenizer.decode(tokens).is_ok_and(|it| self.find(&it).is_some());
        let latest = &self.tokens[self.tokens.len().saturating_sub(self.window)..];
        // The window may begin inside a character, so only the whole text is proof.
        matches(latest) && matches(&self.tokens)
    }

    /// Where the earliest string begins in `text`.
    pub fn find(&self, text: &str) -> Option<usize> {
        self.strings.iter().filter_map(|string| text.find(string)).min()
    }
}

impl fmt::Debug for DecodedStopStrings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("DecodedStopStrings").field("strings", &self.strings).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::text::prompt::fixtures::{self, BOS, SPACED_A, bytes};

    fn stop(tokenizer: &Tokenizer, string: &str, row: &[Token]) -> Option<usize> {
        let mut stops = DecodedStopStrings::new(vec![string.into()], tokenizer);
        row.iter().position(|&token| stops.stops_at(token))
    }

    #[test]
    fn a_string_may_span_any_number_of_special_tokens_but_not_name_one() {
        let tokenizer = fixtures::byte_level(json!({}));
        let row = [bytes("xé"), vec![BOS; 100], bytes("!y")].concat();
        assert_eq!(
            [stop(&tokenizer, "é!", &row), stop(&tokenizer, "<s>", &row)],
            [Some(103), None]
        );
        let long = "ab".repeat(100);
        assert_eq!(stop(&tokenizer, &long, &bytes(&format!("x{long}y"))), Some(200));
    }

    #[test]
    fn only_what_the_whole_text_holds_is_a_match() {
        let cut_character = bytes(&format!("é{}", "a".repeat(40)));
        assert_eq!(stop(&fixtures::byte_level(json!({})), "\u{fffd}a", &cut_character), None);
        // This decoder drops the first space.
        assert_eq!(stop(&fixtures::sentencepiece(json!({})), " a", &[SPACED_A; 3]), Some(1));
    }
}
