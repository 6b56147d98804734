//! Selects the files that make up a language model, and checks whether a snapshot has them all.

use std::fs;
use std::path::{Path, PathBuf};

use super::cache::{self, FileNames, Snapshot};
use super::{HubError, validate};
use crate::models::QUANTIZATION_FILES;
use crate::models::checkpoint::INDEX;
use crate::models::families::PREDICTION_HEAD;
use crate::models::quantization::lone_quantized_file;

pub(super) const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const PROCESSOR_CONFIG: &str = "processor_config.json";
const IMAGE_CONFIG: &str = "preprocessor_config.json";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
const TEMPLATES_FOLDER: &str = "additional_chat_templates/";
const INDEX_SUFFIX: &str = ".safetensors.index.json";

/// Files that a model need not have, but that change its results when it does.
pub(super) const OPTIONAL: [&str; 9] = [
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TEMPLATE,
    "special_tokens_map.json",
    "added_tokens.json",
    PROCESSOR_CONFIG,
    IMAGE_CONFIG,
    PROCESSOR_TEMPLATE,
];
/// The older forms of `tokenizer.json`.
const VOCABULARIES: [&str; 3] = ["vocab.json", "merges.txt", "tokenizer.model"];

pub(super) enum SnapshotState {
    Complete,
    /// The model would run, but nothing on disk says whether the hub also has this file.
    MaybeMissing(&'static str),
    Missing(String),
}

/// The files in a model's folder, other than weights, that can change its results.
pub fn settings_files(folder: &Path) -> Vec<PathBuf> {
    let known = [CONFIG].into_iter().chain(OPTIONAL).chain(VOCABULARIES);
    let templates = fs::read_dir(folder.join(TEMPLATES_FOLDER)).into_iter().flatten().flatten();
    let paths = known.map(|name| folder.join(name)).chain(templates.map(|entry| entry.path()));
    let mut files: Vec<_> = paths.filter(|path| path.is_file()).collect();
    files.sort();
    files
}

/// The files of `listing`, besides `config.json`, that describe the weights: the index and any
/// quantisation config.
pub(super) fn weight_metadata_files(folder: &Path, listing: &FileNames) -> FileNames {
    let index = weights_entry_point(folder, listing).filter(|entry| is_index(entry));
    let names = QUANTIZATION_FILES.into_iter().map(String::from);
    names.filter(|name| listing.contains(name)).chain(index).collect()
}

/// The tokenizer, template, generation and processor files of `listing`.
pub(super) fn auxiliary_files(listing: &FileNames) -> Vec<String> {
    let is_needed = |name: &&String| {
        OPTIONAL.iter().chain(&VOCABULARIES).any(|known| known == name)
            || name.starts_with(TEMPLATES_FOLDER)
                && name.ends_with(".jinja")
                && validate::is_file_name(name)
    };
    listing.iter().filter(is_needed).cloned().collect()
}

/// The single weight file or the index, in transformers' order of preference.
pub(super) fn weights_entry_point(folder: &Path, listing: &FileNames) -> Option<String> {
    let config = cache::read_json(&folder.join(CONFIG)).unwrap_or_default();
    if let Some(name) = config["transformers_weights"].as_str() {
        return is_weights(name.trim_end_matches(".index.json")).then(|| name.into());
    }
    let standard = ["model.safetensors", INDEX];
    let indexes = listing.iter().filter(|name| name.ends_with(INDEX_SUFFIX));
    let indexes: Vec<_> =
        indexes.filter(|name| !name.contains('/') && validate::is_file_name(name)).collect();
    match (standard.into_iter().find(|name| listing.contains(*name)), &indexes[..]) {
        (Some(name), _) => Some(name.into()),
        (None, [index]) => Some(index.to_string()),
        (None, _) => lone_quantized_file(listing).filter(|name| is_weights(name)).cloned(),
    }
}

pub(super) fn is_index(name: &str) -> bool {
    // diffusers puts a variant between the two.
    name.contains(".safetensors.index.") && name.ends_with(".json")
}

fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") && validate::is_file_name(name)
}

