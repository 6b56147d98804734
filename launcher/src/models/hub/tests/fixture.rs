//! A stand-in hub with one model, and an empty cache.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::json;

use super::mock_hub::{Hub, MODEL};
use crate::models::hub::fetch::fetch_repo;
use crate::models::hub::settings::Settings;
use crate::models::hub::{HubError, Need};

pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

pub struct World {
    pub hub: Hub,
    pub settings: Settings,
    _home: tempfile::TempDir,
}

impl World {
    pub fn new() -> World {
        let (hub, home) = (Hub::start(), tempfile::tempdir().unwrap());
        let mut settings = Settings::with(&[
            ("HF_HOME", home.path().to_str().unwrap()),
            ("HF_ENDPOINT", &hub.endpoint),
            ("HF_TOKEN", "secret"),
        ]);
        settings.patience = Duration::from_secs(5);
        settings.launcher_cache = Some(home.path().join("launcher"));
        let world = World { hub, settings, _home: home };
        for name in ["config.json", "tokenizer.json", "README.md", "pytorch_model.bin"] {
            world.publish(name, json!({"name": name}).to_string());
        }
        world.publish(WEIGHTS, (0..100_000).map(|it| (it % 251) as u8).collect::<Vec<u8>>());
        world
    }

    pub fn publish(&self, name: &str, bytes: impl Into<Vec<u8>>) {
        self.hub.state().files.insert(name.into(), bytes.into());
    }

    pub fn publish_index(&self, files: [&str; 2]) {
        self.hub.state().files.remove(WEIGHTS);
        self.publish(INDEX, json!({"weight_map": {"a": files[0], "b": files[1]}}).to_string());
    }

    pub fn fetch(&self, need: Need) -> Result<PathBuf, HubError> {
        fetch_repo(MODEL, need, &self.settings)
    }

    #[track_caller]
    pub fn assert_holds(&self, folder: &Path, names: &[&str]) {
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
        let folder = self.fetch(Need::Model).unwrap();
        self.assert_holds(&folder, &["config.json", "tokenizer.json", WEIGHTS]);
    }

    /// Where each request for weights started.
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
