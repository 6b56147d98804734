//! One repository's folder in the cache: each commit's folder under `snapshots/` holds symlinks
//! into `blobs/`, and a file under `refs/` names the commit of a branch or tag.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tempfile::Builder;

use super::client::{FileMetadata, RepoSibling};
use super::revision::Revision;
use super::{HubError, validate};
use crate::models::checkpoint::file_names;
use crate::util::{python_json, text_file};

const JSON_LIMIT: u64 = 64 << 20;

pub(super) type FileNames = BTreeSet<String>;

pub(super) struct Repo {
    pub id: String,
    pub folder: PathBuf,
    cache: PathBuf,
}

pub(super) struct Snapshot<'a> {
    pub repo: &'a Repo,
    pub commit: String,
    pub folder: PathBuf,
}

impl Repo {
    pub fn new(cache: &Path, id: &str) -> Repo {
        Repo { id: id.into(), folder: cache.join(folder_name(id)), cache: cache.into() }
    }

    /// `None` unless the folder is named `models--OWNER--NAME`.
    pub fn at(folder: &Path) -> Option<Repo> {
        let id = folder.file_name()?.to_str()?.strip_prefix("models--")?.replace("--", "/");
        validate::check_repo_id(&id).ok()?;
        Some(Repo::new(folder.parent()?, &id))
    }

    /// The folder for our own records. Hugging Face's tools ignore it.
    pub fn metadata_folder(&self) -> PathBuf {
        self.folder.join(".crynux-launch")
    }

    pub fn not_cached(&self, detail: String) -> HubError {
        let detail =
            if self.folder.exists() { detail } else { "and there is no such folder".into() };
        HubError::NotCached { model: self.id.clone(), cache: self.cache.clone(), detail }
    }

    /// [`Self::not_cached`] for a revision that has no snapshot. It lists those that there are.
    pub fn revision_not_cached(&self, revision: &Revision) -> HubError {
        let mut commits = entries(&self.folder.join("snapshots"));
        commits.retain(|commit| validate::is_hash(commit));
        self.not_cached(match Vec::from_iter(commits).join(" or ") {
            commits if commits.is_empty() => "every file is missing".into(),
            commits => format!("{revision} is missing, but --revision can name {commits}"),
        })
    }

    /// The cached snapshot of a revision, which may lack files. A commit needs no `refs/` file.
    pub fn find(&self, revision: &Revision) -> Option<Snapshot<'_>> {
        match revision {
            Revision::Commit(commit) => Some(self.snapshot(commit)).filter(|it| it.folder.is_dir()),
            Revision::Ref(name) => {
                let commit = text_file::read(&self.ref_path(name), 1024).ok()?;
                validate::is_hash(commit.trim()).then(|| self.snapshot(commit.trim()))
            }
        }
    }

    fn ref_path(&self, name: &str) -> PathBuf {
        self.folder.join("refs").join(name)
    }

    pub fn snapshot(&self, commit: &str) -> Snapshot<'_> {
        let folder = self.folder.join("snapshots").join(commit);
        Snapshot { repo: self, commit: commit.into(), folder }
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    /// The lock that huggingface_hub takes too.
    pub fn lock(&self, hash: &str) -> PathBuf {
        self.cache.join(".locks").join(folder_name(&self.id)).join(format!("{hash}.lock"))
    }
}