/// The weight files that `entry` stands for. An index must be in the folder already.
pub(super) fn weight_files(folder: &Path, entry: &str) -> Result<FileNames, HubError> {
    if !is_index(entry) {
        return Ok([entry.into()].into());
    }
    let unusable = |problem| HubError::BadIndex { path: folder.join(entry), problem };
    let index = cache::read_json(&folder.join(entry)).map_err(unusable)?;
    let map = index["weight_map"].as_object().filter(|map| !map.is_empty());
    let file = |value: &serde_json::Value| match value.as_str() {
        Some(name) if is_weights(name) => Ok(name.to_owned()),
        _ => Err(unusable(format!("{value} is not a safetensors file in the model's folder"))),
    };
    map.ok_or_else(|| unusable("it has no weight_map".into()))?.values().map(file).collect()
}

/// The index, if it may name the file of a prediction head. One may lie beside a single weight file.
pub(super) fn head_index(folder: &Path, listing: &FileNames) -> Option<String> {
    let config = cache::read_json(&folder.join(CONFIG)).ok()?;
    let declares_head = |it: &serde_json::Value| it["mtp_num_hidden_layers"].as_u64() > Some(0);
    let is_declared = declares_head(&config) || declares_head(&config["text_config"]);
    listing.get(INDEX).filter(|_| is_declared).cloned()
}

/// The files of `listing` in which [`head_index`] puts a prediction head.
pub(super) fn head_files(folder: &Path, listing: &FileNames) -> FileNames {
    let index = head_index(folder, listing).and_then(|it| cache::read_json(&folder.join(it)).ok());
    let tensors = index.iter().filter_map(|index| index["weight_map"].as_object()).flatten();
    let files = tensors.filter(|(name, _)| PREDICTION_HEAD.covers(name));
    let files = files.filter_map(|(_, file)| listing.get(file.as_str()?));
    files.filter(|name| is_weights(name)).cloned().collect()
}

/// Whether a snapshot that has `config.json` is enough to plan from. Cached weights show whether
/// they are quantised.
pub(super) fn state_of_config(snapshot: &Snapshot) -> SnapshotState {
    let is_unknown = |name: &&str| !snapshot.has(name) && !snapshot.is_marked_no_exist(name);
    let mut unknown = QUANTIZATION_FILES.into_iter().filter(is_unknown).peekable();
    if unknown.peek().is_none()
        || matches!(state(snapshot), Ok(SnapshotState::Complete | SnapshotState::MaybeMissing(_)))
    {
        return SnapshotState::Complete;
    }
    let saved = snapshot.saved_listing();
    let maybe_missing =
        unknown.find(|name| saved.as_ref().is_none_or(|saved| saved.contains(*name)));
    maybe_missing.map_or(SnapshotState::Complete, SnapshotState::MaybeMissing)
}

/// Whether a snapshot is complete, judged from the disk alone, whichever tool wrote it.
pub(super) fn state(snapshot: &Snapshot) -> Result<SnapshotState, HubError> {
    let saved = snapshot.saved_listing();
    let listing = saved.clone().unwrap_or_else(|| cache::entries(&snapshot.folder));
    let Some(entry) = weights_entry_point(&snapshot.folder, &listing) else {
        return Ok(SnapshotState::Missing("model.safetensors".into()));
    };
    if !snapshot.has(&entry) {
        return Ok(SnapshotState::Missing(entry));
    }
    let mut needed = auxiliary_files(&listing);
    if listing.contains(TOKENIZER) {
        needed.retain(|name| !VOCABULARIES.contains(&name.as_str()));
    }
    needed.extend(weight_files(&snapshot.folder, &entry)?);
    if let Some(name) = needed.into_iter().find(|name| !snapshot.has(name)) {
        return Ok(SnapshotState::Missing(name));
    }

    let is_known =
        |name| saved.is_some() || snapshot.has(name) || snapshot.is_marked_no_exist(name);
    if !is_known(TOKENIZER) && !VOCABULARIES.iter().any(|name| snapshot.has(name)) {
        return Ok(SnapshotState::Missing(TOKENIZER.into()));
    }
    let has_inline_template =
        || snapshot.json(TOKENIZER_CONFIG).is_ok_and(|config| !config["chat_template"].is_null());
    let has_vision = snapshot.json(CONFIG).is_ok_and(|config| config["vision_config"].is_object());
    let maybe_missing = [GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, TEMPLATE]
        .into_iter()
        .chain(
            [PROCESSOR_CONFIG, IMAGE_CONFIG, PROCESSOR_TEMPLATE].into_iter().filter(|_| has_vision),
        )
        .find(|&name| !(is_known(name) || name == TEMPLATE && has_inline_template()));
    Ok(maybe_missing.map_or(SnapshotState::Complete, SnapshotState::MaybeMissing))
}
