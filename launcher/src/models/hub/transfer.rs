//! Downloads several files into a snapshot, after checking that the disk has space for them.

use std::collections::BTreeMap;

use super::cache::{Repo, Snapshot};
use super::client::Client;
use super::download::{bytes_missing, download};
use super::parallel::in_parallel;
use super::progress::{Activity, Progress};
use super::{HubError, integrity};
use crate::util::units::Bytes;

/// Downloads the files in `names` that are missing from the snapshot, or damaged.
pub(super) fn ensure_cached(
    client: &Client,
    snapshot: &Snapshot,
    names: impl IntoIterator<Item = String>,
) -> Result<(), HubError> {
    let (present, missing): (Vec<_>, Vec<_>) = names.into_iter().partition(|it| snapshot.has(it));
    integrity::check(present.iter().map(|name| snapshot.folder.join(name)), client.settings)?;
    transfer(client, snapshot, &missing)
}

pub(super) fn transfer(
    client: &Client,
    snapshot: &Snapshot,
    names: &[String],
) -> Result<(), HubError> {
    let files = in_parallel(names, |name| client.file_metadata(&snapshot.commit, name))?;
    // Files with equal bytes share a blob.
    let missing_bytes = in_parallel(&files, |file| {
        Ok((file.hash.clone(), bytes_missing(client, snapshot.repo, file)?))
    })?;
    let missing_bytes =
        BTreeMap::from_iter(missing_bytes).into_values().fold(0, u64::saturating_add);
    require_free_space(snapshot.repo, missing_bytes)?;

    let total = files.iter().map(|file| file.size).fold(0, u64::saturating_add);
    let progress = Progress::new(Activity::Download, client.model, total);
    in_parallel(&files, |file| download(client, snapshot, file, &mut progress.for_file()))?;
    Ok(())
}

fn require_free_space(repo: &Repo, needed: u64) -> Result<(), HubError> {
    let blobs = repo.folder.join("blobs");
    let volume = blobs.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
    let free = volume.map(|volume| volume.f_bavail * volume.f_frsize);
    // Some file systems always report 0. A disk that is really full fails the first write.
    match free.filter(|free| (1..needed).contains(free)) {
        None => Ok(()),
        Some(free) => Err(HubError::NoSpace {
            model: repo.id.clone(),
            folder: repo.folder.clone(),
            needed: Bytes(needed),
            free: Bytes(free),
        }),
    }
}
