//! Reads the config and vocabulary files in a pipeline's folder.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::util::{python_json, text_file};

const MAX_BYTES: u64 = 32 << 20;

pub type Object = Map<String, Value>;

#[derive(Debug, thiserror::Error)]
#[error("cannot use {}: {cause}", path.display())]
pub struct FileError {
    path: PathBuf,
    cause: String,
}

impl FileError {
    pub(super) fn new(path: &Path, cause: impl Display) -> Self {
        Self { path: path.to_owned(), cause: cause.to_string() }
    }
}

pub fn text(path: &Path) -> Result<String, FileError> {
    text_file::read(path, MAX_BYTES).map_err(|error| FileError::new(path, error))
}

pub fn object(path: &Path) -> Result<Object, FileError> {
    python_json::parse(&text(path)?).map_err(|error| FileError::new(path, error))
}

pub fn object_or_empty(path: &Path) -> Result<Object, FileError> {
    if path.exists() { object(path) } else { Ok(Object::new()) }
}
