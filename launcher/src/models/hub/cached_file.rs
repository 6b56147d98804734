//! Maps a path to its repository and commit in a cache, and so to its expected checksum.

use std::fs;
use std::path::{Path, PathBuf};

use super::blob::Blob;
use super::cache::{Repo, Snapshot};
use super::settings::HubSettings;
use super::validate;

const MAX_LINKS: usize = 8;

pub(super) struct CachedFile {
    pub repo: Repo,
    pub commit: String,
    /// The path within the snapshot.
    pub name: String,
}

impl CachedFile {
    /// `None` unless `path` is a file in a snapshot, or links to one.
    pub fn at(path: &Path) -> Option<Self> {
        let mut path = std::path::absolute(path).ok().filter(|path| path.is_file())?;
        for _ in 0..MAX_LINKS {
            let folder = path.parent()?.canonicalize().ok()?;
            let real = folder.join(path.file_name()?);
            // A cache may link to a model's folder on another disk, which has any name there.
            if let Some(file) =
                Self::from_snapshot_path(&path).or_else(|| Self::from_snapshot_path(&real))
            {
                return Some(file);
            }
            path = folder.join(fs::read_link(&path).ok()?);
        }
        None
    }

    fn from_snapshot_path(path: &Path) -> Option<Self> {
        path.ancestors().skip(1).find_map(|snapshot| {
            let commit = snapshot.file_name()?.to_str().filter(|it| validate::is_hash(it))?;
            let folder = snapshot.parent().filter(|it| it.ends_with("snapshots"))?.parent()?;
            let name = path.strip_prefix(snapshot).ok()?.to_str()?;
            let repo = Repo::at(folder).filter(|_| validate::is_file_name(name))?;
            Some(Self { repo, commit: commit.into(), name: name.into() })
        })
    }

    pub fn snapshot(&self) -> Snapshot<'_> {
        self.repo.snapshot(&self.commit)
    }

    pub fn path(&self) -> PathBuf {
        self.snapshot().folder.join(&self.name)
    }

    pub fn blob<'a>(&'a self, hash: &'a str, settings: &'a HubSettings) -> Blob<'a> {
        Blob { repo: &self.repo, hash, path: self.path(), settings }
    }

    /// The expected checksum: the symlink's target, or in a cache without symlinks the saved
    /// listing's. A regular file among symlinks has none, since the user put it there.
    pub fn checksum(&self) -> Option<String> {
        let hash = match fs::read_link(self.path()) {
            Ok(blob) if blob.parent()?.ends_with("blobs") => blob.file_name()?.to_str()?.into(),
            Err(_) if !self.snapshot().uses_links() => self.snapshot().listed_hash(&self.name)?,
            _ => return None,
        };
        Some(hash).filter(|hash: &String| validate::is_hash(hash))
    }
}
