//! Decodes a single token to the bytes that it adds to a text.

use std::fmt;
use std::sync::Arc;

use crynux_protocol::job::Token;

/// Decoders treat the start of a text specially, so a token is decoded after this.
const PREFIX: &str = "abcdef";

#[derive(Clone)]
pub struct TokenByteDecoder {
    backend: Arc<tokenizers::Tokenizer>,
    prefix: Vec<Token>,
    has_byte_fallback: bool,
    is_byte_level: bool,
}

/// Leaves the vocabulary out.
impl fmt::Debug for TokenByteDecoder {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("TokenByteDecoder").finish_non_exhaustive()
    }
}

impl TokenByteDecoder {
    pub(super) fn new(backend: Arc<tokenizers::Tokenizer>) -> Self {
        let decoder = serde_json::to_string(&backend.get_decoder()).unwrap_or_default();
        let prefix = backend.encode_fast(PREFIX, false).map(|prefix| prefix.get_ids().to_vec());
        Self {
            has_byte_fallback: decoder.contains(r#""type":"ByteFallback""#),
            is_byte_level: decoder.contains(r#""type":"ByteLevel""#),
            prefix: prefix.unwrap_or_default(),
            backend,
        }
    }

    /// The token's bytes, which may be part of a character. A special token gives its name, and an
    /// unknown one nothing.
    pub fn bytes(&self, token: Token) -> Vec<u8> {
        let Some(piece) = self.backend.id_to_token(token) else { return Vec::new() };
        let raw = if self.has_byte_fallback {
            fallback_byte(&piece).map(|byte| vec![byte])
        } else {
            piece
                .chars()
                .map(byte_level_char_to_byte)
                .collect::<Option<_>>()
                .filter(|_| self.is_byte_level)
        };
        raw.unwrap_or_else(|| {
            let decode = |tokens: &[Token]| self.backend.decode(tokens, false).unwrap_or_default();
            let prefixed = decode(&[&self.prefix[..], &[token]].concat());
            prefixed.strip_prefix(&decode(&self.prefix)).unwrap_or(&piece).into()
        })
    }
}

/// The byte that a character of a byte-level vocabulary stands for. Visible bytes stand for
/// themselves, and the others are numbered from U+0100.
pub fn byte_level_char_to_byte(c: char) -> Option<u8> {
    let byte = match u32::from(c) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    u8::try_from(byte).ok()
}

/// The byte of a byte-fallback token such as `<0x0A>`.
pub fn fallback_byte(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
