use std::path::PathBuf;

use serde_json::json;

use super::mock_hub::{Hub, MODEL};
use crate::models::hub::cache::files_in;
use crate::models::hub::pipeline::fetch_repo_part;
use crate::models::hub::settings::Settings;
use crate::models::hub::{HubError, Need, Part};

const PLAIN: Part = Part::Pipeline { variant: None };
const FP16: Part = Part::Pipeline { variant: Some("fp16") };
const SETTINGS: [&str; 3] = ["model_index.json", "tokenizer/merges.txt", "unet/config.json"];
const UNET: &str = "unet/diffusion_pytorch_model.safetensors";
const HALF_UNET: &str = "unet/diffusion_pytorch_model.fp16.safetensors";
const VAE: [&str; 2] = ["vae/diffusion_pytorch_model.safetensors.index.json", "vae/1.safetensors"];

struct World {
    hub: Hub,
    settings: Settings,
    _home: tempfile::TempDir,
}

impl World {
    fn new(lists_hashes: bool) -> Self {
        let (hub, home) = (Hub::start(), tempfile::tempdir().unwrap());
        let variables =
            [("HF_HOME", home.path().to_str().unwrap()), ("HF_ENDPOINT", &hub.endpoint)];
        let (settings, mut state) = (Settings::with(&variables), hub.state());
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

    fn fetch(&self, part: Part, need: Need) -> Result<PathBuf, HubError> {
        fetch_repo_part(MODEL, part, need, &self.settings)
    }

    #[track_caller]
    fn assert_gains(&self, part: Part, need: Need, weights: &[&str]) {
        let expected = SETTINGS.iter().chain(weights).map(ToString::to_string).collect();
        assert_eq!(files_in(&self.fetch(part, need).unwrap()), expected);
    }
}

#[test]
fn only_the_files_of_the_variant_are_fetched_and_only_once() {
    for lists_hashes in [false, true] {
        let world = World::new(lists_hashes);
        world.assert_gains(PLAIN, Need::Config, &[]);
        world.assert_gains(PLAIN, Need::Model, &[UNET, VAE[0], VAE[1]]);
        world.assert_gains(FP16, Need::Model, &[UNET, HALF_UNET, VAE[0], VAE[1]]);
        world.hub.state().requests.clear();
        world.fetch(FP16, Need::Model).unwrap();
        assert!(world.hub.state().requests.is_empty());
    }
}

#[test]
fn offline_a_pipeline_without_its_weights_is_absent() {
    for lists_hashes in [false, true] {
        let mut world = World::new(lists_hashes);
        world.fetch(FP16, Need::Config).unwrap();
        world.settings.offline = true;
        assert!(world.fetch(FP16, Need::Model).unwrap_err().is_absent());
    }
}

#[test]
fn a_lora_is_the_only_candidate_or_the_named_file() {
    let world = World::new(true);
    let lora = |file| world.fetch(Part::Lora { file }, Need::Model);
    assert!(matches!(lora(None), Err(HubError::SeveralLoras(..))));
    assert!(matches!(lora(Some("../x.safetensors")), Err(HubError::NoFile { .. })));
    assert!(lora(Some("whole.safetensors")).unwrap().is_file());

    let world = World::new(true);
    let names = ["style.safetensors", "optimizer.safetensors"];
    world.hub.state().files = names.map(|name| (name.into(), name.into())).into();
    assert!(world.fetch(Part::Lora { file: None }, Need::Model).unwrap().ends_with(names[0]));
}
