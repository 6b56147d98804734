//! Reads a pipeline's description from `model_index.json` and each network's configuration.

use std::path::{Path, PathBuf};

use crynux_protocol::diffusion::{Pipeline, SafetyChecker};
use serde_json::{Map, Value};

use super::files::DIFFUSERS_STEM;
use super::{PipelinePaths, networks};
use crate::models::checkpoint::read_json;
use crate::models::config::CONFIG_LIMIT;
use crate::models::fields::Fields;
use crate::models::{ConfigError, FileProblem, Unsupported};

/// What `model_index.json` says.
struct ModelIndex {
    is_xl: bool,
    has_checker: bool,
}

/// Describes the pipeline without reading any weights.
pub fn describe(sources: &PipelinePaths) -> Result<Pipeline, ConfigError> {
    let index_file = sources.base.join("model_index.json");
    if !index_file.exists() && sources.base.join("config.json").exists() {
        return Err(ConfigError::NoPipeline(sources.base.clone()));
    }
    let ModelIndex { is_xl, has_checker } = parse(&index_file, index)?;
    let config = |network| config_path(sources, network);
    let mut encoders = vec![parse(&config("text_encoder"), |it| networks::encoder(it, false))?];
    if is_xl {
        encoders.push(parse(&config("text_encoder_2"), |it| networks::encoder(it, true))?);
    }
    let unet = parse(&config("unet"), |it| networks::unet(it, &encoders))?;
    let vae = parse(&config("vae"), |it| networks::vae(it, &unet))?;
    Ok(Pipeline {
        family: if is_xl { "stable-diffusion-xl" } else { "stable-diffusion" }.into(),
        encoders,
        unet,
        vae,
        checker: has_checker.then(|| checker(&sources.base)).transpose()?,
        adapters: Default::default(),
    })
}

fn parse<T>(
    path: &Path,
    read: impl FnOnce(Fields) -> Result<T, Unsupported>,
) -> Result<T, ConfigError> {
    let json: Map<String, Value> = read_json(path, CONFIG_LIMIT)
        .map_err(|problem| ConfigError::File { path: path.into(), problem })?;
    let config = Fields(&json);
    let unquantized =
        config.forbid(&["quantization_config"], "use a checkpoint that is not quantised");
    unquantized
        .and_then(|()| read(config))
        .map_err(|cause| ConfigError::Unsupported { path: path.into(), cause })
}

/// A network's config file. A single weight file uses the config of the network that it replaces,
/// unless diffusers saved one beside it.
fn config_path(sources: &PipelinePaths, network: &str) -> PathBuf {
    let usual = sources.base.join(network).join("config.json");
    match sources.replacement(network) {
        None => usual,
        Some(folder) if !folder.is_file() => folder.join("config.json"),
        Some(file) => {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            let beside = file.with_file_name("config.json");
            if name.starts_with(DIFFUSERS_STEM) && beside.exists() { beside } else { usual }
        }
    }
}

fn index(config: Fields) -> Result<ModelIndex, Unsupported> {
    let is_xl = match config.text("_class_name", None)? {
        "StableDiffusionPipeline" => false,
        "StableDiffusionXLPipeline" => true,
        _ => {
            let why = "it must be StableDiffusionPipeline or StableDiffusionXLPipeline";
            return Err(config.unsupported("_class_name", why));
        }
    };
    let class = |key| config.get(key).and_then(|entry| entry.get(1)?.as_str());
    let has_checker = !is_xl && class("safety_checker").is_some();
    let networks = [
        ("unet", "UNet2DConditionModel", true),
        ("vae", "AutoencoderKL", true),
        ("text_encoder", "CLIPTextModel", true),
        ("text_encoder_2", "CLIPTextModelWithProjection", is_xl),
        ("safety_checker", "StableDiffusionSafetyChecker", has_checker),
    ];
    for (key, expected, is_used) in networks {
        if is_used && class(key) != Some(expected) {
            return Err(config.unsupported(key, format!("it must be a {expected}")));
        }
    }
    if config.get("add_watermarker") == Some(&Value::Bool(true)) {
        return Err(config.unsupported("add_watermarker", "watermarking is not implemented"));
    }
    Ok(ModelIndex { is_xl, has_checker })
}

/// Nearly every pipeline has the same safety checker, so a plan can be made without its files. Its
/// weights are needed all the same.
fn checker(base: &Path) -> Result<SafetyChecker, ConfigError> {
    let or_else = |read, assumed| match read {
        Err(ConfigError::File { problem: FileProblem::Missing, .. }) => Ok(assumed),
        read => read,
    };
    let network = parse(&base.join("safety_checker/config.json"), networks::checker);
    let network: SafetyChecker = or_else(network, networks::default_checker())?;
    let path = base.join("feature_extractor/preprocessor_config.json");
    or_else(parse(&path, |config| networks::preprocessing(config, network.clone())), network)
}
