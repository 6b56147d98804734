use std::env;
use std::path::{Path, PathBuf};

use super::cache::{self, Names, Repo, Snapshot};
use super::client::{Client, Listing};
use super::llm_files::{self, CONFIG, State};
use super::settings::Settings;
use super::transfer::bring;
use super::{HubError, HubOptions, integrity, validate};
use crate::models::QUANTISATION_FILES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// `config.json`, the weights' index and a quantiser's settings: enough to plan, or to refuse before any weights arrive.
    Config,
    /// The tokenizer, the chat templates, the generation settings and the weights as well.
    Model,
}

/// The local folder of `model`, which is a folder or a hub id.
///
/// Once a model's `config.json` is cached, the model stays on that commit. Files in a cache are
/// checked, however they are named.
pub fn fetch(model: &str, need: Need, options: &HubOptions) -> Result<PathBuf, HubError> {
    if Path::new(model).is_dir() {
        return check_folder(Path::new(model), need, &Settings::for_paths(options)?)
            .map(|()| model.into());
    } else if Path::new(model).is_file() {
        return Err(HubError::NotAFolder(model.into()));
    }
    fetch_repo(model, need, &Settings::new(options, |name| env::var_os(name))?)
}

pub(super) fn fetch_repo(
    model: &str,
    need: Need,
    settings: &Settings,
) -> Result<PathBuf, HubError> {
    validate::check_repo_id(model)?;
    let repo = Repo::new(&settings.cache, model);
    let cached = repo.main().filter(|snapshot| snapshot.has(CONFIG));
    cached.iter().try_for_each(|snapshot| check_folder(&snapshot.folder, need, settings))?;
    let state = match &cached {
        None => State::Lacks(CONFIG.into()),
        Some(snapshot) if need == Need::Config => llm_files::state_of_config(snapshot),
        Some(snapshot) => llm_files::state(snapshot)?,
    };
    match (state, &cached) {
        (State::Complete, Some(snapshot)) => Ok(snapshot.folder.clone()),
        (State::Unsure(_), Some(snapshot)) if settings.offline => Ok(snapshot.folder.clone()),
        (State::Lacks(name), _) if settings.offline => {
            let is_dangling = cached.as_ref().is_some_and(|it| it.folder.join(&name).is_symlink());
            let problem = if is_dangling { "links to a deleted blob" } else { "is missing" };
            Err(repo.not_cached(format!("{name} {problem}")))
        }
        (State::Unsure(name), Some(snapshot)) => {
            let client = Client::new(settings, model)?;
            let go_without = |error: HubError| {
                tracing::warn!("using the cached {model} without {name}: {error}")
            };
            match client.list(&snapshot.commit) {
                // A cache that holds only the configuration may be read-only.
                Ok(listing) if need == Need::Config => {
                    bring_needed(&client, snapshot, &listing, need).unwrap_or_else(go_without);
                }
                Ok(listing) => bring_needed(&client, snapshot, &listing, need)?,
                Err(error) => go_without(error),
            }
            Ok(snapshot.folder.clone())
        }
        (_, pinned) => complete(&Client::new(settings, model)?, &repo, pinned.as_ref(), need),
    }
}

/// Checks those of the needed files that are there, each before it is read for the names of others.
fn check_folder(folder: &Path, need: Need, settings: &Settings) -> Result<(), HubError> {
    let check = |names: Names| integrity::check(names.iter().map(|it| folder.join(it)), settings);
    let entries = cache::entries(folder);
    check([CONFIG.into()].into())?;
    check(llm_files::descriptions(folder, &entries))?;
    if need == Need::Config {
        return Ok(());
    }
    integrity::check(llm_files::settings_files(folder), settings)?;
    let entry = llm_files::weights_entry(folder, &entries);
    check(entry.and_then(|entry| llm_files::weight_files(folder, &entry).ok()).unwrap_or_default())
}

/// Downloads what the `pinned` snapshot lacks, or else the head of `main`.
fn complete(
    client: &Client,
    repo: &Repo,
    pinned: Option<&Snapshot>,
    need: Need,
) -> Result<PathBuf, HubError> {
    let listing = match pinned {
        None => client.list("main")?,
        Some(snapshot) => client.list(&snapshot.commit).map_err(|error| match error {
            HubError::NotFound { model, status: 401 | 404, .. } => {
                let (commit, folder) = (snapshot.commit.clone(), repo.folder.clone());
                HubError::CommitGone { model, commit, folder }
            }
            other => other,
        })?,
    };
    let snapshot = repo.snapshot(&listing.commit);
    if pinned.is_none() {
        bring(client, &snapshot, [CONFIG.into()])?;
        snapshot.make_main()?;
    }
    bring_needed(client, &snapshot, &listing, need)?;
    Ok(snapshot.folder)
}

fn bring_needed(
    client: &Client,
    snapshot: &Snapshot,
    listing: &Listing,
    need: Need,
) -> Result<(), HubError> {
    let Listing { names, files, .. } = listing;
    if !snapshot.uses_links() {
        // Nothing else would say which checksums the files must have.
        snapshot.save_listing(files)?;
    }
    bring(client, snapshot, llm_files::descriptions(&snapshot.folder, names))?;
    for name in QUANTISATION_FILES.into_iter().filter(|name| !names.contains(*name)) {
        snapshot.mark_absent(name);
    }
    if need == Need::Model { bring_model(client, snapshot, names) } else { Ok(()) }
}

fn bring_model(client: &Client, snapshot: &Snapshot, listing: &Names) -> Result<(), HubError> {
    let Some(entry) = llm_files::weights_entry(&snapshot.folder, listing) else {
        let is_other_format = |name: &&String| name.ends_with(".bin") || name.ends_with(".gguf");
        let found = listing.iter().find(is_other_format).map(|name| format!(", only {name:?}"));
        let found = found.unwrap_or(" under a usual name".into());
        return Err(HubError::NoSafetensors { model: client.model.into(), found });
    };
    for name in llm_files::OPTIONAL.into_iter().filter(|name| !listing.contains(*name)) {
        snapshot.mark_absent(name);
    }
    // The weights come last, so that a snapshot that has them has everything.
    bring(client, snapshot, llm_files::companions(listing))?;
    bring(client, snapshot, llm_files::weight_files(&snapshot.folder, &entry)?)
}
