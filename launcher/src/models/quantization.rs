//! Detects quantised checkpoints by their matrices, and by config that transformers ignores.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::checkpoint::header::TensorInfo;
use super::checkpoint::{FileProblem, read_json};
use super::config::{CONFIG_LIMIT, ConfigError};
use super::fields::{Fields, Unsupported};

pub(super) const ADVICE: &str = "use a checkpoint that is not quantised";

const MODELOPT_FILE: &str = "hf_quant_config.json";
/// The files that ModelOpt, AutoGPTQ and AutoAWQ save beside `config.json`.
pub const QUANTIZATION_FILES: [&str; 3] =
    [MODELOPT_FILE, "quantize_config.json", "quant_config.json"];
/// The keys of MLX and of early compressed-tensors.
const KEYS: [&str; 2] = ["quantization", "compression_config"];

/// Fails if the checkpoint is quantised. `matrix` is a typical one, if the weights are on disk. The
/// weights decide, since a dequantised checkpoint may keep the quantiser's files, and a quantised
/// one may have lost them.
pub(super) fn reject(
    folder: &Path,
    config: Fields,
    matrix: Option<&TensorInfo>,
) -> Result<(), ConfigError> {
    let Some(matrix) = matrix else { return reject_if_declared(folder, config) };
    if matrix.supported_dtype().is_some() {
        return Ok(());
    }
    reject_if_declared(folder, config)?;
    let cause = Unsupported::new(format!("a checkpoint with {} matrices", matrix.dtype), ADVICE);
    Err(ConfigError::Unsupported { path: folder.into(), cause })
}

fn reject_if_declared(folder: &Path, config: Fields) -> Result<(), ConfigError> {
    let fail = |path: PathBuf, cause| Err(ConfigError::Unsupported { path, cause });
    let text = config.get("text_config").and_then(Value::as_object).map(Fields);
    for section in [config].into_iter().chain(text) {
        if let Some(key) = KEYS.iter().find(|key| section.get(key).is_some_and(Value::is_object)) {
            return fail(folder.join("config.json"), section.unsupported(key, ADVICE));
        }
    }
    for name in QUANTIZATION_FILES {
        let path = folder.join(name);
        let json: Map<String, Value> = match read_json(&path, CONFIG_LIMIT) {
            Ok(json) => json,
            Err(FileProblem::Missing) => continue,
            Err(problem) => return Err(ConfigError::File { path, problem }),
        };
        if name != MODELOPT_FILE {
            return fail(path, Unsupported::new("the quantisation that it describes", ADVICE));
        }
        // Without an algorithm only the KV cache was calibrated, and the weights are not quantised.
        let settings = Fields(json.get("quantization").and_then(Value::as_object).unwrap_or(&json));
        if let Err(cause) = settings.forbid(&["quant_algo"], ADVICE) {
            return fail(path, cause);
        }
    }
    Ok(())
}
