//! Checks a cached file against its checksum, and remembers the result until the file changes.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};
use std::{io, thread};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::HubError;
use super::cache::{self, Repo};
use super::checksum::Checksum;
use super::settings::HubSettings;

const FORMAT_VERSION: u32 = 1;
/// The kernel's clock for file timestamps advances in steps of up to this.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// Any write moves `ctime`, which no program can set back. Device and inode numbers are left out,
/// since they differ between mounts of one cache.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct FileStamp {
    size: u64,
    mtime: (i64, i64),
    ctime: (i64, i64),
}

/// The on-disk record that a file was intact when it had this stamp.
#[derive(PartialEq, Serialize, Deserialize)]
struct HashRecord {
    format_version: u32,
    #[serde(flatten)]
    stamp: FileStamp,
}

/// This process's results and their times, by checksum, inode and stamp. A node checks its files
/// for every task, and only intact files have a record on disk.
type HashResults = BTreeMap<(String, u64, FileStamp), (bool, Instant)>;

pub(super) struct Blob<'a> {
    pub repo: &'a Repo,
    pub hash: &'a str,
    /// The file, or a link to it.
    pub path: PathBuf,
    pub settings: &'a HubSettings,
}

impl Blob<'_> {
    /// Whether the file is intact, if that is known without reading it.
    pub fn cached_result(&self) -> Option<bool> {
        let file = self.path.metadata().ok()?;
        let found = hash_results().get(&self.key(&file)).copied();
        match (found, self.settings.rehash_before) {
            (Some((is_intact, at)), start) if start.is_none_or(|start| at >= start) => {
                Some(is_intact)
            }
            (_, Some(_)) => None,
            (_, None) => {
                let current = HashRecord::of(&file);
                let mut saved = self.record_paths().filter_map(|path| cache::read_json(&path).ok());
                saved
                    .any(|it| HashRecord::deserialize(it).is_ok_and(|it| it == current))
                    .then_some(true)
            }
        }
    }

    /// Hashes the file only if there is no cached result. A missing file is not intact.
    pub fn is_intact(&self, progress: impl FnMut(u64)) -> Result<bool, HubError> {
        if !self.path.is_file() {
            return Ok(false);
        }
        let unreadable = |cause| HubError::Read { path: self.path.clone(), cause };
        self.cached_result().map_or_else(|| self.hash_file(progress).map_err(unreadable), Ok)
    }

    /// Records a file that was hashed while it was downloaded.
    pub fn record_intact(&self) {
        if let Ok(file) = self.path.metadata() {
            wait_for_clock_tick(&file);
            self.record(&file, true);
        }
    }

    fn hash_file(&self, progress: impl FnMut(u64)) -> io::Result<bool> {
        let handle = File::open(&self.path)?;
        // The stamp is taken first, so that a write during hashing invalidates the result.
        let file = handle.metadata()?;
        wait_for_clock_tick(&file);
        let mut checksum = Checksum::new(self.hash, file.len());
        checksum.read(&handle, progress)?;
        let is_intact = checksum.matches();
        self.record(&file, is_intact);
        Ok(is_intact)
    }

    /// A record only saves time, so a failure to write it is ignored.
    fn record(&self, file: &Metadata, is_intact: bool) {
        hash_results().insert(self.key(file), (is_intact, Instant::now()));
        if is_intact {
            let json = serde_json::to_string(&HashRecord::of(file)).expect("plain data serialises");
            self.record_paths().find(|path| cache::write(path, &json).is_ok());
        } else {
            self.record_paths().for_each(|path| drop(fs::remove_file(path)));
        }
    }

    fn key(&self, file: &Metadata) -> (String, u64, FileStamp) {
        (self.hash.into(), file.ino(), HashRecord::of(file).stamp)
    }

    /// The record's path in the cache, then in the user's own folder for when the cache is
    /// read-only.
    fn record_paths(&self) -> impl Iterator<Item = PathBuf> {
        let own = self.settings.launcher_cache.as_ref().map(|folder| {
            let repo = self.repo.folder.canonicalize().unwrap_or_else(|_| self.repo.folder.clone());
            let repo = Sha256::digest(repo.as_os_str().as_encoded_bytes());
            folder.join(format!("hashed/{repo:.16x}"))
        });
        let folders = [self.repo.metadata_folder().join("hashed")].into_iter().chain(own);
        folders.map(|folder| folder.join(format!("{}.json", self.hash)))
    }
}

impl HashRecord {
    fn of(file: &Metadata) -> Self {
        let (mtime, ctime) = ((file.mtime(), file.mtime_nsec()), (file.ctime(), file.ctime_nsec()));
        Self { format_version: FORMAT_VERSION, stamp: FileStamp { size: file.len(), mtime, ctime } }
    }
}

fn hash_results() -> MutexGuard<'static, HashResults> {
    static RESULTS: Mutex<HashResults> = Mutex::new(BTreeMap::new());
    RESULTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits until another write would give the file another stamp.
fn wait_for_clock_tick(file: &Metadata) {
    let changed = Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    // The stamp may itself be a tick behind.
    thread::sleep((2 * CLOCK_TICK).saturating_sub(now.saturating_sub(changed)));
}
