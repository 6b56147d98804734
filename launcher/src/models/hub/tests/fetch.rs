//! Tests of which files are downloaded for a language model, and of resuming.

use std::fs;
use std::thread;
use std::time::Duration;

use serde_json::json;

use super::fixture::{Fixture, INDEX, WEIGHTS};
use super::mock_hub::{Fault, MODEL, OLD_NAME};
use crate::models::hub::fetch::fetch_repo;
use crate::models::hub::top_level::download_top_level_with;
use crate::models::hub::{FetchScope, HubError, HubOptions, fetch};

#[test]
fn the_config_comes_alone_and_pins_the_commit() {
    let fixture = Fixture::new();
    let folder = fixture.fetch(FetchScope::Config).unwrap();
    assert!(folder.ends_with(format!("hub/models--owner--tiny/snapshots/{}", "a".repeat(40))));
    fixture.assert_contains(&folder, &["config.json"]);
    assert!(fs::read_link(folder.join("config.json")).unwrap().starts_with("../../blobs"));

    fixture.hub.state().main = "b".repeat(40);
    assert_eq!(fixture.fetch(FetchScope::Model).unwrap(), folder);
    assert_eq!(fixture.requests_during(|| fixture.assert_fetches_the_model()), 0);
}

#[test]
fn the_quantization_config_and_the_index_come_before_any_weights() {
    const SETTINGS: &str = "hf_quant_config.json";
    let fixture = Fixture::new();
    fixture.publish(SETTINGS, "{}");
    fixture.publish_index(["1.safetensors", "2.safetensors"]);
    let folder = fixture.fetch(FetchScope::Config).unwrap();
    fixture.assert_contains(&folder, &["config.json", SETTINGS, INDEX]);

    // Another tool may leave the cache like this.
    fs::remove_file(folder.join(SETTINGS)).unwrap();
    fs::remove_dir_all(folder.join("../../.no_exist")).unwrap();
    fixture.assert_contains(
        &fixture.fetch(FetchScope::Config).unwrap(),
        &["config.json", SETTINGS, INDEX],
    );
    assert_eq!(fixture.requests_during(|| drop(fixture.fetch(FetchScope::Config).unwrap())), 0);
}

#[test]
fn only_what_the_index_names_is_downloaded() {
    let fixture = Fixture::new();
    let wanted = ["1.safetensors", "2.safetensors", "additional_chat_templates/tools.jinja"];
    let copies = [
        "consolidated.safetensors",
        "consolidated.safetensors.index.json",
        "original/model.safetensors",
        "original/config.json",
        "metal/model.bin",
    ];
    for name in wanted.iter().chain(&copies) {
        fixture.publish(name, *name);
    }
    fixture.publish_index([wanted[0], wanted[1]]);
    let folder = fixture.fetch(FetchScope::Model).unwrap();
    fixture.assert_contains(
        &folder,
        &[&wanted[..], &["config.json", "tokenizer.json", INDEX]].concat(),
    );
}

#[test]
fn a_download_resumes_within_a_run_and_across_runs() {
    let mut fixture = Fixture::new();
    fixture.fetch(FetchScope::Config).unwrap();
    fixture.settings.timeout = Duration::from_secs(1);
    let mut faults = vec![Fault::Unavailable; 3];
    faults.extend([Fault::Stall, Fault::CutAfter(2000), Fault::CutAfter(1000)]);
    fixture.hub.state().faults = faults;
    let error = fixture.fetch(FetchScope::Model).unwrap_err();
    assert!(error.to_string().contains("503") && !error.is_not_found(), "{error}");
    fixture.assert_fetches_the_model();
    assert_eq!(fixture.offsets(), [0, 1000, 3000, 3000, 3000, 3000, 3000]);
}

#[test]
fn a_server_without_ranges_still_gives_the_right_bytes() {
    let fixture = Fixture::new();
    fixture.hub.state().faults = vec![Fault::IgnoreRange, Fault::CutAfter(1000)];
    fixture.assert_fetches_the_model();
    assert_eq!(fixture.offsets(), [0, 1000]);
}

