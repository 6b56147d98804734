//! Tests of fetching a commit, a branch or a tag.

use std::fs;
use std::path::PathBuf;

use super::fixture::{Fixture, WEIGHTS};
use super::mock_hub::MODEL;
use crate::models::hub::top_level::download_top_level_with;
use crate::models::hub::{Download, FetchScope, HubError};

pub fn commit(digit: char) -> String {
    digit.to_string().repeat(40)
}

impl Fixture {
    pub fn in_repo(&self, path: &str) -> PathBuf {
        self.settings.cache.join("models--owner--tiny").join(path)
    }

    pub fn snapshot(&self, digit: char) -> PathBuf {
        self.in_repo("snapshots").join(commit(digit))
    }

    pub fn fetch_at(&mut self, revision: &str) -> Result<PathBuf, HubError> {
        self.settings.revision = Some(revision.into());
        self.fetch(FetchScope::Model)
    }
}

#[test]
fn a_commit_needs_no_ref_and_is_never_replaced_by_another() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.fetch_at(&commit('b')).unwrap(), fixture.snapshot('b'));
    assert!(!fixture.in_repo("refs").exists());
    assert_eq!(fixture.requests_during(|| fixture.assert_fetches_the_model()), 0);
    assert_eq!(fixture.fetch_at("main").unwrap(), fixture.snapshot('a'));

    fixture.hub.state().lost_commits = vec![commit('c')];
    let error = fixture.fetch_at(&commit('c')).unwrap_err();
    assert!(matches!(error, HubError::RevisionNotFound { .. }) && error.is_not_found(), "{error}");
    // A mirror that answers every revision with its only commit.
    fixture.hub.state().refs.insert(commit('d').leak(), commit('a'));
    assert!(matches!(fixture.fetch_at(&commit('d')), Err(HubError::BadResponse { .. })));

    fixture.settings.offline = true;
    assert_eq!(fixture.fetch_at(&commit('B')).unwrap(), fixture.snapshot('b'));
    assert!(matches!(fixture.fetch_at(&commit('e')), Err(HubError::NotCached { .. })));
}

#[test]
fn offline_a_cache_without_main_lists_its_commits() {
    let mut fixture = Fixture::new();
    for digit in ['b', 'c'] {
        fixture.fetch_at(&commit(digit)).unwrap();
    }
    (fixture.settings.revision, fixture.settings.offline) = (None, true);
    let error = fixture.fetch(FetchScope::Config).unwrap_err();
    let listed = format!("--revision can name {} or {}", commit('b'), commit('c'));
    assert!(error.is_not_found() && error.to_string().contains(&listed), "{error}");
}

#[test]
fn a_branch_or_tag_has_a_ref_of_its_own_and_stays_on_its_commit() {
    let mut fixture = Fixture::new();
    for (name, in_url) in [("v1.0", "v1.0"), ("refs/pr/1", "refs%2Fpr%2F1"), ("a#%", "a%23%25")] {
        fixture.hub.state().refs.insert(in_url, commit('b'));
        assert_eq!(fixture.fetch_at(name).unwrap(), fixture.snapshot('b'));
        assert_eq!(fs::read_to_string(fixture.in_repo("refs").join(name)).unwrap(), commit('b'));
        fixture.hub.state().refs.insert(in_url, commit('c'));
        assert_eq!(fixture.fetch_at(name).unwrap(), fixture.snapshot('b'));
    }
    assert!(!fixture.in_repo("refs/main").exists());
    let error = fixture.fetch_at("v2").unwrap_err().to_string();
    assert_eq!(error, "the hub has no commit, branch or tag v2 of owner/tiny");
}

#[test]
fn a_malformed_revision_reaches_neither_the_hub_nor_the_disk() {
    let mut fixture = Fixture::new();
    let long = "x".repeat(256);
    for name in ["", ".", "..", "../x", "/x", "x/", "x//y", "x\\y", "x y", "x\n", "x?y", &long] {
        assert!(matches!(fixture.fetch_at(name), Err(HubError::MalformedRevision(_))), "{name}");
        let download = download_top_level_with(MODEL, &fixture.settings);
        assert!(matches!(download, Err(HubError::MalformedRevision(_))), "{name}");
    }
    assert!(fixture.hub.state().requests.is_empty() && !fixture.settings.cache.exists());
}

#[test]
fn a_top_level_download_by_commit_leaves_main_alone() {
    let mut fixture = Fixture::new();
    for (revision, digit) in [(None, 'a'), (Some(commit('b')), 'b')] {
        fixture.settings.revision = revision;
        let expected = Download { folder: fixture.snapshot(digit), commit: commit(digit) };
        assert_eq!(download_top_level_with(MODEL, &fixture.settings).unwrap(), expected);
        assert_eq!(fs::read_to_string(fixture.in_repo("refs/main")).unwrap(), commit('a'));
    }
    assert_eq!(fixture.offsets(), [0], "the commits share their weights");
}

#[test]
fn a_mirror_that_lists_only_branches_completes_a_cached_commit() {
    let mut fixture = Fixture::new();
    fixture.hub.state().refs.insert("dev", commit('b'));
    fixture.hub.state().lost_commits = vec![commit('a'), commit('b')];
    for (name, digit) in [("main", 'a'), ("dev", 'b')] {
        fixture.settings.revision = Some(name.into());
        assert!(!fixture.fetch(FetchScope::Config).unwrap().join(WEIGHTS).exists());
        fixture.assert_fetches_the_model();
        assert!(fixture.snapshot(digit).join(WEIGHTS).exists());
    }
}

#[test]
fn such_a_mirror_gives_the_commit_of_main_by_its_hash_and_no_other() {
    let mut fixture = Fixture::new();
    fixture.hub.state().lost_commits = vec![commit('a'), commit('b')];
    assert_eq!(fixture.fetch_at(&commit('a')).unwrap(), fixture.snapshot('a'));
    let error = fixture.fetch_at(&commit('b')).unwrap_err();
    assert!(matches!(error, HubError::RevisionNotFound { .. }), "{error}");
}

#[test]
fn errors_name_the_command_that_mends_the_revision() {
    let mut fixture = Fixture::new();
    fixture.hub.state().refs.insert("dev", commit('b'));
    for (name, digit, option) in [("main", 'a', ""), ("dev", 'b', " --revision dev")] {
        fs::remove_file(fixture.fetch_at(name).unwrap().join(WEIGHTS)).unwrap();
        fixture.hub.state().lost_commits.push(commit(digit));
        fixture.hub.state().refs.insert(name, commit('d'));
        let error = fixture.fetch_at(name).unwrap_err().to_string();
        assert!(error.contains(&format!("download {MODEL}{option} --update`")), "{error}");
    }

    fs::write(fixture.fetch_at(&commit('c')).unwrap().join(WEIGHTS), "damaged").unwrap();
    fixture.settings.offline = true;
    let error = fixture.fetch_at(&commit('c')).unwrap_err().to_string();
    assert!(error.contains(&format!("download {MODEL} --revision {}`", commit('c'))), "{error}");
}