impl Snapshot<'_> {
    /// False for a link whose blob is gone.
    pub fn has(&self, name: &str) -> bool {
        self.folder.join(name).is_file()
    }

    /// Whether most of the snapshot's files are symlinks. They are not on a drive without symlinks,
    /// or in a copy that followed them.
    pub fn uses_links(&self) -> bool {
        let names = files_in(&self.folder);
        2 * names.iter().filter(|name| self.folder.join(name).is_symlink()).count() > names.len()
    }

    pub fn json(&self, name: &str) -> Result<Value, String> {
        read_json(&self.folder.join(name))
    }

    /// The commit's files on the hub, if the list has been saved.
    pub fn saved_listing(&self) -> Option<FileNames> {
        let tree = read_json(&self.listing_path()).ok()?;
        Some(tree["files"].as_object()?.keys().cloned().collect())
    }

    pub fn listed_hash(&self, name: &str) -> Option<String> {
        let tree = read_json(&self.listing_path()).unwrap_or_default();
        let (file, saved) = (&tree["files"][name], self.saved_hashes());
        [&file["lfs_sha256"], &file["blob_id"], &saved["files"][name]]
            .into_iter()
            .find_map(Value::as_str)
            .map(String::from)
    }

    /// Saves the files' hashes, for a mirror whose listing has none.
    pub fn save_hashes(&self, files: &[FileMetadata]) -> Result<(), HubError> {
        if files.is_empty() {
            return Ok(());
        }
        let mut saved = self.saved_hashes();
        files.iter().for_each(|file| saved["files"][&file.name] = file.hash.as_str().into());
        write(&self.saved_hashes_path(), &saved.to_string())
    }

    fn saved_hashes(&self) -> Value {
        let is_known = |saved: &Value| saved["format_version"] == 1 && saved["files"].is_object();
        let saved = read_json(&self.saved_hashes_path()).ok().filter(is_known);
        saved.unwrap_or_else(|| json!({"format_version": 1, "files": {}}))
    }

    fn saved_hashes_path(&self) -> PathBuf {
        self.repo.metadata_folder().join(format!("checksums/{}.json", self.commit))
    }

    /// Saves the listing as huggingface_hub does, if the hub sent every field of that format.
    pub fn save_listing(&self, files: &[RepoSibling]) -> Result<(), HubError> {
        let entry = |file: &RepoSibling| {
            let mut entry = json!({"size": file.size?, "blob_id": file.blob_id.as_ref()?});
            if let Some(large) = &file.lfs {
                entry["lfs_sha256"] = large.sha256.clone()?.into();
                entry["lfs_size"] = file.size.into();
            }
            Some((file.name.clone(), entry))
        };
        match files.iter().map(entry).collect::<Option<Map<_, _>>>() {
            Some(files) if self.saved_listing().is_none() => {
                let tree = json!({"format_version": 1, "files": files});
                write(&self.listing_path(), &tree.to_string())
            }
            _ => Ok(()),
        }
    }

    fn listing_path(&self) -> PathBuf {
        self.repo.folder.join(format!("trees/{}.json", self.commit))
    }

    pub fn is_marked_no_exist(&self, name: &str) -> bool {
        self.no_exist_path(name).exists()
    }

    /// Records that the hub has no such file. This only saves a request, so errors are ignored.
    pub fn mark_no_exist(&self, name: &str) {
        let marker = self.no_exist_path(name);
        let _ = make_parent(&marker).and_then(|_| fs::write(&marker, ""));
    }

    fn no_exist_path(&self, name: &str) -> PathBuf {
        self.repo.folder.join(".no_exist").join(&self.commit).join(name)
    }

    pub fn link(&self, name: &str, hash: &str) -> Result<(), HubError> {
        let path = self.folder.join(name);
        let target = format!("{}blobs/{hash}", "../".repeat(name.split('/').count() + 1));
        let create = || {
            let parent = make_parent(&path)?;
            let temp = Builder::new().make_in(parent, |temp| symlink(&target, temp));
            // Some mounted drives have no symbolic links.
            let temp = temp.or_else(|_| {
                Builder::new().make_in(parent, |temp| fs::hard_link(self.repo.blob(hash), temp))
            });
            Ok(temp?.persist(&path)?)
        };
        create().map_err(HubError::write_failed(&path))
    }

    /// Points a branch or tag at this commit. A commit has no ref, so it moves none.
    pub fn set_ref(&self, revision: &Revision) -> Result<(), HubError> {
        let Revision::Ref(name) = revision else { return Ok(()) };
        // huggingface_hub would take a leftover temp file in `refs` for a branch.
        write_via_temp(&self.repo.folder, &self.repo.ref_path(name), &self.commit)
    }
}

fn folder_name(id: &str) -> String {
    format!("models--{}", id.replace('/', "--"))
}

/// The folder's top-level names, including dangling symlinks.
pub(super) fn entries(folder: &Path) -> FileNames {
    file_names(folder).unwrap_or_default()
}

/// The files in a folder and its direct subfolders, as relative paths like the hub's.
pub(super) fn files_in(folder: &Path) -> FileNames {
    let within = |name: String| match folder.join(&name) {
        inner if inner.is_dir() => {
            entries(&inner).iter().map(|it| format!("{name}/{it}")).collect()
        }
        _ => vec![name],
    };
    entries(folder).into_iter().flat_map(within).collect()
}

pub(super) fn write(path: &Path, text: &str) -> Result<(), HubError> {
    write_via_temp(path.parent().unwrap_or(path), path, text)
}

fn write_via_temp(temp_folder: &Path, path: &Path, text: &str) -> Result<(), HubError> {
    let write = || {
        // Left to the umask, like the blobs, since caches are often shared.
        let open_to_all = fs::Permissions::from_mode(0o666);
        make_parent(path)?;
        let mut temp = Builder::new().permissions(open_to_all).tempfile_in(temp_folder)?;
        temp.write_all(text.as_bytes())?;
        temp.persist(path)?;
        Ok(())
    };
    write().map_err(HubError::write_failed(path))
}

pub(super) fn make_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map(|()| parent)
}

pub(super) fn read_json(path: &Path) -> Result<Value, String> {
    let text = text_file::read(path, JSON_LIMIT).map_err(|error| error.to_string())?;
    python_json::parse(&text).map_err(|error| error.to_string())
}
