//! A model's `generation_config.json`.

use std::path::Path;

use crynux_protocol::job::Token;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::GenerationError;
use crate::text::prompt::JsonObject;
use crate::util::{python_json, text_file};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// A value is checked only when a request needs it, as in transformers.
#[derive(Clone, Debug)]
pub struct GenerationDefaults {
    file: &'static str,
    values: JsonObject,
    has_byte_order_mark: bool,
}

impl GenerationDefaults {
    /// Reads `generation_config.json`, or `config.json` when the model has none.
    pub fn load(folder: &Path) -> Result<Self, GenerationError> {
        let has_own_file = folder.join("generation_config.json").symlink_metadata().is_ok();
        let file = if has_own_file { "generation_config.json" } else { "config.json" };
        let path = folder.join(file);
        let unreadable = |cause| GenerationError::Unreadable { path: path.clone(), cause };
        let text = text_file::read(&path, MAX_FILE_BYTES)
            .map_err(|error| unreadable(error.to_string()))?;
        let mut values: JsonObject =
            python_json::parse(&text).map_err(|error| unreadable(error.to_string()))?;
        // An infinite time limit is no limit.
        if values.get("max_time").and_then(python_json::non_finite) == Some(python_json::INFINITY) {
            values.shift_remove("max_time");
        }
        let has_byte_order_mark = has_own_file && text_file::bom(&path).is_some();
        Ok(Self { file, values, has_byte_order_mark })
    }

    /// The settings of a GGUF file, under the names that `generation_config.json` has for them.
    pub fn of_gguf(values: JsonObject) -> Self {
        Self { file: "GGUF metadata", values, has_byte_order_mark: false }
    }

    /// Whether `generation_config.json` begins with one.
    pub fn has_byte_order_mark(&self) -> bool {
        self.has_byte_order_mark
    }

    fn value(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    pub(super) fn malformed(&self, key: &str) -> GenerationError {
        GenerationError::Malformed { key: key.into(), file: self.file }
    }

    pub(super) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, GenerationError> {
        self.value(key)
            .map(|value| T::deserialize(value).map_err(|_| self.malformed(key)))
            .transpose()
    }

    /// The requested value if there is one, else the model's.
    pub fn resolve<T: DeserializeOwned>(
        &self,
        requested: Option<T>,
        key: &str,
    ) -> Result<Option<T>, GenerationError> {
        if requested.is_some() { Ok(requested) } else { self.get(key) }
    }

    /// Like [`Self::resolve`], for the settings where transformers refuses any integer but 1.
    pub(super) fn resolve_factor(
        &self,
        requested: Option<f64>,
        key: &str,
    ) -> Result<Option<f64>, GenerationError> {
        if requested.is_none() && self.value(key).is_some_and(|value| value.is_i64() && *value != 1)
        {
            return Err(self.malformed(key));
        }
        self.resolve(requested, key)
    }

    /// Reads a setting that is one token id or a list of them.
    pub fn tokens(&self, key: &str) -> Result<Vec<Token>, GenerationError> {
        match self.get(key) {
            Ok(Some(token)) => Ok(vec![token]),
            _ => Ok(self.get(key)?.unwrap_or_default()),
        }
    }

    /// The requested stop strings if there are any, else the model's.
    pub fn stop_strings(
        &self,
        requested: Option<&[String]>,
    ) -> Result<Option<Vec<String>>, GenerationError> {
        match (requested, self.get("stop_strings")) {
            (Some(strings), _) => Ok(Some(strings.into())),
            (None, Ok(Some(only))) => Ok(Some(vec![only])),
            (None, _) => self.get("stop_strings"),
        }
    }

    /// Refuses the settings that change transformers' result and that a job cannot express.
    pub(super) fn check_supported(&self, do_sample: bool) -> Result<(), GenerationError> {
        self.allow_only(&[
            ("constraints", json!([])),
            ("dola_layers", json!([])),
            ("encoder_no_repeat_ngram_size", json!([0])),
            ("encoder_repetition_penalty", json!([1, 1.0])),
            ("exponential_decay_length_penalty", json!([])),
            ("force_bos_token_to_be_generated", json!([false])),
            ("force_words_ids", json!([])),
            ("guidance_scale", json!([1, 1.0])),
            ("max_time", json!([])),
            ("remove_invalid_values", json!([false])),
            ("renormalize_logits", json!([false])),
            ("sequence_bias", json!([])),
            ("token_healing", json!([false])),
            ("watermarking_config", json!([])),
        ])?;
        let zero = || json!([0, 0.0]);
        if do_sample {
            self.allow_only(&[
                ("top_h", json!([])),
                ("epsilon_cutoff", zero()),
                ("eta_cutoff", zero()),
            ])
        } else {
            self.allow_only(&[("penalty_alpha", zero())])
        }
    }

    /// Takes keys, each with a JSON list, and refuses a key that is set to a value outside its
    /// list.
    pub fn allow_only(&self, allowed: &[(&str, Value)]) -> Result<(), GenerationError> {
        for (key, values) in allowed {
            if let Some(value) = self.value(key)
                && !values.as_array().is_some_and(|values| values.contains(value))
            {
                let what = format!("the value of {key} in the model's {}", self.file);
                return Err(GenerationError::Unsupported(what));
            }
        }
        Ok(())
    }
}
