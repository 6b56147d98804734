use std::fs;
use std::thread;
use std::time::Duration;

use serde_json::json;

use super::fixture::{INDEX, WEIGHTS, World};
use super::mock_hub::{Fault, MODEL, OLD_NAME};
use crate::models::hub::fetch::fetch_repo;
use crate::models::hub::top_level::download_repo;
use crate::models::hub::{HubError, HubOptions, Need, fetch};

#[test]
fn the_config_comes_alone_and_pins_the_commit() {
    let world = World::new();
    let folder = world.fetch(Need::Config).unwrap();
    assert!(folder.ends_with(format!("hub/models--owner--tiny/snapshots/{}", "a".repeat(40))));
    world.assert_holds(&folder, &["config.json"]);
    assert!(fs::read_link(folder.join("config.json")).unwrap().starts_with("../../blobs"));

    world.hub.state().main = "b".repeat(40);
    assert_eq!(world.fetch(Need::Model).unwrap(), folder);
    assert_eq!(world.requests_during(|| world.assert_fetches_the_model()), 0);
}

#[test]
fn a_quantiser_s_file_and_the_index_come_before_any_weights() {
    const SETTINGS: &str = "hf_quant_config.json";
    let world = World::new();
    world.publish(SETTINGS, "{}");
    world.publish_index(["1.safetensors", "2.safetensors"]);
    let folder = world.fetch(Need::Config).unwrap();
    world.assert_holds(&folder, &["config.json", SETTINGS, INDEX]);

    // As another tool may leave it.
    fs::remove_file(folder.join(SETTINGS)).unwrap();
    fs::remove_dir_all(folder.join("../../.no_exist")).unwrap();
    world.assert_holds(&world.fetch(Need::Config).unwrap(), &["config.json", SETTINGS, INDEX]);
    assert_eq!(world.requests_during(|| drop(world.fetch(Need::Config).unwrap())), 0);
}

#[test]
fn only_what_the_index_names_is_downloaded() {
    let world = World::new();
    let wanted = ["1.safetensors", "2.safetensors", "additional_chat_templates/tools.jinja"];
    for name in wanted.iter().chain(&["consolidated.safetensors"]) {
        world.publish(name, *name);
    }
    world.publish_index([wanted[0], wanted[1]]);
    let folder = world.fetch(Need::Model).unwrap();
    world.assert_holds(&folder, &[&wanted[..], &["config.json", "tokenizer.json", INDEX]].concat());
}

#[test]
fn a_download_resumes_within_a_run_and_across_runs() {
    let mut world = World::new();
    world.fetch(Need::Config).unwrap();
    world.settings.patience = Duration::from_secs(1);
    let mut faults = vec![Fault::Unavailable; 3];
    faults.extend([Fault::Stall, Fault::CutAfter(2000), Fault::CutAfter(1000)]);
    world.hub.state().faults = faults;
    let error = world.fetch(Need::Model).unwrap_err();
    assert!(error.to_string().contains("503") && !error.is_absent(), "{error}");
    world.assert_fetches_the_model();
    assert_eq!(world.offsets(), [0, 1000, 3000, 3000, 3000, 3000, 3000]);
}

#[test]
fn a_server_without_ranges_still_gives_the_right_bytes() {
    let world = World::new();
    world.hub.state().faults = vec![Fault::IgnoreRange, Fault::CutAfter(1000)];
    world.assert_fetches_the_model();
    assert_eq!(world.offsets(), [0, 1000]);
}

#[test]
fn wrong_bytes_never_enter_the_cache() {
    let world = World::new();
    world.hub.state().faults = vec![Fault::FlipAByte; 3];
    assert!(matches!(world.fetch(Need::Model), Err(HubError::Corrupt(_))));
    let folder = world.fetch(Need::Config).unwrap();
    world.assert_holds(&folder, &["config.json", "tokenizer.json"]);
    assert_eq!(fs::read_dir(folder.join("../../blobs")).unwrap().count(), 2);
    world.assert_fetches_the_model();
}

#[test]
fn concurrent_launchers_download_once() {
    let world = World::new();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert!(world.fetch(Need::Model).unwrap().join(WEIGHTS).is_file()));
        }
    });
    world.assert_fetches_the_model();
    assert_eq!(world.offsets(), [0]);
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let mut world = World::new();
    world.hub.state().gated = true;
    let token = world.settings.token.take();
    assert!(matches!(world.fetch(Need::Config), Err(HubError::Denied(..))));
    world.hub.state().requests.clear();
    world.settings.token = token;
    world.assert_fetches_the_model();
    for seen in &world.hub.state().requests {
        assert_eq!(seen.has_token, !seen.path.starts_with("/storage/"), "{seen:?}");
    }
}

#[test]
fn a_deleted_blob_is_explained_offline_and_replaced_online() {
    let mut world = World::new();
    let link = world.fetch(Need::Model).unwrap().join(WEIGHTS);
    fs::remove_file(link.canonicalize().unwrap()).unwrap();
    world.settings.offline = true;
    let requests = world.requests_during(|| {
        let error = world.fetch(Need::Model).unwrap_err();
        assert!(error.is_absent() && error.to_string().contains("deleted blob"), "{error}");
    });
    assert_eq!(requests, 0);
    world.settings.offline = false;
    world.assert_fetches_the_model();
}

