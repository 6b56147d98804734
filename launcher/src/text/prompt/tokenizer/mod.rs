//! A model's tokenizer files, read as they are saved or as transformers' `AutoTokenizer` reads them.

mod build;
mod class;
mod config;
mod files;
#[cfg(test)]
pub(crate) mod fixtures;
mod gguf;
mod loaded;
mod stages;
#[cfg(test)]
mod tests;
mod token_bytes;

pub use class::TokenizerMode;
pub use files::{TokenizerError, read_json};
pub use loaded::{DecoderKind, Encoded, Tokenizer};
pub use token_bytes::{TokenByteDecoder, byte_level_char_to_byte, fallback_byte};
