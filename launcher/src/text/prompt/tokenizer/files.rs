//! Reads a tokenizer's files, and defines its errors.

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::util::python_json;
use crate::util::text_file::{self, TextError};

/// The largest tokenizers in use are about 35 MB.
const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum TokenizerError {
    #[error("{} is missing; save the model's tokenizer with a current transformers to get one", .0.display())]
    Missing(PathBuf),
    #[error("{} has only Mistral's tekken.json; use a copy of the model with a tokenizer.json, or a GGUF file", .0.display())]
    OnlyTekken(PathBuf),
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: String },
    #[error("the model's tokenizer needs {0}, which is not supported")]
    Unsupported(String),
    #[error("the prompt has over {0} tokens, which is past the context")]
    TooLong(usize),
    #[error("the tokenizer cannot {0} this text")]
    Failed(&'static str),
}

pub fn unreadable(path: &Path, cause: impl Display) -> TokenizerError {
    TokenizerError::Unreadable { path: path.into(), cause: cause.to_string() }
}

pub fn read_text(path: &Path) -> Result<Option<String>, TokenizerError> {
    match text_file::read(path, MAX_FILE_BYTES) {
        Ok(text) if text.starts_with("version https://git-lfs") => {
            Err(unreadable(path, "it is a Git LFS pointer; run `git lfs pull`"))
        }
        Ok(text) => Ok(Some(text)),
        // A dangling link is a damaged download: going on without the file would change the prompt.
        Err(TextError::Io(error)) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => {
            Ok(None)
        }
        Err(error) => Err(unreadable(path, error)),
    }
}

/// Returns the default if the file is missing.
pub fn read_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T, TokenizerError> {
    let Some(text) = read_text(path)? else { return Ok(T::default()) };
    python_json::parse(&text).map_err(|error| unreadable(path, error))
}
