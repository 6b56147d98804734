//! GGUF files: what their headers describe, and where their tensors lie.

mod architectures;
mod config;
mod error;
pub mod file_names;
mod header;
mod locate;
mod model;
mod parts;
mod rope;
mod source;
mod tensor_names;
mod vocabulary;

pub use error::GgufError;
pub use model::{GgufHead, GgufModel};
pub use source::Source;
pub(super) use source::is_gguf_file;
pub use vocabulary::{PreTokenizer, TokenKind, TokenizerModel, Vocabulary};
