//! Turns a conversation into tokens as transformers does: chat templates and tokenizers.

mod chat;
mod json;
mod length;
pub mod python;
mod template;
mod tokenizer;

pub use chat::{ChatError, ChatTemplates, TemplateInput};
pub use json::{Entries, Json};
pub use length::{TextTooLong, check_text_length};
pub use template::{ChatTemplate, MAX_PROMPT_BYTES, TemplateError};
#[cfg(test)]
pub(crate) use tokenizer::fixtures;
pub(crate) use tokenizer::read_json;
pub use tokenizer::{
    DecoderKind, Encoded, TokenByteDecoder, Tokenizer, TokenizerError, TokenizerMode,
    byte_level_char_to_byte, fallback_byte,
};

/// A JSON object, with its keys in their written order.
pub type JsonObject = serde_json::Map<String, serde_json::Value>;
