//! Stop strings, as transformers' `StopStringCriteria` finds them.
//!
//! A row stops at the token that completes a string. The string may begin in the prompt and end
//! inside that token, and special tokens count with their names.

use crynux_protocol::job::Token;

use crate::text::prompt::TokenByteDecoder;

/// The matching state of one row. A clone continues from the same position.
#[derive(Clone, Debug)]
pub struct StopStringCriteria {
    strings: Vec<String>,
    byte_decoder: TokenByteDecoder,
    /// The row's latest bytes, as many as the longest string has.
    tail: Vec<u8>,
    longest: usize,
}

impl StopStringCriteria {
    pub fn after(prompt: &[Token], strings: Vec<String>, byte_decoder: TokenByteDecoder) -> Self {
        let longest = strings.iter().map(String::len).max().unwrap_or(0);
        let recent = &prompt[prompt.len().saturating_sub(longest)..];
        let tail = recent.iter().flat_map(|&token| byte_decoder.bytes(token)).collect();
        Self { strings, byte_decoder, tail, longest }
    }

    /// Whether the row's next token completes a string.
    pub fn stops_at(&mut self, token: Token) -> bool {
        self.tail.drain(..self.tail.len().saturating_sub(self.longest));
        self.byte_decoder.bytes(token).into_iter().any(|byte| {
            self.tail.push(byte);
            self.strings.iter().any(|string| self.tail.ends_with(string.as_bytes()))
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::text::prompt::Tokenizer;
    use crate::text::prompt::fixtures::{self, SPACED_A, bytes};

    fn stop(tokenizer: &Tokenizer, prompt: &str, string: &str, row: &[Token]) -> Option<usize> {
        let mut stops = StopStringCriteria::after(
            &bytes(prompt),
            vec![string.into()],
            tokenizer.byte_decoder(),
        );
        row.iter().position(|&token| stops.stops_at(token))
    }

    #[test]
    fn a_string_may_span_tokens_and_begin_in_the_prompt() {
        let tokenizer = fixtures::byte_level(json!({}));
        assert_eq!(stop(&tokenizer, "", "é!", &bytes("aé?é!é!")), Some(6));
        assert_eq!(stop(&tokenizer, "xab", "abc", &bytes("cd")), Some(0));
        assert_eq!(stop(&tokenizer, "abc", "abc", &bytes("de")), None);
    }

    #[test]
    fn a_string_may_end_inside_a_token() {
        let tokenizer = fixtures::sentencepiece(json!({}));
        assert_eq!(stop(&tokenizer, "", "é ", &[SPACED_A, 0xc3, 0xa9, SPACED_A]), Some(3));
    }
}
