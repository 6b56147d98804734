//! Several files into a snapshot, once it is known that the disk has room for them.

use std::collections::BTreeMap;
use std::ffi::CString;

use super::cache::{Repo, Snapshot};
use super::client::Client;
use super::download::{bytes_lacking, download};
use super::parallel::in_parallel;
use super::progress::{Activity, Progress};
use super::{HubError, integrity};
use crate::util::os;
use crate::util::units::Bytes;

/// Downloads those of `names` that the snapshot lacks, or has damaged.
pub(super) fn bring(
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
    let files = in_parallel(names, |name| client.describe(&snapshot.commit, name))?;
    // Files with equal bytes share a blob.
    let lacking = in_parallel(&files, |file| {
        Ok((file.hash.clone(), bytes_lacking(client, snapshot.repo, file)?))
    })?;
    let lacking = BTreeMap::from_iter(lacking).into_values().fold(0, u64::saturating_add);
    require_room(snapshot.repo, lacking)?;

    let total = files.iter().map(|file| file.size).fold(0, u64::saturating_add);
    let progress = Progress::new(Activity::Download, client.model, total);
    in_parallel(&files, |file| download(client, snapshot, file, &mut progress.share()))?;
    Ok(())
}

fn require_room(repo: &Repo, needed: u64) -> Result<(), HubError> {
    let blobs = repo.folder.join("blobs");
    let free = blobs.ancestors().find_map(|folder| {
        os::free_bytes(&CString::new(folder.as_os_str().as_encoded_bytes()).ok()?)
    });
    // Some file systems always say 0. A disk that is really full fails the first write.
    match free.filter(|free| (1..needed).contains(free)) {
        None => Ok(()),
        Some(free) => Err(HubError::NoRoom {
            model: repo.id.clone(),
            folder: repo.folder.clone(),
            needed: Bytes(needed),
            free: Bytes(free),
        }),
    }
}
