//! A model's own generation settings.

use std::path::Path;

use crynux_protocol::job::Token;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::crynux::task::{Origin, TaskError};
use crate::text::prompt::JsonObject;
use crate::util::{python_json, text_file};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// A value is checked only when a task needs it, as in transformers.
#[derive(Clone, Debug)]
pub struct GenerationDefaults {
    file: &'static str,
    values: JsonObject,
    /// transformers cannot parse such a file, and silently goes on without it.
    is_marked: bool,
}

impl GenerationDefaults {
    /// Reads `generation_config.json`, or `config.json` when the model has none.
    pub fn load(folder: &Path) -> Result<Self, TaskError> {
        let has_own_file = folder.join("generation_config.json").symlink_metadata().is_ok();
        let file = if has_own_file { "generation_config.json" } else { "config.json" };
        let path = folder.join(file);
        let unreadable = |cause: String| {
            TaskError::execution(format!("cannot read {}: {cause}", path.display()))
                .summarised("the model's generation settings cannot be read")
        };
        let text = text_file::read(&path, MAX_FILE_BYTES)
            .map_err(|error| unreadable(error.to_string()))?;
        let mut values: JsonObject =
            python_json::parse(&text).map_err(|error| unreadable(error.to_string()))?;
        // A limit that is never reached is none.
        if values.get("max_time").and_then(python_json::non_finite) == Some(python_json::INFINITY) {
            values.shift_remove("max_time");
        }
        Ok(Self { file, values, is_marked: has_own_file && text_file::mark(&path).is_some() })
    }

    fn value(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    pub(crate) fn malformed(&self, key: &str) -> TaskError {
        TaskError::execution(format_args!("{key} in the model's {} is malformed", self.file))
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, TaskError> {
        self.value(key)
            .map(|value| T::deserialize(value).map_err(|_| self.malformed(key)))
            .transpose()
    }

    /// The task's value if it has one, else the model's.
    pub(crate) fn under<T: DeserializeOwned>(
        &self,
        task: Option<T>,
        key: &str,
    ) -> Result<Option<T>, TaskError> {
        if task.is_some() { Ok(task) } else { self.get(key) }
    }

    /// Like [`Self::under`], for the settings where transformers refuses any integer but 1.
    pub(crate) fn factor_under(
        &self,
        task: Option<f64>,
        key: &str,
    ) -> Result<Option<f64>, TaskError> {
        if task.is_none() && self.value(key).is_some_and(|value| value.is_i64() && *value != 1) {
            return Err(self.malformed(key));
        }
        self.under(task, key)
    }

    /// One id or a list of them.
    pub(crate) fn tokens(&self, key: &str) -> Result<Vec<Token>, TaskError> {
        match self.get(key) {
            Ok(Some(token)) => Ok(vec![token]),
            _ => Ok(self.get(key)?.unwrap_or_default()),
        }
    }

    /// Refuses the settings that change transformers' result and that a job cannot express.
    pub(crate) fn check_supported(&self, sampling: bool, origin: Origin) -> Result<(), TaskError> {
        if self.is_marked && origin == Origin::Crynux {
            return Err(TaskError::execution(format_args!(
                "the model's {} has a byte-order mark, so the stock worker would ignore its \
                 settings; save it as plain UTF-8",
                self.file
            )));
        }
        let mut harmless_values = vec![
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
        ];
        if origin == Origin::Crynux {
            // These choose how transformers computes and not what, so only its exact bytes need them.
            harmless_values.extend([
                ("assistant_early_exit", json!([])),
                ("cache_implementation", json!(["dynamic", "hybrid"])),
                ("output_attentions", json!([false])),
                ("prefill_chunk_size", json!([])),
                ("prompt_lookup_num_tokens", json!([])),
                ("return_dict_in_generate", json!([false])),
                ("use_cache", json!([true])),
                ("use_mtp", json!([false])),
            ]);
        }
        let zero = || json!([0, 0.0]);
        if sampling {
            harmless_values.extend([
                ("top_h", json!([])),
                ("epsilon_cutoff", zero()),
                ("eta_cutoff", zero()),
            ]);
        } else {
            harmless_values.push(("penalty_alpha", zero()));
        }
        for (key, harmless) in harmless_values {
            if let Some(value) = self.value(key)
                && !harmless.as_array().is_some_and(|harmless| harmless.contains(value))
            {
                return Err(TaskError::unsupported(format_args!(
                    "the value of {key} in the model's {}",
                    self.file
                )));
            }
        }
        Ok(())
    }
}
