//! Resolves a language model's name to a local folder, and downloads the files that are missing.

use std::path::{Path, PathBuf};

use super::cache::{self, FileNames, Repo, Snapshot};
use super::client::{Client, RepoListing};
use super::llm_files::{self, CONFIG, SnapshotState};
use super::revision::Revision;
use super::settings::HubSettings;
use super::transfer::ensure_cached;
use super::{HubError, HubOptions, gguf, integrity, validate};
use crate::models::QUANTIZATION_FILES;

/// How much of a model to fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchScope {
    /// `config.json`, the weights' index and any quantisation config: enough to plan a model, or to
    /// reject it before its weights are downloaded.
    Config,
    /// The tokenizer, the chat templates and the generation settings as well.
    Tokenizer,
    /// The weights as well.
    Model,
}

/// The local folder of `model`, which is a folder or a hub id, and not a GGUF model.
///
/// Once a branch's `config.json` is cached, the branch stays on that commit. A folder has no
/// revisions, so as in transformers `options.revision` does not apply to one. Files in a cache are
/// checked, whether they are named by id or by path.
pub fn fetch(model: &str, scope: FetchScope, options: &HubOptions) -> Result<PathBuf, HubError> {
    if Path::new(model).is_dir() {
        return check_folder(Path::new(model), scope, &HubSettings::for_paths(options)?)
            .map(|()| model.into());
    } else if gguf::is_file_or_tag(model) {
        return Err(HubError::GgufForTask(model.into()));
    } else if Path::new(model).is_file() {
        return Err(HubError::NotAFolder(model.into()));
    }
    fetch_repo(model, scope, &HubSettings::from_env(options)?)
}

pub(super) fn fetch_repo(
    model: &str,
    scope: FetchScope,
    settings: &HubSettings,
) -> Result<PathBuf, HubError> {
    validate::check_repo_id(model)?;
    let (repo, revision) = (Repo::new(&settings.cache, model), settings.revision()?);
    let found = repo.find(&revision);
    if found.is_none() && settings.offline {
        return Err(repo.revision_not_cached(&revision));
    }
    let cached = found.filter(|snapshot| snapshot.has(CONFIG));
    cached.iter().try_for_each(|snapshot| check_folder(&snapshot.folder, scope, settings))?;
    let state = match &cached {
        None => SnapshotState::Missing(CONFIG.into()),
        Some(snapshot) if scope == FetchScope::Config => llm_files::state_of_config(snapshot),
        Some(snapshot) => llm_files::state(snapshot)?,
    };
    match (state, &cached) {
        (SnapshotState::Complete, Some(snapshot)) => Ok(snapshot.folder.clone()),
        (SnapshotState::MaybeMissing(_), Some(snapshot)) if settings.offline => {
            Ok(snapshot.folder.clone())
        }
        (SnapshotState::Missing(name), _) if settings.offline => {
            let is_dangling = cached.as_ref().is_some_and(|it| it.folder.join(&name).is_symlink());
            let problem = if is_dangling { "links to a deleted blob" } else { "is missing" };
            Err(repo.not_cached(format!("{name} {problem}")))
        }
        (SnapshotState::MaybeMissing(name), Some(snapshot)) => {
            let client = Client::new(settings, model)?;
            let warn_and_skip = |error: HubError| {
                tracing::warn!("using the cached {model} without {name}: {error}")
            };
            let listing = client.list_cached(&snapshot.commit, &revision);
            listing.iter().try_for_each(|it| gguf::reject_gguf_only(model, &it.names))?;
            match listing {
                // A cache that holds only the configuration may be read-only.
                Ok(listing) if scope == FetchScope::Config => {
                    download_scope(&client, snapshot, &listing, scope)
                        .unwrap_or_else(warn_and_skip);
                }
                Ok(listing) => download_scope(&client, snapshot, &listing, scope)?,
                Err(error) => warn_and_skip(error),
            }
            Ok(snapshot.folder.clone())
        }
        (_, pinned) => {
            let client = Client::new(settings, model)?;
            download_missing(&client, &repo, &revision, pinned.as_ref(), scope)
        }
    }
}

