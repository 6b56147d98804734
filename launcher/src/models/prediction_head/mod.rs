//! Finds the prediction head of a safetensors checkpoint, which transformers ignores.
//!
//! Converters drop it or leave it unquantised without saying so in `config.json`, so its tensors
//! decide wherever they are known.

#[cfg(test)]
mod tests;

use std::path::Path;

use crynux_protocol::description::Description;
use crynux_protocol::draft::Drafter;
use crynux_protocol::weights::Weights;
use serde_json::Value;

use super::ModelConfig;
use super::checkpoint::{self, CheckpointError, INDEX, WeightFiles};
use super::families::{Family, PREDICTION_HEAD};
use super::fields::Fields;
use super::gguf::GgufError;

#[derive(Debug, thiserror::Error)]
pub enum HeadError {
    #[error("`mtp_use_dedicated_embeddings` is not supported")]
    OwnEmbeddings,
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    #[error(transparent)]
    Gguf(#[from] GgufError),
}

/// What a configuration says of a prediction head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HeadSetting {
    /// The family has none.
    Never,
    Undeclared,
    Declared,
    OwnEmbeddings,
}

impl HeadSetting {
    /// No value is an error, since the model runs without its head.
    pub fn read(family: &Family, config: Fields) -> Self {
        let get =
            |key: &str| config.get("text_config").and_then(|it| it.get(key)).or(config.get(key));
        match get("mtp_num_hidden_layers").and_then(Value::as_u64) {
            _ if !family.has_prediction_head() => Self::Never,
            _ if get("mtp_use_dedicated_embeddings") == Some(&true.into()) => Self::OwnEmbeddings,
            Some(1..) => Self::Declared,
            _ => Self::Undeclared,
        }
    }
}

impl ModelConfig {
    /// A head's attention has the shape of the model's.
    pub(super) fn may_have_prediction_head(&self) -> bool {
        self.head_setting != HeadSetting::Never && self.description.attentions().next().is_some()
    }

    /// Finds and checks the head's tensors. Of a head with several layers, it takes the first.
    pub fn prediction_head(&self, folder: &Path) -> Result<Option<Drafter>, HeadError> {
        let Some((files, _)) = self.head_files(folder).filter(|(_, names)| !names.is_empty())
        else {
            return Ok(None);
        };
        if self.head_setting == HeadSetting::OwnEmbeddings {
            return Err(HeadError::OwnEmbeddings);
        }
        let (mut description, settings) =
            (self.description.prediction_head(), self.quantization.as_ref());
        let checkpoint = checkpoint::locate(&description, &PREDICTION_HEAD, files, settings)?;
        description.set_formats(|tensor| checkpoint.format_of(tensor.id));
        Ok(Some(Drafter { description, weights: Weights::Checkpoint(checkpoint) }))
    }

    /// The head, as far as the files that are on disk tell.
    pub fn expected_head(&self, folder: &Path) -> Result<Option<Description>, HeadError> {
        let has_weights =
            || self.weight_files(folder).is_ok_and(|it| it.files.iter().any(|it| it.exists()));
        let may_be_quantized = match self.head_files(folder) {
            _ if !self.may_have_prediction_head() => return Ok(None),
            None if self.head_setting == HeadSetting::Declared => true,
            // Every kind of quantised matrix has scales.
            Some((_, names)) if !names.is_empty() && !has_weights() => {
                names.iter().any(|name| name.contains("scale"))
            }
            _ => return Ok(self.prediction_head(folder)?.map(|head| head.description)),
        };
        let mut head = self.description.prediction_head();
        if let Some(settings) = self.quantization.as_ref().filter(|_| may_be_quantized) {
            settings.predict(&mut head, &PREDICTION_HEAD, self.dtype_before_quantization());
        }
        Ok((self.head_setting != HeadSetting::OwnEmbeddings).then_some(head))
    }

    /// The head's files and the names of its tensors, if the checkpoint's names are known.
    fn head_files(&self, folder: &Path) -> Option<(WeightFiles, Vec<String>)> {
        let of_head = |files: WeightFiles| {
            let mut names = files.names()?;
            names.retain(|name| PREDICTION_HEAD.covers(name));
            Some((files.with_only(|name| PREDICTION_HEAD.covers(name)), names))
        };
        if !self.may_have_prediction_head() {
            return None;
        }
        let (files, names) = of_head(self.weight_files(folder).ok()?)?;
        // A quantiser that adds the head's file to a single one also adds an index of both, which
        // the model itself does not go by.
        let indexed = || of_head(WeightFiles::find(folder, Some(INDEX)).ok()?);
        let is_here = |(files, _): &(WeightFiles, _)| files.files.iter().all(|it| it.exists());
        Some(names.is_empty().then(indexed).flatten().filter(is_here).unwrap_or((files, names)))
    }
}