#[test]
fn wrong_bytes_never_enter_the_cache() {
    let fixture = Fixture::new();
    fixture.hub.state().faults = vec![Fault::FlipAByte; 3];
    assert!(matches!(fixture.fetch(FetchScope::Model), Err(HubError::ChecksumMismatch(_))));
    let folder = fixture.fetch(FetchScope::Config).unwrap();
    fixture.assert_contains(&folder, &["config.json", "tokenizer.json"]);
    assert_eq!(fs::read_dir(folder.join("../../blobs")).unwrap().count(), 2);
    fixture.assert_fetches_the_model();
}

#[test]
fn concurrent_launchers_download_once() {
    let fixture = Fixture::new();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                assert!(fixture.fetch(FetchScope::Model).unwrap().join(WEIGHTS).is_file())
            });
        }
    });
    fixture.assert_fetches_the_model();
    assert_eq!(fixture.offsets(), [0]);
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let mut fixture = Fixture::new();
    fixture.hub.state().gated = true;
    let token = fixture.settings.token.take();
    assert!(matches!(fixture.fetch(FetchScope::Config), Err(HubError::AccessDenied(..))));
    fixture.hub.state().requests.clear();
    fixture.settings.token = token;
    fixture.assert_fetches_the_model();
    for request in &fixture.hub.state().requests {
        assert_eq!(request.has_token, !request.path.starts_with("/storage/"), "{request:?}");
    }
}

#[test]
fn a_deleted_blob_is_explained_offline_and_replaced_online() {
    let mut fixture = Fixture::new();
    let link = fixture.fetch(FetchScope::Model).unwrap().join(WEIGHTS);
    fs::remove_file(link.canonicalize().unwrap()).unwrap();
    fixture.settings.offline = true;
    let requests = fixture.requests_during(|| {
        let error = fixture.fetch(FetchScope::Model).unwrap_err();
        assert!(error.is_not_found() && error.to_string().contains("deleted blob"), "{error}");
    });
    assert_eq!(requests, 0);
    fixture.settings.offline = false;
    fixture.assert_fetches_the_model();
}

#[test]
fn a_cache_from_another_tool_needs_no_request_once_it_is_known_to_be_complete() {
    let fixture = Fixture::new();
    let folder = fixture.fetch(FetchScope::Model).unwrap();
    let repo = folder.join("../..");
    fs::remove_dir_all(repo.join(".no_exist")).unwrap();
    assert_eq!(fixture.requests_during(|| drop(fixture.fetch(FetchScope::Config).unwrap())), 0);
    fs::create_dir(repo.join("trees")).unwrap();
    let tree = repo.join(format!("trees/{}.json", "a".repeat(40)));
    let files = json!({"config.json": {}, "tokenizer.json": {}, WEIGHTS: {}, "README.md": {}});
    fs::write(&tree, json!({"format_version": 1, "files": files}).to_string()).unwrap();
    assert_eq!(fixture.requests_during(|| fixture.assert_fetches_the_model()), 0);

    fs::remove_file(tree).unwrap();
    fixture.publish("generation_config.json", "{}");
    assert!(fixture.fetch(FetchScope::Model).unwrap().join("generation_config.json").is_file());
}

#[test]
fn names_from_the_server_stay_inside_the_cache() {
    let fixture = Fixture::new();
    fixture.publish("additional_chat_templates/../../outside.jinja", "text");
    fixture.publish_index(["1.safetensors", "../outside.safetensors"]);
    assert!(matches!(fixture.fetch(FetchScope::Model), Err(HubError::BadIndex { .. })));
    assert!(!fixture.hub.state().requests.iter().any(|request| request.path.contains("outside")));

    let fixture = Fixture::new();
    fixture.hub.state().main = "../outside".into();
    assert!(matches!(fixture.fetch(FetchScope::Config), Err(HubError::BadResponse { .. })));
}

