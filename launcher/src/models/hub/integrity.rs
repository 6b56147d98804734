//! Verifies cached files before they are read, and downloads the damaged ones again.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fs, thread};

use super::cache::make_parent;
use super::cached_file::CachedFile;
use super::client::Client;
use super::parallel::in_parallel;
use super::progress::{Activity, Progress};
use super::revision::Revision;
use super::settings::HubSettings;
use super::transfer::transfer;
use super::{HubError, HubOptions};
use crate::models::gguf::file_names::is_gguf;

/// Verifies a file given by its path. A file outside any cache always passes.
pub fn check_file(path: &Path, options: &HubOptions) -> Result<(), HubError> {
    check([path.into()], &HubSettings::for_paths(options)?)
}

/// Verifies and repairs these files. Paths that are missing or outside any cache are skipped.
pub(super) fn check(
    paths: impl IntoIterator<Item = PathBuf>,
    settings: &HubSettings,
) -> Result<(), HubError> {
    let files: Vec<_> = paths.into_iter().filter_map(|path| CachedFile::at(&path)).collect();
    let same_snapshot =
        |a: &CachedFile, b: &CachedFile| (&a.repo.folder, &a.commit) == (&b.repo.folder, &b.commit);
    for files in files.chunk_by(same_snapshot) {
        if settings.rehash_before.is_some() && !settings.offline {
            fetch_checksums(files, settings)?;
        }
        repair(&damaged(files, settings)?, settings)?;
    }
    Ok(())
}

/// Fetches the checksums of a snapshot that has neither symlinks nor a saved listing.
fn fetch_checksums(files: &[CachedFile], settings: &HubSettings) -> Result<(), HubError> {
    let snapshot = files[0].snapshot();
    if snapshot.uses_links() || snapshot.saved_listing().is_some() {
        return Ok(());
    }
    let client = Client::new(settings, &snapshot.repo.id)?;
    let listing = client.list_cached(&snapshot.commit, &settings.revision()?)?;
    snapshot.save_listing(&listing.files)?;
    // A mirror may list only names.
    let is_unknown =
        |file: &&CachedFile| file.checksum().is_none() && listing.names.contains(&file.name);
    let unknown = Vec::from_iter(files.iter().filter(is_unknown));
    snapshot
        .save_hashes(&in_parallel(&unknown, |file| client.file_metadata(&file.commit, &file.name))?)
}

/// The files that fail their checksums. `files` is not empty, and lies in one snapshot.
fn damaged<'a>(
    files: &'a [CachedFile],
    settings: &HubSettings,
) -> Result<Vec<&'a CachedFile>, HubError> {
    let (mut damaged, mut unhashed, mut bytes) = (Vec::new(), Vec::new(), 0);
    for (file, hash) in files.iter().filter_map(|file| Some((file, file.checksum()?))) {
        match file.blob(&hash, settings).cached_result() {
            Some(true) => {}
            Some(false) => damaged.push(file),
            None => {
                bytes += file.path().metadata().map_or(0, |it| it.len());
                unhashed.push((file, hash));
            }
        }
    }
    if settings.hash_later_above.is_some_and(|limit| bytes > limit) {
        check_in_background(unhashed.iter().map(|(file, _)| file.path()).collect(), settings);
        return Err(HubError::Unchecked(files[0].repo.id.clone()));
    }
    let progress = Progress::new(Activity::Check, &files[0].repo.id, bytes);
    let found = in_parallel(&unhashed, |(file, hash)| {
        let mut file_progress = progress.for_file();
        let is_intact = file.blob(hash, settings).is_intact(|length| file_progress.set(length))?;
        Ok((!is_intact).then_some(*file))
    })?;
    damaged.extend(found.into_iter().flatten());
    damaged.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(damaged)
}

/// One check runs at a time. Its results are saved, where the next fetch finds them.
fn check_in_background(paths: Vec<PathBuf>, settings: &HubSettings) {
    static RUNNING: Mutex<()> = Mutex::new(());
    let mut settings = settings.clone();
    (settings.hash_later_above, settings.offline) = (None, true);
    thread::spawn(move || RUNNING.try_lock().map(|_running| drop(check(paths, &settings))).is_ok());
}

/// A damaged file stays until its replacement is complete.
fn repair(damaged: &[&CachedFile], settings: &HubSettings) -> Result<(), HubError> {
    let Some(first) = damaged.first() else { return Ok(()) };
    let model = &first.repo.id;
    let failure = |remedy| HubError::Damaged { path: first.path(), remedy };
    if settings.offline {
        let is_main =
            first.repo.find(&Revision::main()).is_some_and(|it| it.commit == first.commit);
        let option = if is_main { String::new() } else { format!(" --revision {}", first.commit) };
        let tag = if is_gguf(&first.name) { format!(":{}", first.name) } else { String::new() };
        return Err(failure(format!(
            "nothing is downloaded while offline; `crynux-launch download {model}{tag}{option}` repairs it"
        )));
    }
    for file in damaged {
        let kept = back_up(file).map(|copy| format!(", and keeping it as {}", copy.display()));
        let (name, kept) = (&file.name, kept.unwrap_or_default());
        tracing::warn!("the cached {name} of {model} is damaged; downloading it again{kept}");
    }
    let names: Vec<_> = damaged.iter().map(|file| file.name.clone()).collect();
    Client::new(settings, model)
        .and_then(|client| transfer(&client, &first.snapshot(), &names))
        .map_err(|error| failure(format!("it cannot be replaced: {error}")))
}

/// Backs a file up before it is replaced. What looks like damage may be someone's edit or
/// fine-tune, written through the link.
fn back_up(file: &CachedFile) -> Option<PathBuf> {
    let (blob, first) = (
        file.path().canonicalize().ok()?,
        file.repo.metadata_folder().join("replaced").join(&file.name),
    );
    let inode = blob.metadata().ok()?.ino();
    let later = (2..).map(|number: u32| first.with_added_extension(number.to_string()));
    let mut copies = [first.clone()].into_iter().chain(later);
    // An earlier repair that failed may have kept this very file.
    let copy = copies.find(|copy| !copy.metadata().is_ok_and(|kept| kept.ino() != inode))?;
    let keep = || fs::hard_link(&blob, &copy).or_else(|_| fs::copy(&blob, &copy).map(drop));
    (copy.exists() || make_parent(&copy).and_then(|_| keep()).is_ok()).then_some(copy)
}
