//! Checks cached files before they are read, and has the damaged ones downloaded again.

use std::fs;
use std::path::{Path, PathBuf};

use super::cache::make_parent;
use super::cached_file::CachedFile;
use super::client::Client;
use super::parallel::in_parallel;
use super::progress::{Activity, Progress};
use super::settings::Settings;
use super::transfer::transfer;
use super::{HubError, HubOptions};

/// Checks a file that is found without its model's name. One outside a cache passes.
pub fn check_file(path: &Path, options: &HubOptions) -> Result<(), HubError> {
    check([path.into()], &Settings::for_paths(options)?)
}

/// Skips the paths that are absent, or that lead into no cache.
pub(super) fn check(
    paths: impl IntoIterator<Item = PathBuf>,
    settings: &Settings,
) -> Result<(), HubError> {
    let files: Vec<_> = paths.into_iter().filter_map(|path| CachedFile::at(&path)).collect();
    let same_snapshot =
        |a: &CachedFile, b: &CachedFile| (&a.repo.folder, &a.commit) == (&b.repo.folder, &b.commit);
    for files in files.chunk_by(same_snapshot) {
        if settings.rehash_before.is_some() && !settings.offline {
            learn_checksums(&files[0], settings)?;
        }
        repair(&damaged(files, settings)?, settings)?;
    }
    Ok(())
}

/// Only the hub knows them for a snapshot that has neither links nor a saved list of files.
fn learn_checksums(file: &CachedFile, settings: &Settings) -> Result<(), HubError> {
    let snapshot = file.snapshot();
    if snapshot.uses_links() || snapshot.saved_listing().is_some() {
        return Ok(());
    }
    snapshot.save_listing(&Client::new(settings, &file.repo.id)?.list(&file.commit)?.files)
}

/// `files` are of one snapshot, and there is at least one.
fn damaged<'a>(
    files: &'a [CachedFile],
    settings: &Settings,
) -> Result<Vec<&'a CachedFile>, HubError> {
    let (mut damaged, mut unread, mut bytes) = (Vec::new(), Vec::new(), 0);
    for (file, hash) in files.iter().filter_map(|file| Some((file, file.checksum()?))) {
        match file.blob(&hash, settings).verdict() {
            Some(true) => {}
            Some(false) => damaged.push(file),
            None => {
                bytes += file.path().metadata().map_or(0, |it| it.len());
                unread.push((file, hash));
            }
        }
    }
    let progress = Progress::new(Activity::Check, &files[0].repo.id, bytes);
    let found = in_parallel(&unread, |(file, hash)| {
        let mut share = progress.share();
        let is_intact = file.blob(hash, settings).is_intact(|length| share.set(length))?;
        Ok((!is_intact).then_some(*file))
    })?;
    damaged.extend(found.into_iter().flatten());
    damaged.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(damaged)
}

/// A damaged file stays until its replacement is whole.
fn repair(damaged: &[&CachedFile], settings: &Settings) -> Result<(), HubError> {
    let Some(first) = damaged.first() else { return Ok(()) };
    let model = &first.repo.id;
    let failure = |remedy| HubError::Damaged { path: first.path(), remedy };
    if settings.offline {
        return Err(failure(format!(
            "nothing is downloaded while offline; `crynux-launch download {model}` repairs it"
        )));
    }
    for file in damaged {
        let kept = keep_copy(file).map(|copy| format!(", and keeping it as {}", copy.display()));
        let (name, kept) = (&file.name, kept.unwrap_or_default());
        tracing::warn!("the cached {name} of {model} is damaged; downloading it again{kept}");
    }
    let names: Vec<_> = damaged.iter().map(|file| file.name.clone()).collect();
    Client::new(settings, model)
        .and_then(|client| transfer(&client, &first.snapshot(), &names))
        .map_err(|error| failure(format!("it cannot be replaced: {error}")))
}

/// What looks like damage to a settings file may be someone's edit.
fn keep_copy(file: &CachedFile) -> Option<PathBuf> {
    if !file.name.ends_with(".json") && !file.name.ends_with(".jinja") {
        return None;
    }
    let copy = file.repo.own_folder().join("replaced").join(&file.name);
    make_parent(&copy).and_then(|_| fs::copy(file.path(), &copy)).ok().map(|_| copy)
}
