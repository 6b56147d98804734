//! A mock hub with one model, and an empty cache.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::json;

use super::mock_hub::{MODEL, MockHub};
use crate::models::hub::fetch::fetch_repo;
use crate::models::hub::settings::HubSettings;
use crate::models::hub::{FetchScope, HubError};

pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

pub struct Fixture {
    pub hub: MockHub,
    pub settings: HubSettings,
    _home: tempfile::TempDir,
}

impl Fixture {
    pub fn new() -> Fixture {
        let (hub, home) = (MockHub::start(), tempfile::tempdir().unwrap());
        let mut settings = HubSettings::with(&[
            ("HF_HOME", home.path().to_str().unwrap()),
            ("HF_ENDPOINT", &hub.endpoint),
            ("HF_TOKEN", "secret"),
        ]);
        settings.timeout = Duration::from_secs(5);
        settings.launcher_cache = Some(home.path().join("launcher"));
        let fixture = Fixture { hub, settings, _home: home };
        for name in ["config.json", "tokenizer.json", "README.md", "pytorch_model.bin"] {
            fixture.publish(name, json!({"name": name}).to_string());
        }
        fixture.publish(WEIGHTS, (0..100_000).map(|it| (it % 251) as u8).collect::<Vec<u8>>());
        fixture
    }

    pub fn publish(&self, name: &str, bytes: impl Into<Vec<u8>>) {
        self.hub.state().files.insert(name.into(), bytes.into());
    }

    pub fn publish_index(&self, files: [&str; 2]) {
        self.hub.state().files.remove(WEIGHTS);
        self.publish(INDEX, json!({"weight_map": {"a": files[0], "b": files[1]}}).to_string());
    }

    pub fn fetch(&self, scope: FetchScope) -> Result<PathBuf, HubError> {
        fetch_repo(MODEL, scope, &self.settings)
    }

    #[track_caller]
    pub fn assert_contains(&self, folder: &Path, names: &[&str]) {
        let entries = fs::read_dir(folder).unwrap().flatten().filter(|it| !it.path().is_dir());
        assert_eq!(entries.count(), names.iter().filter(|name| !name.contains('/')).count());
        for name in names {
            assert!(
                fs::read(folder.join(name)).unwrap() == self.hub.state().files[*name],
                "{name}"
            );
        }
    }

    #[track_caller]
    pub fn assert_fetches_the_model(&self) {
        let folder = self.fetch(FetchScope::Model).unwrap();
        self.assert_contains(&folder, &["config.json", "tokenizer.json", WEIGHTS]);
    }

    /// The offset at which each request for weights started.
    pub fn offsets(&self) -> Vec<usize> {
        let requests = self.hub.state().requests.clone();
        requests.iter().filter(|it| it.path.starts_with("/storage/")).map(|it| it.offset).collect()
    }

    pub fn requests_during(&self, action: impl FnOnce()) -> usize {
        let before = self.hub.state().requests.len();
        action();
        self.hub.state().requests.len() - before
    }
}
