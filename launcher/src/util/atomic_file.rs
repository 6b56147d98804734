//! Atomic writes, through a temp file and a rename.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once, PoisonError, RwLock};

use tempfile::{NamedTempFile, TempPath};

const STREAMS: [&str; 4] = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"];

/// Writes share this lock, and an exiting process takes it for good.
static WRITES: RwLock<()> = RwLock::new(());
/// The temp files of open [`Replacement`]s, which an exiting process removes.
static REPLACEMENTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Replaces `path`, or the file that it links to, with `bytes`. A failure leaves nothing behind.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A pipe, a device or one of our own streams is there to be written to and not replaced, even
    // if the shell has sent that stream to a file.
    let is_stream = STREAMS.iter().any(|stream| path.starts_with(stream));
    if is_stream || fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
        return File::options().append(true).open(path)?.write_all(bytes);
    }
    let _writing = WRITES.read();
    StagedFile::write(path, bytes)?.persist().map(drop)
}

/// Writes several regular files atomically: all appear or none.
pub fn write_together(files: &[(PathBuf, Vec<u8>)]) -> io::Result<()> {
    let _writing = WRITES.read();
    let staged_files = files.iter().map(|(path, bytes)| StagedFile::write(path, bytes));
    let mut persisted = Vec::new();
    let outcome = (staged_files.collect::<io::Result<Vec<_>>>()?.into_iter())
        .try_for_each(|staged| staged.persist().map(|path| persisted.push(path)));
    outcome.inspect_err(|_| persisted.iter().for_each(|path| drop(fs::remove_file(path))))
}

/// Writes each file under the first of `names` in `folder` that is free, even while other processes
/// do the same. All appear or none.
pub fn write_new(
    folder: &Path,
    mut names: impl Iterator<Item = String>,
    files: &[Vec<u8>],
) -> io::Result<Vec<PathBuf>> {
    let _writing = WRITES.read();
    let staged_files = files.iter().map(|bytes| temp_file(&folder.join("."), bytes));
    let mut persisted = Vec::new();
    let persist = |mut staged: NamedTempFile| {
        for path in names.by_ref().map(|name| folder.join(name)) {
            match staged.persist_noclobber(&path) {
                Ok(_) => {
                    persisted.push(path);
                    return Ok(());
                }
                Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => {
                    staged = taken.file
                }
                Err(failure) => return Err(failure.error),
            }
        }
        Err(io::Error::from(io::ErrorKind::AlreadyExists))
    };
    let outcome = staged_files.collect::<io::Result<Vec<_>>>()?.into_iter().try_for_each(persist);
    outcome.inspect_err(|_| persisted.iter().for_each(|path| drop(fs::remove_file(path))))?;
    Ok(persisted)
}

/// A temp file that is written incrementally, and may replace its target while still open. Dropping
/// it before that removes it.
pub struct Replacement(TempPath);

impl Replacement {
    pub fn beside(path: &Path) -> io::Result<Self> {
        let _writing = WRITES.read();
        let file = temp_file(path.parent().ok_or(io::ErrorKind::InvalidInput)?, &[])?;
        REPLACEMENTS.lock().unwrap_or_else(PoisonError::into_inner).push(file.path().into());
        Ok(Self(file.into_temp_path()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn replace(self, path: &Path) -> io::Result<()> {
        Ok(self.0.persist(path)?)
    }
}

fn temp_file(folder: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    // A node hashes every file whose name begins with a digit.
    let mut file = tempfile::Builder::new()
        .prefix(".partial-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// A complete temp file in its target's folder. Dropping it removes it.
struct StagedFile {
    file: NamedTempFile,
    path: PathBuf,
}

impl StagedFile {
    fn write(path: &Path, bytes: &[u8]) -> io::Result<Self> {
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let file = temp_file(path.parent().ok_or(io::ErrorKind::InvalidInput)?, bytes)?;
        Ok(Self { file, path })
    }

    fn persist(self) -> io::Result<PathBuf> {
        self.file.persist(&self.path)?;
        // The file is in place by now, and some file systems cannot sync a folder.
        let _ = self.path.parent().map(|folder| File::open(folder)?.sync_all());
        Ok(self.path)
    }
}

/// Waits for the writes under way and blocks all later ones, so that exiting leaves no partial file.
pub fn wait_for_writes() {
    static CLOSED: Once = Once::new();
    CLOSED.call_once(|| std::mem::forget(WRITES.write()));
    let replacements = REPLACEMENTS.lock().unwrap_or_else(PoisonError::into_inner);
    replacements.iter().for_each(|path| drop(fs::remove_file(path)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_replaced_and_gets_ordinary_permissions() {
        let folder = tempfile::tempdir().unwrap();
        let [path, ordinary] = ["0.json", "ordinary"].map(|name| folder.path().join(name));
        fs::write(&ordinary, "").unwrap();
        write_atomically(&path, b"first, and longer").unwrap();
        write_atomically(&path, b"second").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"second");
        assert_eq!(
            path.metadata().unwrap().permissions(),
            ordinary.metadata().unwrap().permissions()
        );
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }

    #[test]
    fn a_link_is_followed() {
        let folder = tempfile::tempdir().unwrap();
        let [target, link] = ["target", "link"].map(|name| folder.path().join(name));
        fs::write(&target, "old").unwrap();
        std::os::unix::fs::symlink(&target, &link).unwrap();
        write_atomically(&link, b"new").unwrap();
        assert_eq!(fs::read(&target).unwrap(), b"new");
    }

    #[test]
    fn files_written_together_appear_all_or_not_at_all() {
        let folder = tempfile::tempdir().unwrap();
        let files = ["0.png", "1.png"].map(|name| (folder.path().join(name), vec![7]));
        fs::create_dir(&files[1].0).unwrap();
        write_together(&files).unwrap_err();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        fs::remove_dir(&files[1].0).unwrap();
        write_together(&files).unwrap();
        assert!(files.iter().all(|(path, bytes)| fs::read(path).unwrap() == *bytes));
    }

    #[test]
    fn writers_at_the_same_time_take_different_names() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("1"), "kept").unwrap();
        let start = std::sync::Barrier::new(8);
        let write = |writer: u8| {
            start.wait();
            let files = [vec![writer, 0], vec![writer, 1]];
            let paths = write_new(folder.path(), (0_u32..).map(|it| it.to_string()), &files);
            paths.unwrap().into_iter().zip(files).collect::<Vec<_>>()
        };
        let written: Vec<_> = std::thread::scope(|scope| {
            let writers: Vec<_> = (0..8).map(|writer| scope.spawn(move || write(writer))).collect();
            writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
        });
        assert!(written.iter().all(|(path, bytes)| fs::read(path).unwrap() == *bytes));
        assert_eq!(fs::read(folder.path().join("1")).unwrap(), b"kept");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 17);
    }

    #[test]
    fn a_failed_rename_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        write_atomically(&folder.path().join("n".repeat(300)), b"text").unwrap_err();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
}
