//! The signs of a quantised checkpoint that transformers does not read.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::checkpoint::{FileProblem, read_json};
use super::config::{CONFIG_LIMIT, ConfigError};
use super::fields::{Fields, Unsupported};

pub(super) const ADVICE: &str = "use a checkpoint that is not quantised";

const MODELOPT_FILE: &str = "hf_quant_config.json";
/// What ModelOpt, AutoGPTQ and AutoAWQ save beside `config.json`.
pub const QUANTISATION_FILES: [&str; 3] =
    [MODELOPT_FILE, "quantize_config.json", "quant_config.json"];
/// MLX's key, and the first one of compressed-tensors.
const KEYS: [&str; 2] = ["quantization", "compression_config"];

pub(super) fn refuse_declared(folder: &Path, config: Fields) -> Result<(), ConfigError> {
    let refusal = |path: PathBuf, cause| Err(ConfigError::Unsupported { path, cause });
    let text = config.get("text_config").and_then(Value::as_object).map(Fields);
    for section in [config].into_iter().chain(text) {
        if let Some(key) = KEYS.iter().find(|key| section.get(key).is_some_and(Value::is_object)) {
            return refusal(folder.join("config.json"), section.refuse(key, ADVICE));
        }
    }
    for name in QUANTISATION_FILES {
        let path = folder.join(name);
        let json: Map<String, Value> = match read_json(&path, CONFIG_LIMIT) {
            Ok(json) => json,
            Err(FileProblem::Missing) => continue,
            Err(problem) => return Err(ConfigError::File { path, problem }),
        };
        if name != MODELOPT_FILE {
            return refusal(path, Unsupported::new("the quantisation that it describes", ADVICE));
        }
        // Without an algorithm only the KV cache was calibrated, and the weights are plain.
        let settings = Fields(json.get("quantization").and_then(Value::as_object).unwrap_or(&json));
        if let Err(cause) = settings.forbid(&["quant_algo"], ADVICE) {
            return refusal(path, cause);
        }
    }
    Ok(())
}
