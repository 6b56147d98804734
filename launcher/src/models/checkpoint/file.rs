//! Opens a model's files, and explains the usual ways in which they are broken.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::util::python_json;
use crate::util::text_file::{self, TextError};

const LFS_POINTER: &[u8] = b"version https://git-lfs";

#[derive(Debug, thiserror::Error)]
pub enum FileProblem {
    #[error("it is missing; download the model again")]
    Missing,
    #[error(
        "it is a link to {}, which does not exist; download the model again, or copy or mount \
         the link's target too",
        .0.display()
    )]
    DanglingLink(PathBuf),
    #[error("it is not a regular file")]
    NotAFile,
    #[error("it is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")]
    LfsPointer,
    #[error("it is truncated, at {actual} of {expected} bytes; delete it and download it again")]
    Truncated { actual: u64, expected: u64 },
    #[error("it is truncated in its header, at {0} bytes; delete it and download it again")]
    TruncatedHeader(u64),
    #[error("it is not a valid safetensors file ({0}); delete it and download it again")]
    Damaged(String),
    #[error("its JSON is broken ({0}); fix it or download it again")]
    Json(serde_json::Error),
    #[error("it names {0:?}, which is outside the model's folder")]
    Escapes(String),
    #[error(transparent)]
    Text(#[from] TextError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn open(path: &Path) -> Result<File, FileProblem> {
    // The type is checked first, since opening a pipe would block.
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_file() => {}
        Ok(_) => return Err(FileProblem::NotAFile),
        Err(error) => {
            return Err(match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
                    fs::read_link(path).map_or(FileProblem::Missing, FileProblem::DanglingLink)
                }
                _ => error.into(),
            });
        }
    }
    let mut file = File::open(path)?;
    let mut start = Vec::new();
    file.by_ref().take(LFS_POINTER.len() as u64).read_to_end(&mut start)?;
    if start == LFS_POINTER {
        return Err(FileProblem::LfsPointer);
    }
    file.rewind()?;
    Ok(file)
}

/// The names in a folder, except those that are not UTF-8.
pub fn file_names(folder: &Path) -> io::Result<BTreeSet<String>> {
    let entries = fs::read_dir(folder)?;
    Ok(entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect())
}

pub fn read_json<T: DeserializeOwned>(path: &Path, limit: u64) -> Result<T, FileProblem> {
    open(path)?;
    python_json::parse(&text_file::read(path, limit)?).map_err(FileProblem::Json)
}
