//! Tests of finding and repairing damaged files in the cache.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde_json::json;

use super::fixture::{Fixture, INDEX, WEIGHTS};
use super::mock_hub::{Fault, MODEL};
use super::revisions::commit;
use crate::models::hub::top_level::download_top_level_with;
use crate::models::hub::{FetchScope, HubError, HubOptions, fetch};

/// Keeps the file's size and its time of modification.
fn overwrite(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[0; 4], 2).unwrap();
    file.set_modified(modified).unwrap();
}

fn truncate(path: &Path) {
    File::options().write(true).open(path).unwrap().set_len(3).unwrap();
}

fn record_of(link: &Path) -> PathBuf {
    let hash = fs::read_link(link).unwrap().file_name().unwrap().to_owned();
    link.with_file_name("../../.crynux-launch/hashed").join(hash).with_extension("json")
}

/// Damages the file without a change of its recorded stamp, as a failing disk does.
fn corrupt_silently(link: &Path, record: &Path, format_version: u32) {
    overwrite(link);
    let file = link.metadata().unwrap();
    let stamp = json!({
        "format_version": format_version, "size": file.len(),
        "mtime": [file.mtime(), file.mtime_nsec()], "ctime": [file.ctime(), file.ctime_nsec()],
    });
    assert!(record.is_file());
    fs::write(record, stamp.to_string()).unwrap();
}

#[track_caller]
fn assert_damaged(result: Result<PathBuf, HubError>, name: &str) {
    let is_named = matches!(&result, Err(HubError::Damaged { path, .. }) if path.ends_with(name));
    assert!(is_named, "{name}: {result:?}");
}

#[test]
fn any_damaged_file_is_named_offline_and_replaced_online() {
    let mut fixture = Fixture::new();
    let names = ["config.json", "tokenizer.json", INDEX, "1.safetensors", "2.safetensors"];
    names[3..].iter().for_each(|name| fixture.publish(name, *name));
    fixture.publish_index([names[3], names[4]]);
    let folder = fixture.fetch(FetchScope::Model).unwrap();
    for (name, damage) in names.iter().flat_map(|name| [overwrite, truncate].map(|it| (name, it))) {
        damage(&folder.join(name));
        fixture.settings.offline = true;
        assert_eq!(
            fixture.requests_during(|| assert_damaged(fixture.fetch(FetchScope::Model), name)),
            0
        );
        fixture.settings.offline = false;
        fixture.assert_contains(&fixture.fetch(FetchScope::Model).unwrap(), &names);
    }
    assert_eq!(fixture.offsets().len(), 2 + 4);
}

#[test]
fn a_load_trusts_a_hash_record_and_a_download_does_not() {
    let mut fixture = Fixture::new();
    let weights = fixture.fetch(FetchScope::Model).unwrap().join(WEIGHTS);
    corrupt_silently(&weights, &record_of(&weights), 1);
    assert_eq!(fixture.requests_during(|| drop(fixture.fetch(FetchScope::Model).unwrap())), 0);
    fixture.settings.rehash_before = Some(Instant::now());
    fixture.assert_fetches_the_model();

    corrupt_silently(&weights, &record_of(&weights), 1);
    download_top_level_with(MODEL, &fixture.settings).unwrap();
    assert!(fs::read(&weights).unwrap() == fixture.hub.state().files[WEIGHTS]);
}

#[test]
fn without_a_record_of_this_version_a_file_is_hashed() {
    let fixture = Fixture::new();
    let weights = fixture.fetch(FetchScope::Model).unwrap().join(WEIGHTS);
    corrupt_silently(&weights, &record_of(&weights), 2);
    fixture.assert_fetches_the_model();

    fs::remove_file(record_of(&weights)).unwrap();
    File::open(&weights).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(fixture.requests_during(|| fixture.assert_fetches_the_model()), 0);
    assert!(record_of(&weights).is_file());
}

#[test]
fn a_read_only_cache_has_its_records_in_the_launcher_cache() {
    let fixture = Fixture::new();
    let repo = fixture.settings.cache.join("models--owner--tiny");
    fs::create_dir_all(&repo).unwrap();
    // Permissions would not stop root.
    fs::write(repo.join(".crynux-launch"), "").unwrap();
    let weights = fixture.fetch(FetchScope::Model).unwrap().join(WEIGHTS);

    let own = fixture.settings.launcher_cache.as_ref().unwrap().join("hashed");
    let own = fs::read_dir(own).unwrap().next().unwrap().unwrap().path();
    corrupt_silently(&weights, &own.join(record_of(&weights).file_name().unwrap()), 1);
    assert_eq!(fixture.requests_during(|| drop(fixture.fetch(FetchScope::Model).unwrap())), 0);
}

#[test]
fn a_damaged_blob_is_not_linked_again() {
    let fixture = Fixture::new();
    let weights = fixture.fetch(FetchScope::Model).unwrap().join(WEIGHTS);
    overwrite(&weights);
    fs::remove_file(weights).unwrap();
    fixture.assert_fetches_the_model();
}