/// Verifies the needed files that are present. A file that names others is verified before it is
/// read.
fn check_folder(folder: &Path, scope: FetchScope, settings: &HubSettings) -> Result<(), HubError> {
    let check =
        |names: FileNames| integrity::check(names.iter().map(|it| folder.join(it)), settings);
    let entries = cache::entries(folder);
    check([CONFIG.into()].into())?;
    check(llm_files::weight_metadata_files(folder, &entries))?;
    if scope == FetchScope::Config {
        return Ok(());
    }
    integrity::check(llm_files::settings_files(folder), settings)?;
    if scope == FetchScope::Tokenizer {
        return Ok(());
    }
    let entry = llm_files::weights_entry_point(folder, &entries);
    check(llm_files::head_files(folder, &entries))?;
    check(entry.and_then(|entry| llm_files::weight_files(folder, &entry).ok()).unwrap_or_default())
}

/// Downloads what the `pinned` snapshot lacks, or else the hub's current commit of `revision`.
fn download_missing(
    client: &Client,
    repo: &Repo,
    revision: &Revision,
    pinned: Option<&Snapshot>,
    scope: FetchScope,
) -> Result<PathBuf, HubError> {
    let listing = match pinned {
        None => client.list_repo(revision)?,
        Some(snapshot) => client.list_cached(&snapshot.commit, revision)?,
    };
    gguf::reject_gguf_only(client.model, &listing.names)?;
    let snapshot = repo.snapshot(&listing.commit);
    if pinned.is_none() {
        ensure_cached(client, &snapshot, [CONFIG.into()])?;
        snapshot.set_ref(revision)?;
    }
    download_scope(client, &snapshot, &listing, scope)?;
    Ok(snapshot.folder)
}

fn download_scope(
    client: &Client,
    snapshot: &Snapshot,
    listing: &RepoListing,
    scope: FetchScope,
) -> Result<(), HubError> {
    let RepoListing { names, files, .. } = listing;
    if !snapshot.uses_links() {
        // Nothing else would say which checksums the files must have.
        snapshot.save_listing(files)?;
    }
    ensure_cached(client, snapshot, llm_files::weight_metadata_files(&snapshot.folder, names))?;
    for name in QUANTIZATION_FILES.into_iter().filter(|name| !names.contains(*name)) {
        snapshot.mark_no_exist(name);
    }
    match scope {
        FetchScope::Config => Ok(()),
        FetchScope::Tokenizer => ensure_cached(client, snapshot, llm_files::auxiliary_files(names)),
        FetchScope::Model => download_model(client, snapshot, names),
    }
}

fn download_model(
    client: &Client,
    snapshot: &Snapshot,
    listing: &FileNames,
) -> Result<(), HubError> {
    let Some(entry) = llm_files::weights_entry_point(&snapshot.folder, listing) else {
        let found = listing
            .iter()
            .find(|name| name.ends_with(".bin"))
            .map(|name| format!(", only {name:?}"));
        let found = found.unwrap_or(" under a usual name".into());
        return Err(HubError::NoSafetensors { model: client.model.into(), found });
    };
    for name in llm_files::OPTIONAL.into_iter().filter(|name| !listing.contains(*name)) {
        snapshot.mark_no_exist(name);
    }
    // The weights come last, so that a snapshot that has them has everything.
    ensure_cached(client, snapshot, llm_files::auxiliary_files(listing))?;
    if !llm_files::is_index(&entry) {
        ensure_cached(client, snapshot, llm_files::head_index(&snapshot.folder, listing))?;
        ensure_cached(client, snapshot, llm_files::head_files(&snapshot.folder, listing))?;
    }
    ensure_cached(client, snapshot, llm_files::weight_files(&snapshot.folder, &entry)?)
}
