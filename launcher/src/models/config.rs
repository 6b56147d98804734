//! Reads a language model's `config.json`, and adapts it to what the checkpoint stores.

use std::path::{Path, PathBuf};

use crynux_protocol::description::{DType, Description, Vision};
use crynux_protocol::weights::Checkpoint;
use serde_json::{Map, Value};

use super::checkpoint::{self, CheckpointError, CheckpointProbe, FileProblem, WeightFiles};
use super::families::{Family, FamilyCompat, PREDICTION_HEAD};
use super::fields::{Fields, Unsupported};
use super::prediction_head::HeadSetting;
use super::quantization::{self, Quantization};

pub(super) const CONFIG_LIMIT: u64 = 16 << 20;
const REMOTE_CODE_CLASSES: [&str; 2] = ["AutoModelForCausalLM", "AutoModelForImageTextToText"];

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {}: {problem}", path.display())]
    File { path: PathBuf, problem: FileProblem },
    #[error("{} has no config.json; name the folder that holds the model's files", .0.display())]
    Missing(PathBuf),
    #[error("{} is a diffusers pipeline, not a language model; `crynux-launch image` runs it", .0.display())]
    Diffusers(PathBuf),
    #[error("{} is not a diffusers pipeline; `crynux-launch run` runs language models", .0.display())]
    NoPipeline(PathBuf),
    #[error("{}: {cause}", path.display())]
    Unsupported { path: PathBuf, cause: Unsupported },
}

/// A vision tower that the configuration describes and the checkpoint lacks. It is also the error
/// for a request with an image.
#[derive(Clone, Debug, thiserror::Error)]
#[error("this model reads only text, since its checkpoint lacks the vision tensor {tensor}")]
pub struct MissingVisionTower {
    /// The tower's description, since prompts are still built as for a vision model.
    pub vision: Vision,
    tensor: String,
}

#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub description: Description,
    pub missing_tower: Option<MissingVisionTower>,
    /// The dtype that the configuration names, if any.
    pub dtype: Option<DType>,
    /// The dtype in `text_config`, which transformers ignores. It predicts the dtype of weights
    /// that are not downloaded yet.
    text_dtype: Option<DType>,
    pub(super) head_setting: HeadSetting,
    /// Whether the configuration names remote code, which the stock worker runs and we do not.
    pub has_remote_code: bool,
    family: &'static Family,
    pub(super) quantization: Option<Quantization>,
    /// The weight file or index that the configuration names in place of the standard ones.
    weights_file: Option<String>,
}

