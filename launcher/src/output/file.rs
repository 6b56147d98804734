//! Files that appear whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Once, RwLock};

use tempfile::NamedTempFile;

const STREAMS: [&str; 4] = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"];

/// Writes share this lock, and an exiting process takes it for good.
static WRITES: RwLock<()> = RwLock::new(());

/// Replaces `path`, or the file that it links to, with `bytes`. A failure leaves nothing behind.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A pipe, a device or one of our own streams is there to be written to and not replaced, even
    // if the shell has sent that stream to a file.
    let is_stream = STREAMS.iter().any(|stream| path.starts_with(stream));
    if is_stream || fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
        return File::options().append(true).open(path)?.write_all(bytes);
    }
    let _writing = WRITES.read();
    Draft::write(path, bytes)?.place().map(drop)
}

/// The same for plain files, of which all appear or none.
pub fn write_together(files: &[(PathBuf, Vec<u8>)]) -> io::Result<()> {
    let _writing = WRITES.read();
    let drafts = files.iter().map(|(path, bytes)| Draft::write(path, bytes));
    let mut placed = Vec::new();
    let outcome = (drafts.collect::<io::Result<Vec<_>>>()?.into_iter())
        .try_for_each(|draft| draft.place().map(|path| placed.push(path)));
    outcome.inspect_err(|_| placed.iter().for_each(|path| drop(fs::remove_file(path))))
}

/// A whole file beside its place. Dropping it removes it.
struct Draft {
    file: NamedTempFile,
    path: PathBuf,
}

impl Draft {
    fn write(path: &Path, bytes: &[u8]) -> io::Result<Self> {
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        // A node hashes every file whose name begins with a digit.
        let mut file = tempfile::Builder::new()
            .prefix(".partial-")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        Ok(Self { file, path })
    }

    fn place(self) -> io::Result<PathBuf> {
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
    fn a_failed_rename_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        write_atomically(&folder.path().join("n".repeat(300)), b"text").unwrap_err();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
}
