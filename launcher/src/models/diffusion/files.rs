//! Finds the files that hold a network's or a LoRA's weights.

use std::path::{Path, PathBuf};

use super::PipelinePaths;
use crate::models::CheckpointError;
use crate::models::checkpoint::{WeightFiles, file_names};

pub const DIFFUSERS_STEM: &str = "diffusion_pytorch_model";
const TRANSFORMERS_STEM: &str = "model";
const DEFAULT_LORA: &str = "pytorch_lora_weights.safetensors";
const PICKLE_EXTENSIONS: [&str; 4] = [".bin", ".ckpt", ".pt", ".pth"];

/// A network's weight files, as absolute paths. As in diffusers, a network that lacks the variant
/// uses its default files.
pub fn of_network(sources: &PipelinePaths, network: &str) -> Result<Vec<PathBuf>, CheckpointError> {
    let stem = if matches!(network, "unet" | "vae") { DIFFUSERS_STEM } else { TRANSFORMERS_STEM };
    let default_names =
        vec![format!("{stem}.safetensors"), format!("{stem}.safetensors.index.json")];
    let variant_names = sources.variant.iter().flat_map(|variant| {
        [
            format!("{stem}.{variant}.safetensors"),
            format!("{stem}.safetensors.index.{variant}.json"),
            format!("{stem}.{variant}.safetensors.index.json"),
        ]
    });
    let (location, candidates) = match sources.replacement(network) {
        // The variant is the base model's, so here it is only a fallback.
        Some(location) => (location.into(), [default_names, variant_names.collect()].concat()),
        None => (sources.base.join(network), [variant_names.collect(), default_names].concat()),
    };
    let path = choose(&location, &candidates, false)?;
    if path.extension().is_none_or(|extension| extension != "json") {
        return Ok(vec![path]);
    }
    let listing = WeightFiles::from_index(path.parent().unwrap_or(&path), &path);
    Ok(listing.map_err(CheckpointError::reading(&path))?.files)
}

pub fn of_lora(location: &Path) -> Result<PathBuf, CheckpointError> {
    choose(location, &[DEFAULT_LORA.into()], true)
}

/// `location` itself if it is not a folder, else the first of the candidates in it.
fn choose(
    location: &Path,
    candidates: &[String],
    accepts_any_single: bool,
) -> Result<PathBuf, CheckpointError> {
    let location = std::path::absolute(location).map_err(CheckpointError::reading(location))?;
    let is_pickle = |name: &str| PICKLE_EXTENSIONS.iter().any(|ending| name.ends_with(ending));
    if !location.is_dir() {
        let name = location.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if is_pickle(&name) {
            let folder = location.parent().unwrap_or(&location).into();
            return Err(CheckpointError::Pickle { folder, example: name });
        }
        return Ok(location);
    }
    let names = file_names(&location).map_err(CheckpointError::reading(&location))?;
    if let Some(name) = candidates.iter().find(|name| names.contains(*name)) {
        return Ok(location.join(name));
    }
    let others: Vec<_> = names.iter().filter(|name| name.ends_with(".safetensors")).collect();
    let advice = match (&others[..], names.iter().find(|name| is_pickle(name))) {
        ([single], _) if accepts_any_single => return Ok(location.join(single)),
        ([], Some(example)) => {
            return Err(CheckpointError::Pickle { folder: location, example: example.clone() });
        }
        ([], None) => "download the weights".into(),
        ([other, ..], _) if accepts_any_single => format!("name one of its files, such as {other}"),
        ([other, ..], _) => format!("it has {other}, so name that file's variant"),
    };
    Err(CheckpointError::NoFile { folder: location, name: candidates[0].clone(), advice })
}
