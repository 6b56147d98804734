//! Short hashes of files, quick enough to take again for every task.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crynux_protocol::weights::Stamp;
use sha2::{Digest, Sha256};

/// This much covers a library's build id, or the start of a weights file's tensor table.
const HEAD_BYTES: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub struct UnreadableFile {
    path: PathBuf,
    cause: io::Error,
}

impl UnreadableFile {
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self + Copy {
        move |cause| Self { path: path.into(), cause }
    }
}

/// Caches a value that is computed from a file, until that file changes.
pub(crate) struct FileCache<T>(Mutex<BTreeMap<PathBuf, (Stamp, T)>>);

impl<T: Clone> FileCache<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn get(
        &self,
        path: &Path,
        compute: impl FnOnce() -> io::Result<T>,
    ) -> Result<T, UnreadableFile> {
        let stamp = Stamp::from(&fs::metadata(path).map_err(UnreadableFile::at(path))?);
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, value)) = entries.get(path).filter(|(cached, _)| *cached == stamp) {
            return Ok(value.clone());
        }
        let value = compute().map_err(UnreadableFile::at(path))?;
        entries.insert(path.into(), (stamp, value.clone()));
        Ok(value)
    }
}

pub(crate) fn of_contents(path: &Path) -> Result<String, UnreadableFile> {
    static CACHE: FileCache<String> = FileCache::new();
    CACHE.get(path, || hash(File::open(path)?))
}

/// Hashes the size and first bytes of a file that is too large to read whole.
pub(crate) fn of_head(path: &Path) -> Result<String, UnreadableFile> {
    static CACHE: FileCache<String> = FileCache::new();
    CACHE.get(path, || {
        let file = File::open(path)?;
        hash(file.metadata()?.len().to_le_bytes().chain(file.take(HEAD_BYTES)))
    })
}

/// A file in the hub's cache links to a blob named for its checksum. Any other has only the
/// time of its last change, which unlike its date cannot be copied from another file.
pub(crate) fn of_weights(path: &Path) -> Result<String, UnreadableFile> {
    let unreadable = UnreadableFile::at(path);
    let real = path.canonicalize().map_err(unreadable)?;
    let version = if real.parent().is_some_and(|folder| folder.ends_with("blobs")) {
        real.file_name().unwrap_or_default().to_string_lossy().into_owned()
    } else {
        let file = real.metadata().map_err(unreadable)?;
        format!("{}.{}", file.ctime(), file.ctime_nsec())
    };
    Ok(format!("{version} {}", of_head(path)?))
}

/// A digest that is the same for equal files on any machine. A large file in the hub's cache is not
/// read whole, since it is named for its checksum.
pub(crate) fn portable(path: &Path) -> Result<String, UnreadableFile> {
    let real = path.canonicalize().map_err(UnreadableFile::at(path))?;
    let is_blob = real.parent().is_some_and(|folder| folder.ends_with("blobs"));
    let checksum = real.file_name().and_then(|name| name.to_str()).filter(|it| it.len() == 64);
    let contents = match checksum.and_then(|it| it.get(..16)).filter(|_| is_blob) {
        Some(short) => short.into(),
        None => of_contents(path)?,
    };
    Ok(format!("{contents} {}", of_head(path)?))
}

/// Combines each file's name and `digest` into one hash.
pub(crate) fn of_all(
    paths: &[PathBuf],
    digest: fn(&Path) -> Result<String, UnreadableFile>,
) -> Result<String, UnreadableFile> {
    let mut hasher = Sha256::new();
    for path in paths {
        hasher.update(format!("{:?} {}\n", path.file_name().unwrap_or_default(), digest(path)?));
    }
    Ok(short(hasher))
}

pub(crate) fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().concat()
}

fn hash(mut source: impl Read) -> io::Result<String> {
    let mut hasher = Sha256::new();
    io::copy(&mut source, &mut hasher)?;
    Ok(short(hasher))
}

fn short(hasher: Sha256) -> String {
    format!("{:.16x}", hasher.finalize())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replaced_file_is_hashed_again() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        fs::write(&path, "abc").unwrap();
        assert_eq!(of_contents(&path).unwrap(), "ba7816bf8f01cfea");
        crate::util::atomic_file::write_atomically(&path, b"abd").unwrap();
        assert_eq!(of_contents(&path).unwrap(), "a52d159f262b2c6d");
    }
}
