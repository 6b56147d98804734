use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde_json::json;

use super::fixture::{INDEX, WEIGHTS, World};
use super::mock_hub::{Fault, MODEL};
use crate::models::hub::top_level::download_repo;
use crate::models::hub::{HubError, HubOptions, Need, fetch};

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

/// Damage that no stamp shows, as a failing disk does it.
fn rot(link: &Path, record: &Path, format_version: u32) {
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
    let mut world = World::new();
    let names = ["config.json", "tokenizer.json", INDEX, "1.safetensors", "2.safetensors"];
    names[3..].iter().for_each(|name| world.publish(name, *name));
    world.publish_index([names[3], names[4]]);
    let folder = world.fetch(Need::Model).unwrap();
    for (name, damage) in names.iter().flat_map(|name| [overwrite, truncate].map(|it| (name, it))) {
        damage(&folder.join(name));
        world.settings.offline = true;
        assert_eq!(world.requests_during(|| assert_damaged(world.fetch(Need::Model), name)), 0);
        world.settings.offline = false;
        world.assert_holds(&world.fetch(Need::Model).unwrap(), &names);
    }
    assert_eq!(world.offsets().len(), 2 + 4);
}

#[test]
fn a_load_believes_a_record_and_a_download_does_not() {
    let mut world = World::new();
    let weights = world.fetch(Need::Model).unwrap().join(WEIGHTS);
    rot(&weights, &record_of(&weights), 1);
    assert_eq!(world.requests_during(|| drop(world.fetch(Need::Model).unwrap())), 0);
    world.settings.rehash_before = Some(Instant::now());
    world.assert_fetches_the_model();

    rot(&weights, &record_of(&weights), 1);
    download_repo(MODEL, &world.settings).unwrap();
    assert!(fs::read(&weights).unwrap() == world.hub.state().files[WEIGHTS]);
}

#[test]
fn without_a_record_of_this_version_a_file_is_hashed() {
    let world = World::new();
    let weights = world.fetch(Need::Model).unwrap().join(WEIGHTS);
    rot(&weights, &record_of(&weights), 2);
    world.assert_fetches_the_model();

    fs::remove_file(record_of(&weights)).unwrap();
    File::open(&weights).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(world.requests_during(|| world.assert_fetches_the_model()), 0);
    assert!(record_of(&weights).is_file());
}

#[test]
fn a_cache_that_takes_no_records_has_them_in_the_launcher_s_folder() {
    let world = World::new();
    let repo = world.settings.cache.join("models--owner--tiny");
    fs::create_dir_all(&repo).unwrap();
    // Permissions would not stop root.
    fs::write(repo.join(".crynux-launch"), "").unwrap();
    let weights = world.fetch(Need::Model).unwrap().join(WEIGHTS);

    let own = world.settings.launcher_cache.as_ref().unwrap().join("hashed");
    let own = fs::read_dir(own).unwrap().next().unwrap().unwrap().path();
    rot(&weights, &own.join(record_of(&weights).file_name().unwrap()), 1);
    assert_eq!(world.requests_during(|| drop(world.fetch(Need::Model).unwrap())), 0);
}

#[test]
fn a_damaged_blob_is_not_linked_again() {
    let world = World::new();
    let weights = world.fetch(Need::Model).unwrap().join(WEIGHTS);
    overwrite(&weights);
    fs::remove_file(weights).unwrap();
    world.assert_fetches_the_model();
}

#[test]
fn a_failed_repair_names_the_file_and_its_cause() {
    let world = World::new();
    overwrite(&world.fetch(Need::Model).unwrap().join(WEIGHTS));
    world.hub.state().faults = vec![Fault::FlipAByte; 2];
    let error = world.fetch(Need::Model).unwrap_err().to_string();
    assert!(error.contains("model.safetensors is damaged") && error.contains("twice"), "{error}");
    world.assert_fetches_the_model();
}

#[test]
fn an_edited_blob_is_kept_aside_and_a_user_s_own_file_is_left_alone() {
    let world = World::new();
    world.hub.state().lists_hashes = true;
    let folder = download_repo(MODEL, &world.settings).unwrap();
    let config = folder.join("config.json");
    fs::write(&config, "{}").unwrap();
    world.fetch(Need::Config).unwrap();
    let kept = folder.join("../../.crynux-launch/replaced/config.json");
    assert_eq!(fs::read(kept).unwrap(), b"{}");
    assert_eq!(fs::read(&config).unwrap(), world.hub.state().files["config.json"]);

    fs::remove_file(&config).unwrap();
    fs::write(&config, "{}").unwrap();
    download_repo(MODEL, &world.settings).unwrap();
    assert_eq!(fs::read(config).unwrap(), b"{}");
}

#[test]
fn a_cache_without_links_is_checked_by_what_the_hub_says() {
    for lists_hashes in [true, false] {
        let mut world = World::new();
        world.hub.state().lists_hashes = lists_hashes;
        let folder = world.fetch(Need::Model).unwrap();
        for link in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
            fs::rename(link.canonicalize().unwrap(), link).unwrap();
        }
        overwrite(&folder.join(WEIGHTS));
        world.settings.rehash_before = Some(Instant::now());
        world.assert_fetches_the_model();

        world.settings.rehash_before = None;
        truncate(&folder.join("tokenizer.json"));
        world.assert_fetches_the_model();
    }
}

#[test]
fn weights_that_were_written_through_their_link_are_all_kept() {
    let world = World::new();
    let link = world.fetch(Need::Model).unwrap().join(WEIGHTS);
    for tuned in ["first", "second"] {
        fs::write(&link, tuned).unwrap();
        world.assert_fetches_the_model();
    }
    let kept = link.ancestors().nth(3).unwrap().join(".crynux-launch/replaced").join(WEIGHTS);
    let both = [kept.clone(), kept.with_added_extension("2")].map(|it| fs::read(it).unwrap());
    assert_eq!(both, [&b"first"[..], b"second"]);
}

#[test]
fn a_blob_that_links_to_a_shared_store_is_checked() {
    let world = World::new();
    let blob = world.fetch(Need::Model).unwrap().join(WEIGHTS).canonicalize().unwrap();
    let stored = world.settings.cache.join("blobs/ff").join("f".repeat(64));
    fs::create_dir_all(stored.parent().unwrap()).unwrap();
    fs::rename(&blob, &stored).unwrap();
    symlink(&stored, blob).unwrap();
    assert_eq!(world.requests_during(|| world.assert_fetches_the_model()), 0);
    overwrite(&stored);
    world.assert_fetches_the_model();
}

#[test]
fn every_path_into_a_cache_is_checked() {
    let (world, own) = (World::new(), tempfile::tempdir().unwrap());
    let snapshot = world.fetch(Need::Model).unwrap();
    let alias = own.path().join("alias");
    symlink(&snapshot, &alias).unwrap();
    symlink(snapshot.join(WEIGHTS), own.path().join(WEIGHTS)).unwrap();
    overwrite(&snapshot.join(WEIGHTS));
    let options = HubOptions { offline: true, ..HubOptions::default() };
    for folder in [&snapshot, &alias, own.path()] {
        assert_damaged(fetch(folder.to_str().unwrap(), Need::Model, &options), WEIGHTS);
    }
}