#[test]
fn other_weight_formats_are_refused_by_name() {
    let fixture = Fixture::new();
    fixture.hub.state().files.remove(WEIGHTS);
    let error = fixture.fetch(FetchScope::Model).unwrap_err();
    assert!(error.to_string().contains("pytorch_model.bin") && !error.is_not_found(), "{error}");
}

#[test]
fn unknown_and_malformed_ids_are_not_found() {
    let fixture = Fixture::new();
    let fetch = |id| fetch_repo(id, FetchScope::Config, &fixture.settings).unwrap_err();
    assert!(matches!(fetch("owner/other"), HubError::RepoNotFound { .. }));
    for id in ["", "a/b/c", "../a", "/a", "a b", "a--b", "a/b?c", "é"] {
        assert!(
            matches!(fetch(id), error @ HubError::Malformed(_) if error.is_not_found()),
            "{id}"
        );
    }
    assert!(!fixture.settings.cache.exists());
}

#[test]
fn a_folder_is_used_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let options = HubOptions { offline: true, ..HubOptions::default() };
    assert_eq!(
        fetch(folder.path().to_str().unwrap(), FetchScope::Model, &options).unwrap(),
        folder.path()
    );
}

#[test]
fn a_top_level_download_is_filed_under_the_id_asked_for_and_runs_offline() {
    for lists_hashes in [false, true] {
        let mut fixture = Fixture::new();
        fixture.hub.state().lists_hashes = lists_hashes;
        fixture.publish("onnx/model.onnx", "other");
        fixture.publish("empty", "");
        let folder = download_top_level_with(OLD_NAME, &fixture.settings).unwrap().folder;
        let repo = fixture.settings.cache.join("models--owner--former");
        assert_eq!(folder, repo.join("snapshots").join("a".repeat(40)));
        let expected = ["config.json", "tokenizer.json", "README.md", "empty", WEIGHTS];
        fixture.assert_contains(&folder, &expected);
        assert!(!folder.join("onnx").exists());

        let tree = fs::read(repo.join(format!("trees/{}.json", "a".repeat(40))));
        assert_eq!(tree.is_ok(), lists_hashes);
        if let Ok(tree) = tree {
            let tree: serde_json::Value = serde_json::from_slice(&tree).unwrap();
            let hash = tree["files"][WEIGHTS]["lfs_sha256"].as_str().unwrap();
            assert!(fs::read_link(folder.join(WEIGHTS)).unwrap().ends_with(hash));
        }
        let fetch = || {
            assert_eq!(fetch_repo(OLD_NAME, FetchScope::Model, &fixture.settings).unwrap(), folder)
        };
        assert_eq!(fixture.requests_during(fetch), 0);
        fixture.settings.offline = true;
        download_top_level_with(OLD_NAME, &fixture.settings).unwrap_err();
    }
}

#[test]
fn a_top_level_download_moves_to_a_new_commit_only_once_that_is_complete() {
    let fixture = Fixture::new();
    let old = download_top_level_with(MODEL, &fixture.settings).unwrap().folder;
    fixture.hub.state().main = "b".repeat(40);
    fixture.publish(WEIGHTS, vec![7; 5000]);
    fixture.hub.state().faults = vec![Fault::FlipAByte; 2];
    assert!(matches!(
        download_top_level_with(MODEL, &fixture.settings),
        Err(HubError::ChecksumMismatch(_))
    ));
    assert_eq!(fixture.fetch(FetchScope::Model).unwrap(), old);

    fixture.hub.state().faults = vec![Fault::CutAfter(1200)];
    let new = download_top_level_with(MODEL, &fixture.settings).unwrap().folder;
    assert_eq!(fixture.offsets().last(), Some(&1200));
    assert_eq!(fs::read(new.join(WEIGHTS)).unwrap(), vec![7; 5000]);
    assert_eq!(fixture.fetch(FetchScope::Model).unwrap(), new);
}
