//! Checks cached files before they are read, and has the damaged ones downloaded again.

use std::fs;
use std::os::unix::fs::MetadataExt;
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
            learn_checksums(files, settings)?;
        }
        repair(&damaged(files, settings)?, settings)?;
    }
    Ok(())
}

/// Only the hub knows them for a snapshot that has neither links nor a saved list of files.
fn learn_checksums(files: &[CachedFile], settings: &Settings) -> Result<(), HubError> {
    let snapshot = files[0].snapshot();
    if snapshot.uses_links() || snapshot.saved_listing().is_some() {
        return Ok(());
    }
    let client = Client::new(settings, &snapshot.repo.id)?;
    let listing = client.list(&snapshot.commit)?;
    snapshot.save_listing(&listing.files)?;
    // A mirror may list only names.
    let is_unknown =
        |file: &&CachedFile| file.checksum().is_none() && listing.names.contains(&file.name);
    let unknown = Vec::from_iter(files.iter().filter(is_unknown));
    snapshot.note_hashes(&in_parallel(&unknown, |file| client.describe(&file.commit, &file.name))?)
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

/// What looks like damage may be someone's edit or fine-tune, written through the link.
fn keep_copy(file: &CachedFile) -> Option<PathBuf> {
    let (blob, first) = (
        file.path().canonicalize().ok()?,
        file.repo.own_folder().join("replaced").join(&file.name),
    );
    let inode = blob.metadata().ok()?.ino();
    let later = (2..).map(|number: u32| first.with_added_extension(number.to_string()));
    let mut copies = [first.clone()].into_iter().chain(later);
    // An earlier repair that failed may have kept this very file.
    let copy = copies.find(|copy| !copy.metadata().is_ok_and(|kept| kept.ino() != inode))?;
    let keep = || fs::hard_link(&blob, &copy).or_else(|_| fs::copy(&blob, &copy).map(drop));
    (copy.exists() || make_parent(&copy).and_then(|_| keep()).is_ok()).then_some(copy)
}
