//! A model's `config.json`.

use std::path::{Path, PathBuf};

use crynux_protocol::description::{DType, Description, Vision};
use crynux_protocol::weights::Checkpoint;
use serde_json::{Map, Value};

use super::checkpoint::{self, CheckpointError, FileProblem, Survey};
use super::families::{Family, Quirks};
use super::fields::{Fields, Unsupported};
use super::quantization;

pub(super) const CONFIG_LIMIT: u64 = 16 << 20;
const CODE_CLASSES: [&str; 2] = ["AutoModelForCausalLM", "AutoModelForImageTextToText"];

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {}: {problem}", path.display())]
    File { path: PathBuf, problem: FileProblem },
    #[error("{} has no config.json; name the folder that holds the model's files", .0.display())]
    Missing(PathBuf),
    #[error("{} is a diffusers pipeline and no language model; `crynux-launch image` runs it", .0.display())]
    Diffusers(PathBuf),
    #[error("{} is no diffusers pipeline; `crynux-launch run` runs language models", .0.display())]
    NoPipeline(PathBuf),
    #[error("{}: {cause}", path.display())]
    Unsupported { path: PathBuf, cause: Unsupported },
}

/// A vision tower that the configuration describes and the checkpoint lacks. It displays as the
/// refusal of an image.
#[derive(Clone, Debug, thiserror::Error)]
#[error("this model reads only text, since its checkpoint lacks the vision tensor {tensor}")]
pub struct AbsentTower {
    /// A prompt is still made as for a vision model.
    pub vision: Vision,
    tensor: String,
}

#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub description: Description,
    pub absent_tower: Option<AbsentTower>,
    /// The dtype that the configuration names, if any.
    pub dtype: Option<DType>,
    /// That of `text_config`, which transformers ignores. It tells what absent weights will hold.
    text_dtype: Option<DType>,
    /// Whether it names Python code, which the stock worker runs and we do not.
    pub has_own_code: bool,
    family: &'static Family,
    /// The weight file or index that the configuration names in place of the usual ones.
    weights_file: Option<String>,
}

impl ModelConfig {
    pub fn load(folder: &Path) -> Result<Self, ConfigError> {
        let path = folder.join("config.json");
        match checkpoint::read_json::<Map<String, Value>>(&path, CONFIG_LIMIT) {
            Ok(json) => {
                let config = Self::from_json(&json)
                    .map_err(|cause| ConfigError::Unsupported { path, cause })?;
                config.refuse_quantised(folder, Fields(&json)).map(|()| config)
            }
            Err(FileProblem::Missing) if folder.join("model_index.json").exists() => {
                Err(ConfigError::Diffusers(folder.into()))
            }
            Err(FileProblem::Missing) => Err(ConfigError::Missing(folder.into())),
            Err(problem) => Err(ConfigError::File { path, problem }),
        }
    }

    pub fn from_json(json: &Map<String, Value>) -> Result<Self, Unsupported> {
        let config = Fields(json);
        let family = Family::of(config)?;
        refuse_other_arithmetic(config)?;
        let text = config.optional_object("text_config")?;
        text.map_or(Ok(()), refuse_other_arithmetic)?;
        let names_code = |map: &Value| CODE_CLASSES.iter().any(|class| map.get(class).is_some());
        let has_own_code = config.get("auto_map").is_some_and(names_code);
        if has_own_code && !family.quirks.names_adopted_code {
            return Err(config.refuse("auto_map", "a model's own Python code is never run"));
        }
        Ok(Self {
            description: (family.describe)(config)?,
            absent_tower: None,
            dtype: dtype(config)?,
            text_dtype: text.and_then(|text| dtype(text).ok().flatten()),
            has_own_code,
            family,
            weights_file: config.optional_text("transformers_weights")?.map(String::from),
        })
    }

    pub fn quirks(&self) -> Quirks {
        self.family.quirks
    }

