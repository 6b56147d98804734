//! Finds the GGUF model that a name stands for: a file, a folder, or `owner/repo:TAG`.

use std::io;
use std::path::{Path, PathBuf};

use super::cache::{self, FileNames, Repo};
use super::client::{Client, FileMetadata, RepoListing};
use super::llm_files::CONFIG;
use super::parallel::in_parallel;
use super::settings::HubSettings;
use super::transfer::ensure_cached;
use super::{HubError, HubOptions, integrity, validate};
use crate::models::gguf::{GgufModel, Source, file_names, is_gguf_file};

/// All the files of one model, in order.
pub struct GgufFiles {
    paths: Vec<PathBuf>,
    settings: HubSettings,
    /// Set while any of the files is only on the hub.
    remote: Option<Remote>,
}

struct Remote {
    repo: Repo,
    listing: RepoListing,
    names: Vec<String>,
}

/// Splits `owner/repo:TAG`, which Ollama spells with `hf.co/`. A path that exists is never that.
pub(super) fn split_tag(model: &str) -> Option<(&str, &str)> {
    let (id, tag) = model.split_once(':').filter(|_| !Path::new(model).exists())?;
    let id = id.strip_prefix("hf.co/").unwrap_or(id);
    (validate::check_repo_id(id).is_ok() && validate::is_file_name(tag)).then_some((id, tag))
}

/// Whether the name is a GGUF file's, or has a tag.
pub(super) fn is_file_or_tag(model: &str) -> bool {
    let path = Path::new(model);
    split_tag(model).is_some() || path.is_file() && is_gguf_file(path)
}

/// The GGUF models among these files, unless there is also a model that transformers or diffusers
/// would load.
fn gguf_only_models(names: &FileNames) -> Vec<String> {
    let is_other = |name: &String| {
        !name.contains('/') && (name.ends_with(".safetensors") || name == "model_index.json")
    };
    if names.iter().any(is_other) { Vec::new() } else { file_names::models(names) }
}

/// Fails for a repository that has only GGUF models, since it was named without a tag.
pub(super) fn reject_gguf_only(model: &str, names: &FileNames) -> Result<(), HubError> {
    let models = gguf_only_models(names);
    let labels = file_names::labels(&models);
    let Some(example) = labels.iter().find(|it| **it == "Q4_K_M").or(labels.first()) else {
        return Ok(());
    };
    let (model, example) = (model.into(), example.to_string());
    let (tags, has_config) = (labels.join(", "), names.contains(CONFIG));
    Err(HubError::NeedsTag { model, example, tags, has_config })
}

/// Which of its model's files a GGUF file is, and the path of the first.
pub fn gguf_part(path: &Path) -> (usize, PathBuf) {
    let mut parts = local_parts(path);
    (parts.iter().position(|part| part == path).unwrap_or(0), parts.swap_remove(0))
}

fn local_parts(path: &Path) -> Vec<PathBuf> {
    match path.file_name().and_then(|name| name.to_str()) {
        Some(name) => file_names::parts(name).iter().map(|it| path.with_file_name(it)).collect(),
        None => vec![path.into()],
    }
}

impl GgufFiles {
    /// `None` if `model` names another kind of model. Nothing is downloaded.
    pub fn find(model: &str, options: &HubOptions) -> Result<Option<Self>, HubError> {
        if let Some((id, tag)) = split_tag(model) {
            return Self::in_repo(id, tag, HubSettings::from_env(options)?).map(Some);
        }
        let (path, is_named_gguf) = (Path::new(model), file_names::is_gguf(model));
        let file = if path.is_dir() {
            match &gguf_only_models(&cache::files_in(path))[..] {
                [] => return Ok(None),
                [only] => path.join(only),
                all => {
                    return Err(HubError::SeveralGgufs {
                        folder: path.into(),
                        files: all.join(", "),
                    });
                }
            }
        } else if path.exists() && is_gguf_file(path) || path.is_symlink() && is_named_gguf {
            path.into()
        } else if is_named_gguf && !is_cached_repo(model, options) {
            return Err(HubError::NoGgufFile(path.into()));
        } else {
            return reject_cached_gguf_only(model, options).map(|()| None);
        };
        let settings = HubSettings::for_paths(options)?;
        Ok(Some(Self { paths: local_parts(&file), settings, remote: None }))
    }