#[test]
fn a_failed_repair_names_the_file_and_its_cause() {
    let fixture = Fixture::new();
    overwrite(&fixture.fetch(FetchScope::Model).unwrap().join(WEIGHTS));
    fixture.hub.state().faults = vec![Fault::FlipAByte; 2];
    let error = fixture.fetch(FetchScope::Model).unwrap_err().to_string();
    assert!(error.contains("model.safetensors is damaged") && error.contains("twice"), "{error}");
    fixture.assert_fetches_the_model();
}

#[test]
fn an_edited_blob_is_backed_up_and_a_users_own_file_is_left_alone() {
    let fixture = Fixture::new();
    fixture.hub.state().lists_hashes = true;
    let folder = download_top_level_with(MODEL, &fixture.settings).unwrap().folder;
    let config = folder.join("config.json");
    fs::write(&config, "{}").unwrap();
    fixture.fetch(FetchScope::Config).unwrap();
    let kept = folder.join("../../.crynux-launch/replaced/config.json");
    assert_eq!(fs::read(kept).unwrap(), b"{}");
    assert_eq!(fs::read(&config).unwrap(), fixture.hub.state().files["config.json"]);

    fs::remove_file(&config).unwrap();
    fs::write(&config, "{}").unwrap();
    download_top_level_with(MODEL, &fixture.settings).unwrap();
    assert_eq!(fs::read(config).unwrap(), b"{}");
}

#[test]
fn a_cache_without_links_is_checked_against_the_hubs_checksums() {
    for (lists_hashes, lists_commits) in [(true, true), (false, true), (false, false)] {
        let mut fixture = Fixture::new();
        fixture.hub.state().lists_hashes = lists_hashes;
        fixture.hub.state().lost_commits.extend((!lists_commits).then(|| commit('a')));
        let folder = fixture.fetch(FetchScope::Model).unwrap();
        for link in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
            fs::rename(link.canonicalize().unwrap(), link).unwrap();
        }
        overwrite(&folder.join(WEIGHTS));
        fixture.settings.rehash_before = Some(Instant::now());
        fixture.assert_fetches_the_model();

        fixture.settings.rehash_before = None;
        truncate(&folder.join("tokenizer.json"));
        fixture.assert_fetches_the_model();
    }
}

#[test]
fn weights_that_were_written_through_their_link_are_all_kept() {
    let fixture = Fixture::new();
    let link = fixture.fetch(FetchScope::Model).unwrap().join(WEIGHTS);
    for tuned in ["first", "second"] {
        fs::write(&link, tuned).unwrap();
        fixture.assert_fetches_the_model();
    }
    let kept = link.ancestors().nth(3).unwrap().join(".crynux-launch/replaced").join(WEIGHTS);
    let both = [kept.clone(), kept.with_added_extension("2")].map(|it| fs::read(it).unwrap());
    assert_eq!(both, [&b"first"[..], b"second"]);
}

#[test]
fn a_blob_that_links_to_a_shared_store_is_checked() {
    let fixture = Fixture::new();
    let blob = fixture.fetch(FetchScope::Model).unwrap().join(WEIGHTS).canonicalize().unwrap();
    let stored = fixture.settings.cache.join("blobs/ff").join("f".repeat(64));
    fs::create_dir_all(stored.parent().unwrap()).unwrap();
    fs::rename(&blob, &stored).unwrap();
    symlink(&stored, blob).unwrap();
    assert_eq!(fixture.requests_during(|| fixture.assert_fetches_the_model()), 0);
    overwrite(&stored);
    fixture.assert_fetches_the_model();
}

#[test]
fn every_path_into_a_cache_is_checked() {
    let (fixture, own) = (Fixture::new(), tempfile::tempdir().unwrap());
    let snapshot = fixture.fetch(FetchScope::Model).unwrap();
    let alias = own.path().join("alias");
    symlink(&snapshot, &alias).unwrap();
    symlink(snapshot.join(WEIGHTS), own.path().join(WEIGHTS)).unwrap();
    overwrite(&snapshot.join(WEIGHTS));
    let options = HubOptions { offline: true, ..HubOptions::default() };
    for folder in [&snapshot, &alias, own.path()] {
        assert_damaged(fetch(folder.to_str().unwrap(), FetchScope::Model, &options), WEIGHTS);
    }
}

#[test]
fn a_caller_that_cannot_wait_has_a_large_file_hashed_in_the_background() {
    let mut fixture = Fixture::new();
    let weights = fixture.fetch(FetchScope::Model).unwrap().join(WEIGHTS);
    overwrite(&weights);
    (fixture.settings.hash_later_above, fixture.settings.offline) = (Some(1000), true);
    let is_unchecked = |it: &Result<_, _>| matches!(it, Err(HubError::Unchecked(_)));
    assert!(is_unchecked(&fixture.fetch(FetchScope::Model)));
    let retries = (0..6000).map(|_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        fixture.fetch(FetchScope::Model)
    });
    assert_damaged(retries.into_iter().find(|it| !is_unchecked(it)).unwrap(), WEIGHTS);
}
