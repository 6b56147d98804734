//! Which of a repository's files make up the model, and whether a snapshot has them all.

use std::fs;
use std::path::{Path, PathBuf};

use super::cache::{self, Names, Snapshot};
use super::{HubError, validate};
use crate::models::QUANTISATION_FILES;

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

pub(super) enum State {
    Complete,
    /// It would run, but nothing says whether the hub has this file as well.
    Unsure(&'static str),
    Lacks(String),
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

/// The files of `listing` beside `config.json` that say what the weights hold.
pub(super) fn descriptions(folder: &Path, listing: &Names) -> Names {
    let index = weights_entry(folder, listing).filter(|entry| is_index(entry));
    let names = QUANTISATION_FILES.into_iter().map(String::from);
    names.filter(|name| listing.contains(name)).chain(index).collect()
}

/// The small files of `listing` that go with the weights.
pub(super) fn companions(listing: &Names) -> Vec<String> {
    let is_wanted = |name: &&String| {
        OPTIONAL.iter().chain(&VOCABULARIES).any(|known| known == name)
            || name.starts_with(TEMPLATES_FOLDER)
                && name.ends_with(".jinja")
                && validate::is_file_name(name)
    };
    listing.iter().filter(is_wanted).cloned().collect()
}

/// The single weight file or the index, in transformers' order of preference.
pub(super) fn weights_entry(folder: &Path, listing: &Names) -> Option<String> {
    let config = cache::read_json(&folder.join(CONFIG)).unwrap_or_default();
    if let Some(name) = config["transformers_weights"].as_str() {
        return is_weights(name.trim_end_matches(".index.json")).then(|| name.into());
    }
    let usual = ["model.safetensors", "model.safetensors.index.json"];
    let indexes = listing.iter().filter(|name| name.ends_with(INDEX_SUFFIX));
    let indexes: Vec<_> =
        indexes.filter(|name| !name.contains('/') && validate::is_file_name(name)).collect();
    match (usual.into_iter().find(|name| listing.contains(*name)), &indexes[..]) {
        (Some(name), _) => Some(name.into()),
        (None, [index]) => Some(index.to_string()),
        (None, _) => None,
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
pub(super) fn weight_files(folder: &Path, entry: &str) -> Result<Names, HubError> {
    if !is_index(entry) {
        return Ok([entry.into()].into());
    }
    let unusable = |problem| HubError::Index { path: folder.join(entry), problem };
    let index = cache::read_json(&folder.join(entry)).map_err(unusable)?;
    let map = index["weight_map"].as_object().filter(|map| !map.is_empty());
    let file = |value: &serde_json::Value| match value.as_str() {
        Some(name) if is_weights(name) => Ok(name.to_owned()),
        _ => Err(unusable(format!("{value} is not a safetensors file in the model's folder"))),
    };
    map.ok_or_else(|| unusable("it has no weight_map".into()))?.values().map(file).collect()
}

/// Whether a snapshot that has `config.json` is enough to plan from. Weights speak for themselves.
pub(super) fn state_of_config(snapshot: &Snapshot) -> State {
    let is_open = |name: &&str| !snapshot.has(name) && !snapshot.is_marked_absent(name);
    let mut open = QUANTISATION_FILES.into_iter().filter(is_open).peekable();
    if open.peek().is_none() || matches!(state(snapshot), Ok(State::Complete | State::Unsure(_))) {
        return State::Complete;
    }
    let saved = snapshot.saved_listing();
    let unsure = open.find(|name| saved.as_ref().is_none_or(|saved| saved.contains(*name)));
    unsure.map_or(State::Complete, State::Unsure)
}

/// Judges a snapshot, whoever wrote it, from the disk alone.
pub(super) fn state(snapshot: &Snapshot) -> Result<State, HubError> {
    let saved = snapshot.saved_listing();
    let listing = saved.clone().unwrap_or_else(|| cache::entries(&snapshot.folder));
    let Some(entry) = weights_entry(&snapshot.folder, &listing) else {
        return Ok(State::Lacks("model.safetensors".into()));
    };
    if !snapshot.has(&entry) {
        return Ok(State::Lacks(entry));
    }
    let mut needed = companions(&listing);
    if listing.contains(TOKENIZER) {
        needed.retain(|name| !VOCABULARIES.contains(&name.as_str()));
    }
    needed.extend(weight_files(&snapshot.folder, &entry)?);
    if let Some(name) = needed.into_iter().find(|name| !snapshot.has(name)) {
        return Ok(State::Lacks(name));
    }

    let is_settled =
        |name| saved.is_some() || snapshot.has(name) || snapshot.is_marked_absent(name);
    if !is_settled(TOKENIZER) && !VOCABULARIES.iter().any(|name| snapshot.has(name)) {
        return Ok(State::Lacks(TOKENIZER.into()));
    }
    let has_inline_template =
        || snapshot.json(TOKENIZER_CONFIG).is_ok_and(|config| !config["chat_template"].is_null());
    let sees = snapshot.json(CONFIG).is_ok_and(|config| config["vision_config"].is_object());
    let unsure = [GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, TEMPLATE]
        .into_iter()
        .chain([PROCESSOR_CONFIG, IMAGE_CONFIG, PROCESSOR_TEMPLATE].into_iter().filter(|_| sees))
        .find(|&name| !(is_settled(name) || name == TEMPLATE && has_inline_template()));
    Ok(unsure.map_or(State::Complete, State::Unsure))
}