#[test]
fn another_tool_s_cache_is_trusted_as_far_as_it_proves_itself() {
    let world = World::new();
    let folder = world.fetch(Need::Model).unwrap();
    let repo = folder.join("../..");
    fs::remove_dir_all(repo.join(".no_exist")).unwrap();
    assert_eq!(world.requests_during(|| drop(world.fetch(Need::Config).unwrap())), 0);
    fs::create_dir(repo.join("trees")).unwrap();
    let tree = repo.join(format!("trees/{}.json", "a".repeat(40)));
    let files = json!({"config.json": {}, "tokenizer.json": {}, WEIGHTS: {}, "README.md": {}});
    fs::write(&tree, json!({"format_version": 1, "files": files}).to_string()).unwrap();
    assert_eq!(world.requests_during(|| world.assert_fetches_the_model()), 0);

    fs::remove_file(tree).unwrap();
    world.publish("generation_config.json", "{}");
    assert!(world.fetch(Need::Model).unwrap().join("generation_config.json").is_file());
}

#[test]
fn names_from_the_server_stay_inside_the_cache() {
    let world = World::new();
    world.publish("additional_chat_templates/../../outside.jinja", "text");
    world.publish_index(["1.safetensors", "../outside.safetensors"]);
    assert!(matches!(world.fetch(Need::Model), Err(HubError::Index { .. })));
    assert!(!world.hub.state().requests.iter().any(|seen| seen.path.contains("outside")));

    let world = World::new();
    world.hub.state().main = "../outside".into();
    assert!(matches!(world.fetch(Need::Config), Err(HubError::BadAnswer { .. })));
}

#[test]
fn other_weight_formats_are_refused_by_name() {
    let world = World::new();
    world.hub.state().files.remove(WEIGHTS);
    let error = world.fetch(Need::Model).unwrap_err();
    assert!(error.to_string().contains("pytorch_model.bin") && !error.is_absent(), "{error}");
}

#[test]
fn unknown_and_malformed_ids_are_absent() {
    let world = World::new();
    let fetch = |id| fetch_repo(id, Need::Config, &world.settings).unwrap_err();
    assert!(matches!(fetch("owner/other"), HubError::NotFound { .. }));
    for id in ["", "a/b/c", "../a", "/a", "a b", "a--b", "a/b?c", "é"] {
        assert!(matches!(fetch(id), error @ HubError::Malformed(_) if error.is_absent()), "{id}");
    }
    assert!(!world.settings.cache.exists());
}

#[test]
fn a_folder_is_used_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let options = HubOptions { offline: true, ..HubOptions::default() };
    assert_eq!(
        fetch(folder.path().to_str().unwrap(), Need::Model, &options).unwrap(),
        folder.path()
    );
}

#[test]
fn a_stock_download_is_filed_under_the_id_asked_for_and_runs_offline() {
    for lists_hashes in [false, true] {
        let mut world = World::new();
        world.hub.state().lists_hashes = lists_hashes;
        world.publish("onnx/model.onnx", "other");
        world.publish("empty", "");
        let folder = download_repo(OLD_NAME, &world.settings).unwrap();
        let repo = world.settings.cache.join("models--owner--former");
        assert_eq!(folder, repo.join("snapshots").join("a".repeat(40)));
        let expected = ["config.json", "tokenizer.json", "README.md", "empty", WEIGHTS];
        world.assert_holds(&folder, &expected);
        assert!(!folder.join("onnx").exists());

        let tree = fs::read(repo.join(format!("trees/{}.json", "a".repeat(40))));
        assert_eq!(tree.is_ok(), lists_hashes);
        if let Ok(tree) = tree {
            let tree: serde_json::Value = serde_json::from_slice(&tree).unwrap();
            let hash = tree["files"][WEIGHTS]["lfs_sha256"].as_str().unwrap();
            assert!(fs::read_link(folder.join(WEIGHTS)).unwrap().ends_with(hash));
        }
        let fetch =
            || assert_eq!(fetch_repo(OLD_NAME, Need::Model, &world.settings).unwrap(), folder);
        assert_eq!(world.requests_during(fetch), 0);
        world.settings.offline = true;
        download_repo(OLD_NAME, &world.settings).unwrap_err();
    }
}

#[test]
fn a_stock_download_moves_to_a_new_commit_only_once_that_is_whole() {
    let world = World::new();
    let old = download_repo(MODEL, &world.settings).unwrap();
    world.hub.state().main = "b".repeat(40);
    world.publish(WEIGHTS, vec![7; 5000]);
    world.hub.state().faults = vec![Fault::FlipAByte; 2];
    assert!(matches!(download_repo(MODEL, &world.settings), Err(HubError::Corrupt(_))));
    assert_eq!(world.fetch(Need::Model).unwrap(), old);

    world.hub.state().faults = vec![Fault::CutAfter(1200)];
    let new = download_repo(MODEL, &world.settings).unwrap();
    assert_eq!(world.offsets().last(), Some(&1200));
    assert_eq!(fs::read(new.join(WEIGHTS)).unwrap(), vec![7; 5000]);
    assert_eq!(world.fetch(Need::Model).unwrap(), new);
}
