//! Selects the files that make up a diffusers pipeline, a single UNet or VAE, or a LoRA.

use std::path::{Path, PathBuf};

use super::cache::{self, FileNames, files_in};
use super::llm_files::{self, CONFIG};
use super::{FetchScope, HubError};

pub(super) const MODEL_INDEX: &str = "model_index.json";
const NETWORKS: [&str; 5] = ["text_encoder", "text_encoder_2", "unet", "vae", "safety_checker"];
const WEIGHTLESS_COMPONENTS: [&str; 4] =
    ["tokenizer", "tokenizer_2", "scheduler", "feature_extractor"];
/// The stems of weight files in diffusers and in transformers.
const WEIGHT_STEMS: [&str; 2] = ["diffusion_pytorch_model", "model"];
/// A file with one of these in its name is left over from training, and is not a LoRA.
const TRAINING_STATE: [&str; 3] = ["scheduler", "optimizer", "checkpoint"];

/// What to fetch from a repository. A `variant` applies to each network that has it, and the others
/// use their default weights.
#[derive(Clone, Copy, Debug)]
pub enum DiffusionAsset<'a> {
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
    let names = files_in(folder).into_iter().filter(|name| is_config_file(name));
    names.chain([MODEL_INDEX.into()]).map(|name| folder.join(name)).collect()
}

fn is_config_file(name: &str) -> bool {
    name.split_once('/').is_some_and(|(component, file)| {
        NETWORKS.iter().chain(&WEIGHTLESS_COMPONENTS).any(|known| *known == component)
            && (file.ends_with(".json") || file.ends_with(".txt"))
            && !file.contains(".index.")
            && !file.contains('/')
    })
}

/// A repository's file names, as far as they are known.
pub(super) struct RepoFiles<'a> {
    pub model: &'a str,
    pub listing: &'a FileNames,
}

impl RepoFiles<'_> {
    /// Calls `get` with the asset's files in several rounds, since some files name others. Returns
    /// the asset's path.
    pub fn resolve(
        &self,
        asset: DiffusionAsset,
        scope: FetchScope,
        root: &Path,
        get: impl Fn(Vec<String>) -> Result<(), HubError>,
    ) -> Result<PathBuf, HubError> {
        let (folders, variant) = match asset {
            DiffusionAsset::Lora { file } => {
                let name = self.lora(file)?;
                return get(vec![name.clone()]).map(|()| root.join(name));
            }
            DiffusionAsset::Network { variant } => {
                get(vec![self.listed(CONFIG)?])?;
                (vec![String::new()], variant)
            }
            DiffusionAsset::Pipeline { variant } => {
                // The index comes last, so that a snapshot that has it has every config file.
                let index = self.listed(MODEL_INDEX)?;
                get(self.listing.iter().filter(|name| is_config_file(name)).cloned().collect())?;
                get(vec![index])?;
                let index = cache::read_json(&root.join(MODEL_INDEX)).unwrap_or_default();
                let used = NETWORKS.iter().filter(|&&network| index[network][1].is_string());
                (used.map(|network| format!("{network}/")).collect(), variant)
            }
        };
        if scope == FetchScope::Model {
            let entries = folders.iter().map(|folder| self.weights_entry_point(folder, variant));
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

    /// Also true if the asset names no variant.
    pub fn has_variant_of(&self, asset: DiffusionAsset) -> bool {
        match asset {
            DiffusionAsset::Pipeline { variant: Some(variant) }
            | DiffusionAsset::Network { variant: Some(variant) } => {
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
        let not_found = || HubError::FileNotFound { model: self.model.into(), file: name.into() };
        self.listing.get(name).cloned().ok_or_else(not_found)
    }

    /// A network's only weight file, or its index.
    fn weights_entry_point(&self, folder: &str, variant: Option<&str>) -> Result<String, HubError> {
        let infixes =
            variant.map(|variant| format!(".{variant}")).into_iter().chain([String::new()]);
        let endings = infixes.flat_map(|infix| {
            [format!("{infix}.safetensors"), format!(".safetensors.index{infix}.json")]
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
