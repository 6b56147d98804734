//! Text files as people save them: UTF-8 with or without a byte-order mark, or UTF-16 with one.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

use crate::util::units::Bytes;

#[derive(Debug, thiserror::Error)]
pub enum TextError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is over the limit of {0}")]
    TooLarge(Bytes),
    #[error("it is not UTF-8 or UTF-16 text; save it as UTF-8")]
    Encoding,
}

/// Reads a file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> Result<String, TextError> {
    read_from(File::open(path)?, limit)
}

/// Like [`read`], with `-` for standard input.
pub fn read_argument(path: &Path, limit: u64) -> Result<String, TextError> {
    if path == Path::new("-") { read_from(io::stdin(), limit) } else { read(path, limit) }
}

/// A byte-order mark, which [`read`] drops and Python does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bom {
    Utf8,
    Utf16,
}

/// Returns `None` for a file that has no byte-order mark, or cannot be read.
pub fn bom(path: &Path) -> Option<Bom> {
    let mut start = [0; 3];
    File::open(path).ok()?.read_exact(&mut start).ok()?;
    let (encoding, _) = Encoding::for_bom(&start)?;
    Some(if encoding == UTF_8 { Bom::Utf8 } else { Bom::Utf16 })
}

fn read_from(source: impl Read, limit: u64) -> Result<String, TextError> {
    let mut bytes = Vec::new();
    if source.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(TextError::TooLarge(Bytes(limit)));
    }
    decode(bytes)
}

pub fn decode(bytes: Vec<u8>) -> Result<String, TextError> {
    let text = match Encoding::for_bom(&bytes) {
        Some((encoding, bom_len)) => encoding
            .decode_without_bom_handling_and_without_replacement(&bytes[bom_len..])
            .map(Cow::into_owned),
        None => String::from_utf8(bytes).ok(),
    };
    text.ok_or(TextError::Encoding)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bom_chooses_the_encoding_and_is_dropped() {
        let marked = "\u{feff}é🚀";
        let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [marked.as_bytes(), "é🚀".as_bytes(), &little, &big] {
            assert_eq!(read_from(bytes, 100).unwrap(), "é🚀");
        }
    }

    #[test]
    fn other_encodings_and_endless_input_are_refused() {
        assert!(matches!(read_from(&b"caf\xe9"[..], 100), Err(TextError::Encoding)));
        for broken_utf16 in [&b"\xff\xfea\0b"[..], b"\xff\xfe\0\xd8a\0"] {
            assert!(matches!(read_from(broken_utf16, 100), Err(TextError::Encoding)));
        }
        assert!(matches!(read_from(io::repeat(b' '), 100), Err(TextError::TooLarge(_))));
    }
}