    /// Once a branch has a commit in the cache, it stays on that commit.
    pub(super) fn in_repo(id: &str, tag: &str, settings: HubSettings) -> Result<Self, HubError> {
        let (repo, revision) = (Repo::new(&settings.cache, id), settings.revision()?);
        let pinned = repo.find(&revision);
        if let Some(snapshot) = &pinned {
            let saved = snapshot.saved_listing();
            let is_complete = saved.is_some() || settings.offline;
            let models = file_names::models(&saved.unwrap_or(cache::files_in(&snapshot.folder)));
            // The hub may have a better match than an inexact one in the cache.
            let search = if is_complete { file_names::matches } else { file_names::exact_matches };
            if let [model] = search(&models, tag)[..]
                && file_names::parts(model).iter().all(|part| snapshot.has(part))
            {
                let paths = local_parts(&snapshot.folder.join(model));
                return Ok(Self { paths, settings, remote: None });
            }
        }
        let client = || Client::new(&settings, id);
        let listing = match (&pinned, settings.offline) {
            (None, true) => return Err(repo.revision_not_cached(&revision)),
            (Some(_), true) => return Err(repo.not_cached(format!("{tag} is missing"))),
            (None, false) => client()?.list_repo(&revision)?,
            (Some(snapshot), false) => client()?.list_cached(&snapshot.commit, &revision)?,
        };
        let names = choose(id, tag, &listing.names)?;
        let folder = repo.snapshot(&listing.commit).folder;
        let paths = names.iter().map(|name| folder.join(name)).collect();
        Ok(Self { paths, settings, remote: Some(Remote { repo, listing, names }) })
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    pub fn is_on_disk(&self) -> bool {
        self.remote.is_none()
    }

    /// Reads only the headers, from the hub if the files are not here.
    pub fn describe(&self) -> Result<GgufModel, HubError> {
        let Some(Remote { repo, listing, names }) = &self.remote else {
            return Ok(GgufModel::open(&self.paths)?.0);
        };
        let client = &Client::new(&self.settings, &repo.id)?;
        let mut files = in_parallel(names, |name| client.file_metadata(&listing.commit, name))?;
        files.sort_by(|a, b| a.name.cmp(&b.name));
        let remote = |file: FileMetadata| RemoteFile {
            label: client.label(&file.name).into(),
            client,
            file,
        };
        let files = Vec::from_iter(files.into_iter().map(remote));
        Ok(GgufModel::read(&Vec::from_iter(files.iter().map(|file| file as &dyn Source)))?)
    }

    /// Downloads the files that are missing, and checks those in a cache.
    pub fn fetch(self) -> Result<Vec<PathBuf>, HubError> {
        let Some(Remote { repo, listing, names }) = self.remote else {
            return integrity::check(self.paths.clone(), &self.settings).map(|()| self.paths);
        };
        let snapshot = repo.snapshot(&listing.commit);
        ensure_cached(&Client::new(&self.settings, &repo.id)?, &snapshot, names)?;
        snapshot.save_listing(&listing.files)?;
        snapshot.set_ref(&self.settings.revision()?)?;
        Ok(self.paths)
    }
}

/// The files of the one model in `listing` that has this tag.
fn choose(id: &str, tag: &str, listing: &FileNames) -> Result<Vec<String>, HubError> {
    let models = file_names::models(listing.iter().filter(|name| validate::is_file_name(name)));
    let (model, tag) = (id.to_owned(), tag.to_owned());
    let parts = match file_names::matches(&models, &tag)[..] {
        [only] => file_names::parts(only),
        [] if models.is_empty() => return Err(HubError::NoGguf { model, tag }),
        [] => {
            let tags = file_names::labels(&models).join(", ");
            return Err(HubError::UnknownTag { model, tag, tags });
        }
        ref several => {
            let files = Vec::from_iter(several.iter().map(|name| name.as_str())).join(", ");
            return Err(HubError::AmbiguousTag { model, tag, files });
        }
    };
    match parts.iter().find(|part| !listing.contains(*part)) {
        Some(part) => Err(HubError::FileNotFound { model, file: part.clone() }),
        None => Ok(parts),
    }
}

fn is_cached_repo(model: &str, options: &HubOptions) -> bool {
    validate::check_repo_id(model).is_ok()
        && options.cache().is_ok_and(|cache| Repo::new(&cache, model).folder.is_dir())
}

/// Offline, the hub cannot say that a repository has only GGUF models.
fn reject_cached_gguf_only(model: &str, options: &HubOptions) -> Result<(), HubError> {
    if Path::new(model).exists() || !is_cached_repo(model, options) {
        return Ok(());
    }
    let settings = HubSettings::from_env(options)?;
    let repo = Repo::new(&settings.cache, model);
    let cached = repo.find(&settings.revision()?).filter(|_| settings.offline);
    cached.map_or(Ok(()), |snapshot| reject_gguf_only(model, &cache::files_in(&snapshot.folder)))
}

struct RemoteFile<'a> {
    client: &'a Client<'a>,
    file: FileMetadata,
    label: PathBuf,
}

impl Source for RemoteFile<'_> {
    fn path(&self) -> &Path {
        &self.label
    }

    fn size(&self) -> u64 {
        self.file.size
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.client.read_range(&self.file, offset, bytes).map_err(io::Error::other)
    }
}
