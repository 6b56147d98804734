//! One file into the blob store: locked, resumed, checked, then published by a rename.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use super::HubError;
use super::blob::Blob;
use super::cache::{Repo, Snapshot, make_parent};
use super::checksum::{BUFFER, Checksum};
use super::client::{Client, RemoteFile};
use super::progress::Share;
use super::retry::{Failure, passing};

/// How long another process may hold a blob's lock without the download growing.
const LOCK_PATIENCE: Duration = Duration::from_secs(600);

pub(super) fn download(
    client: &Client,
    snapshot: &Snapshot,
    file: &RemoteFile,
    progress: &mut Share,
) -> Result<(), HubError> {
    let blob = blob_of(client, snapshot.repo, file);
    make_parent(&blob.path).map_err(HubError::writing(&blob.path))?;
    let _lock = lock(snapshot.repo, file, progress)?;
    if !blob.is_intact(|length| progress.set(length.min(file.size)))? {
        receive(client, &blob.path, file, progress)?;
    }
    progress.set(file.size);
    // A hard link changes the file's stamp, so the link comes first.
    snapshot.link(&file.name, &file.hash)?;
    blob.note_intact();
    Ok(())
}

/// How much more of the disk the file will take.
pub(super) fn bytes_lacking(
    client: &Client,
    repo: &Repo,
    file: &RemoteFile,
) -> Result<u64, HubError> {
    let blob = blob_of(client, repo, file);
    let received = partial_path(&blob.path).metadata().map_or(0, |partial| partial.len());
    Ok(if blob.is_intact(drop)? { 0 } else { file.size.saturating_sub(received) })
}

fn blob_of<'a>(client: &'a Client, repo: &'a Repo, file: &'a RemoteFile) -> Blob<'a> {
    Blob { repo, hash: &file.hash, path: repo.blob(&file.hash), settings: client.settings }
}

fn partial_path(blob: &Path) -> PathBuf {
    blob.with_extension("incomplete")
}

fn receive(
    client: &Client,
    blob: &Path,
    file: &RemoteFile,
    progress: &mut Share,
) -> Result<(), HubError> {
    let path = partial_path(blob);
    let (what, failed) = (client.naming(&file.name), HubError::writing(&path));
    // The first mismatch may be the fault of what an earlier run left.
    for _ in 0..2 {
        let mut partial = Partial::resume(path.clone(), file).map_err(failed)?;
        progress.set(partial.length);
        while partial.length < file.size {
            client.retries.run(&what, || partial.extend(client, progress))?;
        }
        if partial.checksum.matches() {
            return partial
                .handle
                .sync_all()
                .and_then(|()| fs::rename(&path, blob))
                .map_err(failed);
        }
        fs::remove_file(&path).map_err(failed)?;
    }
    Err(HubError::Corrupt(what))
}

/// The start of a blob, and its hash so far.
struct Partial<'a> {
    file: &'a RemoteFile,
    path: PathBuf,
    handle: File,
    length: u64,
    checksum: Checksum<'a>,
}

impl<'a> Partial<'a> {
    fn resume(path: PathBuf, file: &'a RemoteFile) -> io::Result<Partial<'a>> {
        let handle = open(&path)?;
        let mut checksum = Checksum::new(&file.hash, file.size);
        let length = checksum.read(&handle, drop)?;
        Ok(Partial { file, path, handle, length, checksum })
    }

    /// Succeeds if it gained anything, so that only failures in a row use up the retries.
    fn extend(&mut self, client: &Client, progress: &mut Share) -> Result<(), Failure> {
        let before = self.length;
        let (start, body) = client.read(self.file, before)?;
        let mut body = BufReader::new(body).take(self.file.size - start);
        io::copy(&mut body.by_ref().take(before - start), &mut io::sink()).map_err(passing)?;
        let mut buffer = vec![0; BUFFER];
        loop {
            match body.read(&mut buffer) {
                Ok(count @ 1..) => {
                    let written = self.handle.write_all_at(&buffer[..count], self.length);
                    written.map_err(HubError::writing(&self.path))?;
                    self.checksum.update(&buffer[..count]);
                    self.length += count as u64;
                    progress.set(self.length);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ if self.length > before => return Ok(()),
                Ok(_) => return Err(passing("the file ended early")),
                Err(error) => return Err(passing(error)),
            }
        }
    }
}

/// Takes the blob's lock, showing the holder's progress meanwhile.
fn lock(repo: &Repo, file: &RemoteFile, progress: &mut Share) -> Result<File, HubError> {
    let path = repo.lock(&file.hash);
    let lock = make_parent(&path).and_then(|_| open(&path)).map_err(HubError::writing(&path))?;
    let (mut seen, mut since) = (0, Instant::now());
    // Where the file system has no locks, writers at worst put the same bytes in the same places.
    while let Err(TryLockError::WouldBlock) = lock.try_lock() {
        let length = partial_length(&repo.blob(&file.hash), &file.hash);
        if length != seen {
            (seen, since) = (length, Instant::now());
        } else if since.elapsed() > LOCK_PATIENCE {
            return Err(HubError::Locked(path));
        }
        progress.set(length.min(file.size));
        thread::sleep(Duration::from_millis(100));
    }
    Ok(lock)
}

/// huggingface_hub puts a random part in the names of its partial files.
fn partial_length(blob: &Path, hash: &str) -> u64 {
    let entries = blob.parent().and_then(|blobs| fs::read_dir(blobs).ok()).into_iter().flatten();
    let partials =
        entries.flatten().filter(|it| it.file_name().to_string_lossy().starts_with(hash));
    partials.filter_map(|entry| Some(entry.metadata().ok()?.len())).sum()
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}
