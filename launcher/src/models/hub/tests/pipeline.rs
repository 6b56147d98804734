//! Tests of which files are downloaded for an image pipeline or a LoRA.

use std::path::PathBuf;

use serde_json::json;

use super::mock_hub::{MODEL, MockHub};
use crate::models::hub::cache::files_in;
use crate::models::hub::pipeline::fetch_repo_asset;
use crate::models::hub::settings::HubSettings;
use crate::models::hub::{DiffusionAsset, FetchScope, HubError};

const PLAIN: DiffusionAsset = DiffusionAsset::Pipeline { variant: None };
const FP16: DiffusionAsset = DiffusionAsset::Pipeline { variant: Some("fp16") };
const SETTINGS: [&str; 3] = ["model_index.json", "tokenizer/merges.txt", "unet/config.json"];
const UNET: &str = "unet/diffusion_pytorch_model.safetensors";
const HALF_UNET: &str = "unet/diffusion_pytorch_model.fp16.safetensors";
const VAE: [&str; 2] = ["vae/diffusion_pytorch_model.safetensors.index.json", "vae/1.safetensors"];

struct PipelineFixture {
    hub: MockHub,
    settings: HubSettings,
    _home: tempfile::TempDir,
}

impl PipelineFixture {
    fn new(lists_hashes: bool) -> Self {
        let (hub, home) = (MockHub::start(), tempfile::tempdir().unwrap());
        let variables =
            [("HF_HOME", home.path().to_str().unwrap()), ("HF_ENDPOINT", &hub.endpoint)];
        let (settings, mut state) = (HubSettings::with(&variables), hub.state());
        let unused = ["whole.safetensors", "safety_checker/model.safetensors", "unet/model.bin"];
        for name in SETTINGS.into_iter().chain([UNET, HALF_UNET]).chain(VAE).chain(unused) {
            state.files.insert(name.into(), name.into());
        }
        let index = json!({"unet": ["", ""], "vae": ["", ""], "safety_checker": [null, null]});
        state.files.insert(SETTINGS[0].into(), index.to_string().into());
        let shards = json!({"weight_map": {"a": "1.safetensors"}});
        state.files.insert(VAE[0].into(), shards.to_string().into());
        state.lists_hashes = lists_hashes;
        drop(state);
        Self { hub, settings, _home: home }
    }

    fn fetch(&self, asset: DiffusionAsset, scope: FetchScope) -> Result<PathBuf, HubError> {
        fetch_repo_asset(MODEL, asset, scope, &self.settings)
    }

    #[track_caller]
    fn assert_fetches(&self, asset: DiffusionAsset, scope: FetchScope, weights: &[&str]) {
        let expected = SETTINGS.iter().chain(weights).map(ToString::to_string).collect();
        assert_eq!(files_in(&self.fetch(asset, scope).unwrap()), expected);
    }
}

#[test]
fn only_the_files_of_the_variant_are_fetched_and_only_once() {
    for lists_hashes in [false, true] {
        let fixture = PipelineFixture::new(lists_hashes);
        fixture.assert_fetches(PLAIN, FetchScope::Config, &[]);
        fixture.assert_fetches(PLAIN, FetchScope::Model, &[UNET, VAE[0], VAE[1]]);
        fixture.assert_fetches(FP16, FetchScope::Model, &[UNET, HALF_UNET, VAE[0], VAE[1]]);
        fixture.hub.state().requests.clear();
        fixture.fetch(FP16, FetchScope::Model).unwrap();
        assert!(fixture.hub.state().requests.is_empty());
    }
}

#[test]
fn offline_a_pipeline_without_its_weights_is_not_found() {
    for lists_hashes in [false, true] {
        let mut fixture = PipelineFixture::new(lists_hashes);
        fixture.fetch(FP16, FetchScope::Config).unwrap();
        fixture.settings.offline = true;
        assert!(fixture.fetch(FP16, FetchScope::Model).unwrap_err().is_not_found());
    }
}

#[test]
fn a_lora_is_the_only_candidate_or_the_named_file() {
    let fixture = PipelineFixture::new(true);
    let lora = |file| fixture.fetch(DiffusionAsset::Lora { file }, FetchScope::Model);
    assert!(matches!(lora(None), Err(HubError::SeveralLoras(..))));
    assert!(matches!(lora(Some("../x.safetensors")), Err(HubError::FileNotFound { .. })));
    assert!(lora(Some("whole.safetensors")).unwrap().is_file());

    let fixture = PipelineFixture::new(true);
    let names = ["style.safetensors", "optimizer.safetensors"];
    fixture.hub.state().files = names.map(|name| (name.into(), name.into())).into();
    assert!(
        fixture
            .fetch(DiffusionAsset::Lora { file: None }, FetchScope::Model)
            .unwrap()
            .ends_with(names[0])
    );
}