impl ModelConfig {
    /// Reads the configuration, and adapts it to those of the checkpoint's files that are on disk.
    /// Errors in the weight files are left to [`Self::checkpoint`].
    pub fn load(folder: &Path) -> Result<Self, ConfigError> {
        let path = folder.join("config.json");
        match checkpoint::read_json::<Map<String, Value>>(&path, CONFIG_LIMIT) {
            Ok(json) => {
                let config = Self::from_json(&json)
                    .map_err(|cause| ConfigError::Unsupported { path, cause })?;
                config.fit(folder, Fields(&json))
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
        reject_unsupported_options(config, family.compat)?;
        let text = config.optional_object("text_config")?;
        text.map_or(Ok(()), |text| reject_unsupported_options(text, family.compat))?;
        let names_remote_code =
            |map: &Value| REMOTE_CODE_CLASSES.iter().any(|class| map.get(class).is_some());
        let has_remote_code = config.get("auto_map").is_some_and(names_remote_code);
        if has_remote_code && !family.compat.ignores_remote_code {
            return Err(config.unsupported("auto_map", "remote code is never run"));
        }
        let mut model = Self {
            description: (family.describe)(config)?,
            missing_tower: None,
            dtype: dtype(config)?,
            text_dtype: text.and_then(|text| dtype(text).ok().flatten()),
            head_setting: HeadSetting::read(family, config),
            has_remote_code,
            family,
            quantization: None,
            weights_file: config.optional_text("transformers_weights")?.map(String::from),
        };
        model.predict_formats(Quantization::declared(config)?);
        Ok(model)
    }

    /// Whether the checkpoint is quantised, or tells transformers that it is. That may be so though
    /// no matrix stays packed.
    pub fn is_quantized(&self) -> bool {
        self.quantization.is_some()
    }

    fn predict_formats(&mut self, quantization: Option<Quantization>) {
        if let Some(settings) = &quantization {
            let dtype = self.dtype_before_quantization();
            settings.predict(&mut self.description, &self.family.names, dtype);
        }
        self.quantization = quantization;
    }

    pub(super) fn dtype_before_quantization(&self) -> DType {
        self.dtype.or(self.text_dtype).unwrap_or(DType::BFloat16)
    }

    pub fn compat(&self) -> FamilyCompat {
        self.family.compat
    }

    /// Adapts the description to what the checkpoint stores.
    ///
    /// A head that is stored beside the embedding is untied. transformers ties two stored matrices
    /// only if they are equal, and never under tensor parallel, where it compares them after
    /// splitting the head. Where it does tie them, a separate head gives the same bits.
    ///
    /// A vision tower that lacks tensors is left out. transformers fills it with random numbers,
    /// which no text passes through.
    fn fit(mut self, folder: &Path, json: Fields) -> Result<Self, ConfigError> {
        self.description
            .vision
            .iter_mut()
            .for_each(|it| super::vision::fit_to_processor(it, folder));
        let Ok(files) = self.weight_files(folder) else {
            if !self.is_quantized() {
                self.predict_formats(Quantization::undeclared(folder, json)?);
            }
            return Ok(self);
        };
        let probe = CheckpointProbe::new(&self.description, &self.family.names, files);
        let undeclared = match self.is_quantized() {
            true => None,
            false => quantization::of_weights(folder, json, probe.typical_matrix())?,
        };
        let is_tied = self.description.tied_head && !probe.has_head_and_embedding();
        let missing = probe.missing_from_tower();
        self.description.tied_head = is_tied;
        if let Some(tensor) = missing {
            let vision = self.description.vision.take();
            self.missing_tower = vision.map(|vision| MissingVisionTower { vision, tensor });
        }
        if undeclared.is_some() {
            self.predict_formats(undeclared);
        }
        if self.is_quantized()
            && let Ok(checkpoint) = self.checkpoint(folder)
        {
            self.take_formats(&checkpoint);
        }
        Ok(self)
    }

    fn take_formats(&mut self, checkpoint: &Checkpoint) {
        self.description.set_formats(|tensor| checkpoint.format_of(tensor.id));
        let has_codes = checkpoint.encoded.keys().any(|&id| checkpoint.format_of(id).is_some());
        let is_left_over = |it: &mut Quantization| !has_codes && !it.is_declared;
        self.quantization.take_if(is_left_over);
    }

    pub(super) fn weight_files(&self, folder: &Path) -> Result<WeightFiles, CheckpointError> {
        WeightFiles::find(folder, self.weights_file.as_deref())
    }

    /// Finds and checks every tensor. It reads only headers and a quantised matrix's small
    /// tensors, unless a tied head is stored beside the embedding, when it also compares the two.
    pub fn checkpoint(&self, folder: &Path) -> Result<Checkpoint, CheckpointError> {
        // A file that holds only the prediction head is not the model's.
        let files = self.weight_files(folder)?.with_only(|name| !PREDICTION_HEAD.covers(name));
        checkpoint::locate(&self.description, &self.family.names, files, self.quantization.as_ref())
    }

    /// What `dtype="auto"` means: the configuration's, else the checkpoint's, else float32. A
    /// quantised model takes bfloat16 in place of float32.
    pub fn auto_dtype(&self, folder: &Path) -> DType {
        let stored = || self.weight_files(folder).ok()?.dtype();
        match self.dtype.or_else(stored).or(self.text_dtype).unwrap_or(DType::Float32) {
            DType::Float32 if self.is_quantized() => DType::BFloat16,
            dtype => dtype,
        }
    }
}

/// Rejects the options, common to all families, that change what transformers computes.
fn reject_unsupported_options(config: Fields, compat: FamilyCompat) -> Result<(), Unsupported> {
    if !compat.has_per_layer_config {
        config.forbid(&["per_layer_config"], "all layers must have one shape")?;
    }
    if config.get("add_cross_attention") == Some(&Value::Bool(true)) {
        return Err(config.unsupported("add_cross_attention", "the decoder has no cross attention"));
    }
    if !config.flag("is_causal", true)? {
        return Err(config.unsupported("is_causal", "attention is always causal"));
    }
    config.require_attention(compat.attention)
}

fn dtype(config: Fields) -> Result<Option<DType>, Unsupported> {
    let key = if config.get("dtype").is_some() { "dtype" } else { "torch_dtype" };
    let parse = |name: &str| match name {
        "float" => Ok(DType::Float32),
        "half" => Ok(DType::Float16),
        _ => name.parse::<DType>().map_err(|unknown| config.unsupported(key, unknown.to_string())),
    };
    config.optional_text(key)?.map(parse).transpose()
}
