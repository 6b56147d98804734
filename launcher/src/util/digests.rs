//! Short hashes of files, quick enough to take again for every task.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crynux_protocol::weights::Stamp;
use sha2::{Digest, Sha256};

/// Of a library, this holds the linker's build id; of weights, the start of the tensor table.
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

/// What has been worked out from files, kept for as long as each stays as it was.
pub(crate) struct Memo<T>(Mutex<BTreeMap<PathBuf, (Stamp, T)>>);

impl<T: Clone> Memo<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn get(
        &self,
        path: &Path,
        work_out: impl FnOnce() -> io::Result<T>,
    ) -> Result<T, UnreadableFile> {
        let stamp = Stamp::from(&fs::metadata(path).map_err(UnreadableFile::at(path))?);
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, value)) = known.get(path).filter(|(seen, _)| *seen == stamp) {
            return Ok(value.clone());
        }
        let value = work_out().map_err(UnreadableFile::at(path))?;
        known.insert(path.into(), (stamp, value.clone()));
        Ok(value)
    }
}

pub(crate) fn of_contents(path: &Path) -> Result<String, UnreadableFile> {
    static KNOWN: Memo<String> = Memo::new();
    KNOWN.get(path, || hash(File::open(path)?))
}

/// For a file too large to read: its size and its first bytes.
pub(crate) fn of_head(path: &Path) -> Result<String, UnreadableFile> {
    static KNOWN: Memo<String> = Memo::new();
    KNOWN.get(path, || {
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

/// The same for equal files on any machine. The hub's cache names a large file for its checksum.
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

/// One hash of the files' names and of what `digest` says of each.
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
