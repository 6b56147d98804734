//! From a path to its place in a cache, and so to the checksum that it must have.

use std::fs;
use std::path::{Path, PathBuf};

use super::blob::Blob;
use super::cache::{Repo, Snapshot};
use super::settings::Settings;
use super::validate;

const MAX_LINKS: usize = 8;

pub(super) struct CachedFile {
    pub repo: Repo,
    pub commit: String,
    /// Within the snapshot.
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
            if let Some(file) = Self::named(&path).or_else(|| Self::named(&real)) {
                return Some(file);
            }
            path = folder.join(fs::read_link(&path).ok()?);
        }
        None
    }

    fn named(path: &Path) -> Option<Self> {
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

    pub fn blob<'a>(&'a self, hash: &'a str, settings: &'a Settings) -> Blob<'a> {
        Blob { repo: &self.repo, hash, path: self.path(), settings }
    }

    /// A link names it. Where a cache has no links, the saved list of files does. A plain file among
    /// links has none, since the user has put it there.
    pub fn checksum(&self) -> Option<String> {
        let hash = match fs::read_link(self.path()) {
            Ok(blob) if blob.parent()?.ends_with("blobs") => blob.file_name()?.to_str()?.into(),
            Err(_) if !self.snapshot().uses_links() => self.snapshot().listed_hash(&self.name)?,
            _ => return None,
        };
        Some(hash).filter(|hash: &String| validate::is_hash(hash))
    }
}
