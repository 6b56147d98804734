//! Which files hold a network's weights.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::Sources;
use crate::models::CheckpointError;
use crate::models::checkpoint::Listing;

pub const DIFFUSERS_STEM: &str = "diffusion_pytorch_model";
const TRANSFORMERS_STEM: &str = "model";
const USUAL_LORA: &str = "pytorch_lora_weights.safetensors";
const PICKLE_ENDINGS: [&str; 4] = [".bin", ".ckpt", ".pt", ".pth"];

/// Absolute paths. As in diffusers, a network that lacks the variant uses its plain files.
pub fn of_network(sources: &Sources, network: &str) -> Result<Vec<PathBuf>, CheckpointError> {
    let stem = if matches!(network, "unet" | "vae") { DIFFUSERS_STEM } else { TRANSFORMERS_STEM };
    let plain = vec![format!("{stem}.safetensors"), format!("{stem}.safetensors.index.json")];
    let varied = sources.variant.iter().flat_map(|variant| {
        [
            format!("{stem}.{variant}.safetensors"),
            format!("{stem}.safetensors.index.{variant}.json"),
            format!("{stem}.{variant}.safetensors.index.json"),
        ]
    });
    let (place, wanted) = match sources.replacement(network) {
        // The variant is the base model's, so here it is only a fallback.
        Some(place) => (place.into(), [plain, varied.collect()].concat()),
        None => (sources.base.join(network), [varied.collect(), plain].concat()),
    };
    let path = choose(&place, &wanted, false)?;
    if path.extension().is_none_or(|extension| extension != "json") {
        return Ok(vec![path]);
    }
    let listing = Listing::from_index(path.parent().unwrap_or(&path), &path);
    Ok(listing.map_err(CheckpointError::reading(&path))?.files)
}

pub fn of_lora(place: &Path) -> Result<PathBuf, CheckpointError> {
    choose(place, &[USUAL_LORA.into()], true)
}

/// `place` itself if it is no folder, else the first of the wanted files in it.
fn choose(place: &Path, wanted: &[String], takes_lone: bool) -> Result<PathBuf, CheckpointError> {
    let place = std::path::absolute(place).map_err(CheckpointError::reading(place))?;
    let is_pickle = |name: &str| PICKLE_ENDINGS.iter().any(|ending| name.ends_with(ending));
    if !place.is_dir() {
        let name = place.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if is_pickle(&name) {
            let folder = place.parent().unwrap_or(&place).into();
            return Err(CheckpointError::Pickle { folder, example: name });
        }
        return Ok(place);
    }
    let entries = fs::read_dir(&place).map_err(CheckpointError::reading(&place))?;
    let names: BTreeSet<String> =
        entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    if let Some(name) = wanted.iter().find(|name| names.contains(*name)) {
        return Ok(place.join(name));
    }
    let others: Vec<_> = names.iter().filter(|name| name.ends_with(".safetensors")).collect();
    let advice = match (&others[..], names.iter().find(|name| is_pickle(name))) {
        ([lone], _) if takes_lone => return Ok(place.join(lone)),
        ([], Some(example)) => {
            return Err(CheckpointError::Pickle { folder: place, example: example.clone() });
        }
        ([], None) => "download the weights".into(),
        ([other, ..], _) if takes_lone => format!("name one of its files, such as {other}"),
        ([other, ..], _) => format!("it has {other}, so name that file's variant"),
    };
    Err(CheckpointError::NoFile { folder: place, name: wanted[0].clone(), advice })
}
