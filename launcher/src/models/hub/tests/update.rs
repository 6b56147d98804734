//! Tests of moving a cached branch to the hub's current commit.

use std::fs;

use super::fixture::{Fixture, WEIGHTS};
use super::mock_hub::{Fault, MODEL};
use super::revisions::commit;
use crate::models::hub::cache::files_in;
use crate::models::hub::fetch::fetch_repo;
use crate::models::hub::pipeline::fetch_repo_asset;
use crate::models::hub::settings::HubSettings;
use crate::models::hub::top_level::download_top_level_with;
use crate::models::hub::update::update_with;
use crate::models::hub::{DiffusionAsset, FetchScope, HubError};

/// The commits before and after.
fn update(fixture: &Fixture) -> Result<(Option<String>, String), HubError> {
    let fetch = |settings: &HubSettings| fetch_repo(MODEL, FetchScope::Model, settings);
    let update = update_with(MODEL, &fixture.settings, fetch)?;
    Ok((update.previous, update.current.commit))
}

#[test]
fn an_update_reuses_blobs_and_keeps_the_files_that_were_cached() {
    let fixture = Fixture::new();
    assert_eq!(update(&fixture).unwrap(), (None, commit('a')));
    download_top_level_with(MODEL, &fixture.settings).unwrap();
    assert_eq!(update(&fixture).unwrap(), (Some(commit('a')), commit('a')));

    fixture.hub.state().main = commit('b');
    fixture.publish("tokenizer.json", "[]");
    assert_eq!(update(&fixture).unwrap(), (Some(commit('a')), commit('b')));
    assert_eq!(fixture.fetch(FetchScope::Model).unwrap(), fixture.snapshot('b'));
    let names = ["config.json", "tokenizer.json", "README.md", WEIGHTS];
    fixture.assert_contains(&fixture.snapshot('b'), &names);
    assert_eq!(fixture.offsets(), [0]);
    assert_ne!(fs::read(fixture.snapshot('a').join("tokenizer.json")).unwrap(), b"[]");
}

#[test]
fn a_branch_moves_only_once_the_new_commit_is_complete_and_moves_alone() {
    let mut fixture = Fixture::new();
    fixture.hub.state().refs.insert("dev", commit('a'));
    for branch in ["main", "dev"] {
        fixture.fetch_at(branch).unwrap();
    }
    fixture.hub.state().main = commit('b');
    fixture.hub.state().refs.insert("dev", commit('b'));
    fixture.publish(WEIGHTS, vec![7; 5000]);
    fixture.hub.state().faults = vec![Fault::FlipAByte; 2];
    assert!(matches!(update(&fixture), Err(HubError::ChecksumMismatch(_))));
    assert_eq!(fixture.fetch_at("dev").unwrap(), fixture.snapshot('a'));

    update(&fixture).unwrap();
    assert_eq!(fixture.fetch_at("dev").unwrap(), fixture.snapshot('b'));
    fixture.assert_fetches_the_model();
    assert_eq!(fixture.fetch_at("main").unwrap(), fixture.snapshot('a'));
}

#[test]
fn a_mirror_that_lists_only_branches_is_updated_from() {
    let mut fixture = Fixture::new();
    fixture.hub.state().lost_commits = ['a', 'b', 'c', 'd'].map(commit).into();
    for (branch, old, new) in [("main", 'a', 'b'), ("dev", 'c', 'd')] {
        fixture.hub.state().refs.insert(branch, commit(old));
        fixture.fetch_at(branch).unwrap();
        fixture.hub.state().refs.insert(branch, commit(new));
        assert_eq!(update(&fixture).unwrap(), (Some(commit(old)), commit(new)));
        assert!(fixture.snapshot(new).join(WEIGHTS).exists());
    }
}

#[test]
fn a_lora_or_a_vae_is_updated_as_what_it_is() {
    let (lora, vae) =
        (DiffusionAsset::Lora { file: None }, DiffusionAsset::Network { variant: None });
    for (part, renamed) in
        [(lora, "style.safetensors"), (vae, "diffusion_pytorch_model.safetensors")]
    {
        let fixture = Fixture::new();
        fixture.publish("config.json", r#"{"_class_name": "AutoencoderKL"}"#);
        fetch_repo_asset(MODEL, part, FetchScope::Model, &fixture.settings).unwrap();
        fixture.hub.state().main = commit('b');
        update(&fixture).unwrap();
        assert_eq!(files_in(&fixture.snapshot('b')), files_in(&fixture.snapshot('a')));

        fixture.hub.state().main = commit('c');
        fixture.hub.state().files.remove(WEIGHTS);
        fixture.publish(renamed, "weights");
        assert_eq!(update(&fixture).unwrap(), (Some(commit('b')), commit('c')));
        assert!(fixture.snapshot('c').join(renamed).is_file());
    }
}
