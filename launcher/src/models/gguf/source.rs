//! The bytes of one GGUF file, on disk or on the hub.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::file_names;
use super::header::MAGIC;
use crate::models::FileProblem;
use crate::models::checkpoint::open_file;

pub trait Source {
    /// For messages.
    fn path(&self) -> &Path;
    fn size(&self) -> u64;
    /// Fills `bytes`, which end within the file.
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
}

pub(super) struct LocalFile {
    path: PathBuf,
    file: File,
    size: u64,
}

impl LocalFile {
    pub fn open(path: &Path) -> Result<Self, FileProblem> {
        let file = open_file(path)?;
        Ok(Self { path: path.into(), size: file.metadata()?.len(), file })
    }
}

impl Source for LocalFile {
    fn path(&self) -> &Path {
        &self.path
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, offset)
    }
}

/// Goes by the name, or else by the contents, since Ollama names its files for their checksums.
pub fn is_gguf_file(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    file_names::is_gguf(&path.to_string_lossy())
        || LocalFile::open(path).is_ok_and(|it| it.read_at(0, &mut start).is_ok() && start == MAGIC)
}

/// Reads a file from its start. A header with a vocabulary takes a few reads, and one without
/// takes one short read.
pub(super) fn reader(source: &dyn Source) -> impl Read {
    BufReader::with_capacity(4 << 20, Cursor { source, position: 0 })
}

struct Cursor<'a> {
    source: &'a dyn Source,
    position: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let wanted = (4 * self.position).max(256 << 10).min(self.source.size() - self.position);
        let count = bytes.len().min(wanted as usize);
        if count > 0 {
            self.source.read_at(self.position, &mut bytes[..count])?;
        }
        self.position += count as u64;
        Ok(count)
    }
}