    /// Weights that are there have the last word, since a dequantised checkpoint may keep the
    /// quantiser's files, and a quantised one may have lost them.
    fn refuse_quantised(&self, folder: &Path, json: Fields) -> Result<(), ConfigError> {
        let survey = self.survey(folder);
        let Some(matrix) = survey.as_ref().and_then(Survey::typical_matrix) else {
            return quantization::refuse_declared(folder, json);
        };
        if matrix.supported_dtype().is_some() {
            return Ok(());
        }
        quantization::refuse_declared(folder, json)?;
        let what = format!("a checkpoint with {} matrices", matrix.dtype);
        let cause = Unsupported::new(what, quantization::ADVICE);
        Err(ConfigError::Unsupported { path: folder.into(), cause })
    }

    /// Adapts the description to what the checkpoint stores. Call it before planning. Faults in the
    /// files are left to [`Self::checkpoint`].
    ///
    /// A head that is stored beside the embedding is untied. transformers ties two stored matrices
    /// only if they are equal, and never under tensor parallel, where it compares them after
    /// splitting the head. Where it does tie them, a separate head gives the same bits.
    ///
    /// A vision tower that lacks tensors is left out. transformers fills it with random numbers,
    /// which no text passes through.
    pub fn fit_to_checkpoint(&mut self, folder: &Path) {
        let Description { tied_head, vision, .. } = &self.description;
        if !tied_head && vision.is_none() {
            return;
        }
        let Some(survey) = self.survey(folder) else { return };
        let is_tied = *tied_head && !survey.has_head_and_embedding();
        let missing = survey.missing_from_tower();
        self.description.tied_head = is_tied;
        if let Some(tensor) = missing {
            let vision = self.description.vision.take();
            self.absent_tower = vision.map(|vision| AbsentTower { vision, tensor });
        }
    }

    fn survey(&self, folder: &Path) -> Option<Survey<'_>> {
        let files = checkpoint::Listing::find(folder, self.weights_file.as_deref()).ok()?;
        Some(Survey::new(&self.description, &self.family.names, files))
    }

    /// Finds and checks every tensor. It reads only headers, unless a tied head is stored beside
    /// the embedding, when it also compares the two.
    pub fn checkpoint(&self, folder: &Path) -> Result<Checkpoint, CheckpointError> {
        let files = checkpoint::Listing::find(folder, self.weights_file.as_deref())?;
        checkpoint::locate(&self.description, &self.family.names, files)
    }

    /// What `dtype="auto"` means: the configuration's, else the checkpoint's, else float32.
    pub fn auto_dtype(&self, folder: &Path) -> DType {
        let stored =
            || checkpoint::Listing::find(folder, self.weights_file.as_deref()).ok()?.dtype();
        self.dtype.or_else(stored).or(self.text_dtype).unwrap_or(DType::Float32)
    }
}

/// Settings with which transformers computes something else, whatever the family.
fn refuse_other_arithmetic(config: Fields) -> Result<(), Unsupported> {
    config.forbid(&["quantization_config"], quantization::ADVICE)?;
    config.forbid(&["per_layer_config"], "all layers must have one shape")?;
    if config.get("add_cross_attention") == Some(&Value::Bool(true)) {
        return Err(config.refuse("add_cross_attention", "the decoder has no cross attention"));
    }
    if !config.flag("is_causal", true)? {
        return Err(config.refuse("is_causal", "attention is always causal"));
    }
    for key in ["attn_implementation", "_attn_implementation"] {
        if config.optional_text(key)?.is_some_and(|name| name != "sdpa") {
            return Err(config.refuse(key, "attention is always sdpa"));
        }
    }
    Ok(())
}

fn dtype(config: Fields) -> Result<Option<DType>, Unsupported> {
    let key = if config.get("dtype").is_some() { "dtype" } else { "torch_dtype" };
    let parse = |name: &str| match name {
        "float" => Ok(DType::Float32),
        "half" => Ok(DType::Float16),
        _ => name.parse::<DType>().map_err(|unknown| config.refuse(key, unknown.to_string())),
    };
    config.optional_text(key)?.map(parse).transpose()
}
