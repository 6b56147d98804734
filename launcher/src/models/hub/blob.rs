//! Whether a cached file has its checksum, remembered for as long as the file stays as it was.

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
use super::settings::Settings;

const FORMAT_VERSION: u32 = 1;
/// The kernel dates writes by a clock that moves in steps of up to this.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// Any write moves `ctime`, which no program can set back. Device and inode numbers are left out,
/// since they differ between mounts of one cache.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Stamp {
    size: u64,
    mtime: (i64, i64),
    ctime: (i64, i64),
}

/// Says that the file was intact when it had this stamp.
#[derive(PartialEq, Serialize, Deserialize)]
struct Record {
    format_version: u32,
    #[serde(flatten)]
    stamp: Stamp,
}

/// What this process has found, and when, by checksum, inode and stamp. A node asks for every task,
/// and no record tells of a damaged file.
type Verdicts = BTreeMap<(String, u64, Stamp), (bool, Instant)>;

pub(super) struct Blob<'a> {
    pub repo: &'a Repo,
    pub hash: &'a str,
    /// The file, or a link to it.
    pub path: PathBuf,
    pub settings: &'a Settings,
}

impl Blob<'_> {
    /// Whether it is intact, if that is known without reading it.
    pub fn verdict(&self) -> Option<bool> {
        let file = self.path.metadata().ok()?;
        let found = verdicts().get(&self.key(&file)).copied();
        match (found, self.settings.rehash_before) {
            (Some((is_intact, at)), start) if start.is_none_or(|start| at >= start) => {
                Some(is_intact)
            }
            (_, Some(_)) => None,
            (_, None) => {
                let current = Record::of(&file);
                let mut saved = self.records().filter_map(|path| cache::read_json(&path).ok());
                saved
                    .any(|it| Record::deserialize(it).is_ok_and(|it| it == current))
                    .then_some(true)
            }
        }
    }

    /// Reads the file only if there is no verdict. One that is absent is not intact.
    pub fn is_intact(&self, progress: impl FnMut(u64)) -> Result<bool, HubError> {
        if !self.path.is_file() {
            return Ok(false);
        }
        let unreadable = |cause| HubError::Read { path: self.path.clone(), cause };
        self.verdict().map_or_else(|| self.hash_file(progress).map_err(unreadable), Ok)
    }

    /// For a file that was hashed as it arrived.
    pub fn note_intact(&self) {
        if let Ok(file) = self.path.metadata() {
            outlast_tick(&file);
            self.note(&file, true);
        }
    }

    fn hash_file(&self, progress: impl FnMut(u64)) -> io::Result<bool> {
        let handle = File::open(&self.path)?;
        // Taken first, so that a write during the reading voids the verdict.
        let file = handle.metadata()?;
        outlast_tick(&file);
        let mut checksum = Checksum::new(self.hash, file.len());
        checksum.read(&handle, progress)?;
        let is_intact = checksum.matches();
        self.note(&file, is_intact);
        Ok(is_intact)
    }

    /// A record only saves time, so it may fail to be written.
    fn note(&self, file: &Metadata, is_intact: bool) {
        verdicts().insert(self.key(file), (is_intact, Instant::now()));
        if is_intact {
            let record = serde_json::to_string(&Record::of(file)).expect("plain data serialises");
            self.records().find(|path| cache::write(path, &record).is_ok());
        } else {
            self.records().for_each(|path| drop(fs::remove_file(path)));
        }
    }

    fn key(&self, file: &Metadata) -> (String, u64, Stamp) {
        (self.hash.into(), file.ino(), Record::of(file).stamp)
    }

    /// In the cache, and then in the user's own folder, which serves a cache that is read-only.
    fn records(&self) -> impl Iterator<Item = PathBuf> {
        let own = self.settings.launcher_cache.as_ref().map(|folder| {
            let repo = self.repo.folder.canonicalize().unwrap_or_else(|_| self.repo.folder.clone());
            let repo = Sha256::digest(repo.as_os_str().as_encoded_bytes());
            folder.join(format!("hashed/{repo:.16x}"))
        });
        let folders = [self.repo.own_folder().join("hashed")].into_iter().chain(own);
        folders.map(|folder| folder.join(format!("{}.json", self.hash)))
    }
}

impl Record {
    fn of(file: &Metadata) -> Self {
        let (mtime, ctime) = ((file.mtime(), file.mtime_nsec()), (file.ctime(), file.ctime_nsec()));
        Self { format_version: FORMAT_VERSION, stamp: Stamp { size: file.len(), mtime, ctime } }
    }
}

fn verdicts() -> MutexGuard<'static, Verdicts> {
    static VERDICTS: Mutex<Verdicts> = Mutex::new(BTreeMap::new());
    VERDICTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits until another write would give the file another stamp.
fn outlast_tick(file: &Metadata) {
    let changed = Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    // The stamp may itself be a tick behind.
    thread::sleep((2 * CLOCK_TICK).saturating_sub(now.saturating_sub(changed)));
}
