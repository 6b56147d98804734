//! Tests of choosing a GGUF model on the hub, reading its header there, and downloading it.

use std::fs;
use std::path::PathBuf;

use super::fixture::{Fixture, WEIGHTS};
use super::mock_hub::{Fault, MODEL};
use super::revisions::commit;
use crate::models::hub::settings::HubSettings;
use crate::models::hub::update::update_with;
use crate::models::hub::{FetchScope, GgufFiles, HubError};

const WHOLE: &str = "tiny-Q8_0.gguf";
const PARTS: [&str; 3] = [
    "Q4_K_M/tiny-Q4_K_M-00001-of-00003.gguf",
    "Q4_K_M/tiny-Q4_K_M-00002-of-00003.gguf",
    "Q4_K_M/tiny-Q4_K_M-00003-of-00003.gguf",
];

fn gguf_repo() -> Fixture {
    let fixture = Fixture::new();
    let read = |name: &str| {
        fs::read(format!("{}/../tests/fixtures/gguf/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    };
    fixture.hub.state().files.retain(|name, _| name == "README.md");
    fixture.publish(WHOLE, [read("gpt2-Q8_0.gguf"), vec![0; 1 << 20]].concat());
    for (number, name) in (1..).zip(PARTS) {
        fixture.publish(name, read(&format!("every-type-Q4_K_M-0000{number}-of-00003.gguf")));
    }
    fixture
}

fn find(settings: &HubSettings, tag: &str) -> Result<GgufFiles, HubError> {
    GgufFiles::in_repo(MODEL, tag, settings.clone())
}

fn fetch(settings: &HubSettings, tag: &str) -> Result<Vec<PathBuf>, HubError> {
    find(settings, tag)?.fetch()
}

#[test]
fn a_model_is_described_from_the_start_of_its_file() {
    let fixture = gguf_repo();
    fixture.hub.state().faults = vec![Fault::CutAfter(100)];
    let model = find(&fixture.settings, "Q8_0").unwrap().describe().unwrap();
    assert_eq!(model.config.description.family, "gpt2");
    let requests = fixture.hub.state().requests.clone();
    let reads = requests.iter().filter(|it| it.path.starts_with("/storage/"));
    assert_eq!(Vec::from_iter(reads.map(|it| it.last)), [Some((256 << 10) - 1); 2]);
    assert!(!fixture.snapshot('a').exists());
}

#[test]
fn only_the_tags_parts_are_downloaded_and_only_once() {
    let mut fixture = gguf_repo();
    let paths = fetch(&fixture.settings, "q4_k_m").unwrap();
    assert_eq!(paths, PARTS.map(|name| fixture.snapshot('a').join(name)));
    fixture.assert_contains(&fixture.snapshot('a'), &PARTS);
    let again = || assert_eq!(fetch(&fixture.settings, "Q4_K_M").unwrap(), paths);
    assert_eq!(fixture.requests_during(again), 0);

    // A second tag comes from the same commit.
    fixture.hub.state().main = commit('b');
    assert_eq!(fetch(&fixture.settings, "Q8_0").unwrap(), [fixture.snapshot('a').join(WHOLE)]);

    fs::remove_file(&paths[1]).unwrap();
    fixture.settings.offline = true;
    assert!(matches!(fetch(&fixture.settings, "Q4_K_M"), Err(HubError::NotCached { .. })));
    fetch(&fixture.settings, "Q8_0").unwrap();
}

#[test]
fn a_damaged_file_is_downloaded_again() {
    let fixture = gguf_repo();
    let paths = fetch(&fixture.settings, "Q8_0").unwrap();
    let mut bytes = fs::read(&paths[0]).unwrap();
    bytes[50_000] ^= 1;
    fs::write(&paths[0], bytes).unwrap();
    fetch(&fixture.settings, "Q8_0").unwrap();
    fixture.assert_contains(&fixture.snapshot('a'), &[WHOLE]);
}

#[test]
fn an_update_moves_a_tag_to_the_new_commit() {
    let fixture = gguf_repo();
    fetch(&fixture.settings, "Q8_0").unwrap();
    fixture.hub.state().main = commit('b');
    let first = |settings: &HubSettings| fetch(settings, "Q8_0").map(|mut all| all.remove(0));
    let update = update_with(&format!("{MODEL}:Q8_0"), &fixture.settings, first).unwrap();
    let expected = fixture.snapshot('b').join(WHOLE);
    assert_eq!([update.current.folder, first(&fixture.settings).unwrap()], [&*expected; 2]);
}

#[test]
fn a_wrong_tag_or_none_is_answered_with_the_choices() {
    let fixture = gguf_repo();
    let refusal = |tag| find(&fixture.settings, tag).err().unwrap().to_string();
    assert!(refusal("Q5_0").ends_with("has no GGUF file for Q5_0; it has Q4_K_M, Q8_0"));
    let untagged = fixture.fetch(FetchScope::Config).unwrap_err();
    assert!(untagged.to_string().contains(&format!("as in {MODEL}:Q4_K_M")), "{untagged}");
    // A Crynux task gets the errors that it would get if the GGUF files were not there.
    assert!(untagged.is_not_found());
    fixture.publish("config.json", "{}");
    assert!(!fixture.fetch(FetchScope::Config).unwrap_err().is_not_found());

    fixture.publish("other-Q8_0.gguf", "");
    assert!(refusal("Q8_0").ends_with("name one of other-Q8_0.gguf, tiny-Q8_0.gguf"));
    fixture.hub.state().files.remove(PARTS[2]);
    assert!(refusal("Q4_K_M").contains(PARTS[2]));

    // Beside safetensors, GGUF files are ignored without a tag.
    fixture.publish(WEIGHTS, "weights");
    fixture.assert_contains(&fixture.fetch(FetchScope::Model).unwrap(), &["config.json", WEIGHTS]);
}
