//! Which of a repository's files make up a pipeline, one network of it, or a LoRA.

use std::path::{Path, PathBuf};

use super::cache::{self, Names, files_in};
use super::llm_files::{self, CONFIG};
use super::{HubError, Need};

pub(super) const MODEL_INDEX: &str = "model_index.json";
const NETWORKS: [&str; 5] = ["text_encoder", "text_encoder_2", "unet", "vae", "safety_checker"];
const WEIGHTLESS: [&str; 4] = ["tokenizer", "tokenizer_2", "scheduler", "feature_extractor"];
/// diffusers' and transformers'.
const WEIGHT_STEMS: [&str; 2] = ["diffusion_pytorch_model", "model"];
/// A file with one of these in its name is left over from training, and is no LoRA.
const TRAINING_STATE: [&str; 3] = ["scheduler", "optimizer", "checkpoint"];

/// A `variant` counts for each network that has it, and the others take their plain weights.
#[derive(Clone, Copy, Debug)]
pub enum Part<'a> {
    Pipeline {
        variant: Option<&'a str>,
    },
    /// A UNet or a VAE that is a repository of its own.
    Network {
        variant: Option<&'a str>,
    },
    Lora {
        file: Option<&'a str>,
    },
}

/// The files in a pipeline's folder, other than weights, that can change its results.
pub fn pipeline_settings_files(folder: &Path) -> Vec<PathBuf> {
    let names = files_in(folder).into_iter().filter(|name| is_setting(name));
    names.chain([MODEL_INDEX.into()]).map(|name| folder.join(name)).collect()
}

fn is_setting(name: &str) -> bool {
    name.split_once('/').is_some_and(|(component, file)| {
        NETWORKS.iter().chain(&WEIGHTLESS).any(|known| *known == component)
            && (file.ends_with(".json") || file.ends_with(".txt"))
            && !file.contains(".index.")
            && !file.contains('/')
    })
}

/// A repository, as far as its files are known.
pub(super) struct Source<'a> {
    pub model: &'a str,
    pub listing: &'a Names,
}

impl Source<'_> {
    /// Has `get` provide the part's files, in rounds, since some of them name others.
    pub fn gather(
        &self,
        part: Part,
        need: Need,
        root: &Path,
        get: impl Fn(Vec<String>) -> Result<(), HubError>,
    ) -> Result<PathBuf, HubError> {
        let (folders, variant) = match part {
            Part::Lora { file } => {
                let name = self.lora(file)?;
                return get(vec![name.clone()]).map(|()| root.join(name));
            }
            Part::Network { variant } => {
                get(vec![self.listed(CONFIG)?])?;
                (vec![String::new()], variant)
            }
            Part::Pipeline { variant } => {
                // The index comes last, so that a snapshot that has it has every setting.
                let index = self.listed(MODEL_INDEX)?;
                get(self.listing.iter().filter(|name| is_setting(name)).cloned().collect())?;
                get(vec![index])?;
                let index = cache::read_json(&root.join(MODEL_INDEX)).unwrap_or_default();
                let used = NETWORKS.iter().filter(|&&network| index[network][1].is_string());
                (used.map(|network| format!("{network}/")).collect(), variant)
            }
        };
        if need == Need::Model {
            let entries = folders.iter().map(|folder| self.weights_entry(folder, variant));
            let entries = entries.collect::<Result<Vec<_>, _>>()?;
            get(entries.iter().filter(|entry| llm_files::is_index(entry)).cloned().collect())?;
            let mut files = Vec::new();
            for (folder, entry) in folders.iter().zip(&entries) {
                let prefix = if llm_files::is_index(entry) { folder.as_str() } else { "" };
                let names = llm_files::weight_files(root, entry)?;
                files.extend(names.iter().map(|name| format!("{prefix}{name}")));
            }
            get(files)?;
        }
        Ok(root.into())
    }

    /// True too if the part names no variant.
    pub fn has_variant_of(&self, part: Part) -> bool {
        match part {
            Part::Pipeline { variant: Some(variant) }
            | Part::Network { variant: Some(variant) } => {
                self.listing.iter().any(|name| name.contains(&format!(".{variant}.")))
            }
            _ => true,
        }
    }

    /// The named file, or else the only one.
    pub fn lora(&self, file: Option<&str>) -> Result<String, HubError> {
        if let Some(file) = file {
            return self.listed(file);
        }
        let is_lora = |name: &&String| {
            name.ends_with(".safetensors") && !TRAINING_STATE.iter().any(|it| name.contains(it))
        };
        match self.listing.iter().filter(is_lora).collect::<Vec<_>>()[..] {
            [] => Err(self.no_safetensors("")),
            [only] => Ok(only.clone()),
            [first, ..] => Err(HubError::SeveralLoras(self.model.into(), first.clone())),
        }
    }

    fn listed(&self, name: &str) -> Result<String, HubError> {
        let absent = || HubError::NoFile { model: self.model.into(), file: name.into() };
        self.listing.get(name).cloned().ok_or_else(absent)
    }

    /// A network's single file of weights, or its index.
    fn weights_entry(&self, folder: &str, variant: Option<&str>) -> Result<String, HubError> {
        let marks = variant.map(|variant| format!(".{variant}")).into_iter().chain([String::new()]);
        let endings = marks.flat_map(|mark| {
            [format!("{mark}.safetensors"), format!(".safetensors.index{mark}.json")]
        });
        let mut names =
            endings.flat_map(|ending| WEIGHT_STEMS.map(|stem| format!("{folder}{stem}{ending}")));
        names.find(|name| self.listing.contains(name)).ok_or_else(|| self.no_safetensors(folder))
    }

    fn no_safetensors(&self, folder: &str) -> HubError {
        let is_weights = |name: &&String| {
            name.starts_with(folder) && (name.ends_with(".bin") || name.ends_with(".safetensors"))
        };
        let found = self.listing.iter().find(is_weights);
        let found = found.map(|name| format!(" of the variant asked for, only {name:?}"));
        HubError::NoSafetensors { model: self.model.into(), found: found.unwrap_or_default() }
    }
}
