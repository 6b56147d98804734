use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::{env, thread};

use super::cache::{Names, Repo, Snapshot};
use super::client::{Client, Listing};
use super::download::download;
use super::progress::Progress;
use super::settings::Settings;
use super::wanted::{self, CONFIG, State};
use super::{HubError, HubOptions, names};

const CONNECTIONS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// `config.json` alone: enough to plan, or to refuse before any weights arrive.
    Config,
    /// The tokenizer, the chat templates, the generation settings and the weights as well.
    Model,
}

/// The local folder of `model`, which is a folder or a hub id.
///
/// Once a model's `config.json` is cached, the model stays on that commit.
pub fn fetch(model: &str, need: Need, options: &HubOptions) -> Result<PathBuf, HubError> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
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
    names::check_repo_id(model)?;
    let repo = Repo::new(&settings.cache, model);
    let cached = repo.main().filter(|snapshot| snapshot.has(CONFIG));
    let state = match &cached {
        None => State::Lacks(CONFIG.into()),
        Some(_) if need == Need::Config => State::Complete,
        Some(snapshot) => wanted::state(snapshot)?,
    };
    match (state, &cached) {
        (State::Complete, Some(snapshot)) => Ok(snapshot.folder.clone()),
        (State::Unsure(_), Some(snapshot)) if settings.offline => Ok(snapshot.folder.clone()),
        (State::Lacks(name), _) if settings.offline => {
            let is_dangling = cached.as_ref().is_some_and(|it| it.folder.join(&name).is_symlink());
            let problem = if is_dangling { "links to a deleted blob" } else { "is missing" };
            let (cache, lack) = (settings.cache.clone(), format!("{name} {problem}"));
            Err(HubError::NotCached { model: model.into(), cache, lack })
        }
        (State::Unsure(name), Some(snapshot)) => {
            let client = Client::new(settings, model)?;
            match client.list(&snapshot.commit) {
                Ok(listing) => bring_model(&client, snapshot, &listing.names)?,
                Err(error) => tracing::warn!("using the cached {model} without {name}: {error}"),
            }
            Ok(snapshot.folder.clone())
        }
        (_, pinned) => complete(&Client::new(settings, model)?, &repo, pinned.as_ref(), need),
    }
}

/// Downloads what the `pinned` snapshot lacks, or else the head of `main`.
fn complete(
    client: &Client,
    repo: &Repo,
    pinned: Option<&Snapshot>,
    need: Need,
) -> Result<PathBuf, HubError> {
    let Listing { commit, names, .. } = match pinned {
        None => client.list("main")?,
        Some(snapshot) => client.list(&snapshot.commit).map_err(|error| match error {
            HubError::NotFound(model) => {
                let (commit, folder) = (snapshot.commit.clone(), repo.folder.clone());
                HubError::CommitGone { model, commit, folder }
            }
            other => other,
        })?,
    };
    let snapshot = repo.snapshot(&commit);
    if pinned.is_none() {
        bring(client, &snapshot, [CONFIG.into()])?;
        snapshot.make_main()?;
    }
    if need == Need::Model {
        bring_model(client, &snapshot, &names)?;
    }
    Ok(snapshot.folder)
}

fn bring_model(client: &Client, snapshot: &Snapshot, listing: &Names) -> Result<(), HubError> {
    let Some(entry) = wanted::weights_entry(snapshot, listing) else {
        let is_other_format = |name: &&String| name.ends_with(".bin") || name.ends_with(".gguf");
        let found = listing.iter().find(is_other_format).map(|name| format!(", only {name:?}"));
        let found = found.unwrap_or(" under a usual name".into());
        return Err(HubError::NoSafetensors { model: client.model.into(), found });
    };
    for name in wanted::OPTIONAL.into_iter().filter(|name| !listing.contains(*name)) {
        snapshot.mark_absent(name);
    }
    // The weights come last, so that a snapshot that has them has everything.
    let index = wanted::is_index(&entry).then(|| entry.clone());
    bring(client, snapshot, wanted::companions(listing).into_iter().chain(index))?;
    bring(client, snapshot, wanted::weight_files(snapshot, &entry)?)
}

/// Downloads those of `names` that the snapshot lacks.
pub(super) fn bring(
    client: &Client,
    snapshot: &Snapshot,
    names: impl IntoIterator<Item = String>,
) -> Result<(), HubError> {
    let missing: Vec<String> = names.into_iter().filter(|name| !snapshot.has(name)).collect();
    let files = in_parallel(&missing, |name| client.describe(&snapshot.commit, name))?;
    let total = files.iter().map(|file| file.size).fold(0, u64::saturating_add);
    let progress = Progress::new(client.model, total);
    in_parallel(&files, |file| {
        download(client, snapshot.repo, file, &mut progress.share())?;
        snapshot.link(&file.name, &file.hash)
    })?;
    Ok(())
}

/// The results of `work`, in any order. Nothing new starts after the first error.
fn in_parallel<T: Sync, U: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<U, HubError> + Sync,
) -> Result<Vec<U>, HubError> {
    let (queue, failure) = (Mutex::new(items.iter()), OnceLock::new());
    let next = || queue.lock().ok()?.next().filter(|_| failure.get().is_none());
    let drain = || {
        let done = std::iter::from_fn(next).map(&work);
        done.filter_map(|result| result.map_err(|error| failure.set(error)).ok())
            .collect::<Vec<U>>()
    };
    let results = thread::scope(|scope| {
        let workers: Vec<_> =
            (0..CONNECTIONS.min(items.len())).map(|_| scope.spawn(drain)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a download panicked")).collect()
    });
    failure.into_inner().map_or(Ok(results), Err)
}
