//! A model's tokenizer files, read as they are saved or as transformers' `AutoTokenizer` reads them.

mod build;
mod class;
mod files;
#[cfg(test)]
pub(crate) mod fixtures;
mod loaded;
mod settings;
mod speller;
#[cfg(test)]
mod tests;

pub use class::Trust;
pub use files::{TokenizerError, read_json};
pub use loaded::{Encoded, Spelling, Tokenizer};
pub use speller::{Speller, fallback_byte, spelled_byte};
