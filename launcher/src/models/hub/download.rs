//! Downloads one file into `blobs/`: takes its lock, resumes, checks the hash, then renames it.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use super::HubError;
use super::blob::Blob;
use super::cache::{Repo, Snapshot, make_parent};
use super::checksum::{BUFFER_BYTES, Checksum};
use super::client::{Client, FileMetadata};
use super::progress::FileProgress;
use super::retry::{RequestError, transient};

/// How long another process may hold a blob's lock without the download growing.
const LOCK_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) fn download(
    client: &Client,
    snapshot: &Snapshot,
    file: &FileMetadata,
    progress: &mut FileProgress,
) -> Result<(), HubError> {
    let blob = blob_of(client, snapshot.repo, file);
    make_parent(&blob.path).map_err(HubError::write_failed(&blob.path))?;
    let _lock = lock(snapshot.repo, file, progress)?;
    if !blob.is_intact(|length| progress.set(length.min(file.size)))? {
        receive(client, &blob.path, file, progress)?;
    }
    progress.set(file.size);
    // A hard link changes the file's stamp, so the link comes first.
    snapshot.link(&file.name, &file.hash)?;
    blob.record_intact();
    Ok(())
}

/// The disk space that the rest of the download needs.
pub(super) fn bytes_missing(
    client: &Client,
    repo: &Repo,
    file: &FileMetadata,
) -> Result<u64, HubError> {
    let blob = blob_of(client, repo, file);
    let received = partial_path(&blob.path).metadata().map_or(0, |partial| partial.len());
    Ok(if blob.is_intact(drop)? { 0 } else { file.size.saturating_sub(received) })
}

fn blob_of<'a>(client: &'a Client, repo: &'a Repo, file: &'a FileMetadata) -> Blob<'a> {
    Blob { repo, hash: &file.hash, path: repo.blob(&file.hash), settings: client.settings }
}

fn partial_path(blob: &Path) -> PathBuf {
    blob.with_extension("incomplete")
}

fn receive(
    client: &Client,
    blob: &Path,
    file: &FileMetadata,
    progress: &mut FileProgress,
) -> Result<(), HubError> {
    let path = partial_path(blob);
    let (what, failed) = (client.label(&file.name), HubError::write_failed(&path));
    // The first mismatch may be caused by a partial file from an earlier run.
    for _ in 0..2 {
        let mut partial = PartialDownload::resume(path.clone(), file).map_err(failed)?;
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
    Err(HubError::ChecksumMismatch(what))
}

/// An `.incomplete` file, and the hash of its bytes so far.
struct PartialDownload<'a> {
    file: &'a FileMetadata,
    path: PathBuf,
    handle: File,
    length: u64,
    checksum: Checksum<'a>,
}

impl<'a> PartialDownload<'a> {
    fn resume(path: PathBuf, file: &'a FileMetadata) -> io::Result<PartialDownload<'a>> {
        let handle = open(&path)?;
        let mut checksum = Checksum::new(&file.hash, file.size);
        let length = checksum.read(&handle, drop)?;
        Ok(PartialDownload { file, path, handle, length, checksum })
    }

    /// Succeeds if any bytes arrived, so that only consecutive failures use up the retries.
    fn extend(&mut self, client: &Client, progress: &mut FileProgress) -> Result<(), RequestError> {
        let before = self.length;
        let (start, body) = client.read(self.file, before)?;
        let mut body = BufReader::new(body).take(self.file.size - start);
        io::copy(&mut body.by_ref().take(before - start), &mut io::sink()).map_err(transient)?;
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            match body.read(&mut buffer) {
                Ok(count @ 1..) => {
                    let written = self.handle.write_all_at(&buffer[..count], self.length);
                    written.map_err(HubError::write_failed(&self.path))?;
                    self.checksum.update(&buffer[..count]);
                    self.length += count as u64;
                    progress.set(self.length);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ if self.length > before => return Ok(()),
                Ok(_) => return Err(transient("the file ended early")),
                Err(error) => return Err(transient(error)),
            }
        }
    }
}

/// Takes the blob's lock, showing the current holder's progress while waiting.
fn lock(repo: &Repo, file: &FileMetadata, progress: &mut FileProgress) -> Result<File, HubError> {
    let path = repo.lock(&file.hash);
    let lock =
        make_parent(&path).and_then(|_| open(&path)).map_err(HubError::write_failed(&path))?;
    let (mut seen, mut since) = (0, Instant::now());
    // Where the file system has no locks, writers at worst put the same bytes in the same places.
    while let Err(TryLockError::WouldBlock) = lock.try_lock() {
        let length = partial_length(&repo.blob(&file.hash), &file.hash);
        if length != seen {
            (seen, since) = (length, Instant::now());
        } else if since.elapsed() > LOCK_TIMEOUT {
            return Err(HubError::Locked(path));
        }
        progress.set(length.min(file.size));
        thread::sleep(Duration::from_millis(100));
    }
    Ok(lock)
}

/// The bytes downloaded so far by any tool. huggingface_hub's partial files have a random part in
/// their names.
fn partial_length(blob: &Path, hash: &str) -> u64 {
    let entries = blob.parent().and_then(|blobs| fs::read_dir(blobs).ok()).into_iter().flatten();
    let partials =
        entries.flatten().filter(|it| it.file_name().to_string_lossy().starts_with(hash));
    partials.filter_map(|entry| Some(entry.metadata().ok()?.len())).sum()
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}
