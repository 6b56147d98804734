//! A quantised checkpoint's settings: which modules each quantiser says it has converted, and how.
//!
//! They predict the formats until the weights are on disk. After that each matrix's tensors decide,
//! among the schemes that the settings name.

mod compressed_tensors;
mod fp8;
mod gptq;
mod modelopt;
mod mxfp4;
mod rules;
mod scheme;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crynux_protocol::description::{DType, Description, Part, TensorId, TensorSpec};
use serde_json::{Map, Value};

use self::rules::{Class, Rules};
pub use self::scheme::{Container, MX_GROUP, Scheme};
use super::checkpoint::header::TensorInfo;
use super::checkpoint::{FileProblem, read_json};
use super::config::{CONFIG_LIMIT, ConfigError};
use super::families::TensorNames;
use super::fields::{Fields, Unsupported};

pub(super) const ADVICE: &str = "use the model's FP8, MXFP4, NVFP4, AWQ, GPTQ, compressed-tensors \
                                 or GGUF release, or its 16-bit one with `--quantize`";

const KEY: &str = "quantization_config";
const MODELOPT_FILE: &str = "hf_quant_config.json";
const GPTQ_FILE: &str = "quantize_config.json";
const AWQ_FILE: &str = "quant_config.json";
/// The files that ModelOpt, AutoGPTQ and AutoAWQ save beside `config.json`.
pub const QUANTIZATION_FILES: [&str; 3] = [MODELOPT_FILE, GPTQ_FILE, AWQ_FILE];

type ReadRules = fn(Fields) -> Result<Rules, Unsupported>;

#[derive(Clone, Debug)]
pub struct Quantization {
    rules: Rules,
    /// Whether it is `quantization_config`, the only place where transformers looks. Settings from
    /// anywhere else may be left over beside weights that have been dequantised.
    pub is_declared: bool,
}

impl Quantization {
    /// Reads `quantization_config`.
    pub fn declared(config: Fields) -> Result<Option<Self>, Unsupported> {
        for section in sections(config) {
            if let Some(settings) = section.optional_object(KEY)? {
                let rules = by_method(settings).map_err(|cause| cause.within(KEY))?;
                return Ok(Some(Self { rules, is_declared: true }));
            }
        }
        Ok(None)
    }

    /// Reads the settings that transformers ignores.
    pub fn undeclared(folder: &Path, config: Fields) -> Result<Option<Self>, ConfigError> {
        let found = |name: &str, rules: Result<Rules, Unsupported>| match rules {
            Ok(rules) if rules.schemes().is_empty() => Ok(None),
            Ok(rules) => Ok(Some(Self { rules, is_declared: false })),
            Err(cause) => Err(ConfigError::Unsupported { path: folder.join(name), cause }),
        };
        for section in sections(config) {
            if section.get("quantization").is_some_and(Value::is_object) {
                return found("config.json", Err(mlx()));
            }
            let key = "compression_config";
            if let Some(settings) = section.get(key).and_then(Value::as_object) {
                let rules = compressed_tensors::read(Fields(settings));
                return found("config.json", rules.map_err(|cause| cause.within(key)));
            }
        }
        let readers: [ReadRules; 3] = [modelopt::read, gptq::read_gptq, gptq::read_awq];
        for (name, usual) in QUANTIZATION_FILES.into_iter().zip(readers) {
            let path = folder.join(name);
            let json: Map<String, Value> = match read_json(&path, CONFIG_LIMIT) {
                Ok(json) => json,
                Err(FileProblem::Missing) => continue,
                Err(problem) => return Err(ConfigError::File { path, problem }),
            };
            let read = if json.contains_key("quant_method") { by_method } else { usual };
            if let Some(settings) = found(name, read(Fields(&json)))? {
                return Ok(Some(settings));
            }
        }
        Ok(None)
    }

    /// Every scheme that the settings name, once.
    pub fn schemes(&self) -> &[Scheme] {
        self.rules.schemes()
    }

    /// The scheme that the settings give a tensor, which goes by any of these `names`.
    pub fn scheme_of(&self, part: Part, names: &[&str]) -> Option<Scheme> {
        let class = match part {
            Part::Embedding => Class::Embedding,
            Part::Head => Class::Head,
            _ => Class::Linear,
        };
        let modules = names.iter().map(|name| name.strip_suffix(".weight").unwrap_or(name));
        self.rules.scheme_of(class, &Vec::from_iter(modules))
    }

    /// Gives the model the formats that its weights will have. A layer's first expert stands for
    /// all. `dtype` is that of the model that was quantised.
    pub fn predict(&self, model: &mut Description, names: &TensorNames, dtype: DType) {
        let unpacked = model.clone();
        let (locator, mut formats) = (names.of(&unpacked), BTreeMap::new());
        let format_of = |tensor: &TensorSpec| {
            let mut sources = locator.sources(tensor);
            // A pattern for `up_proj` would also match the `gate_up_proj` of stacked experts.
            sources.retain(|source| source.expert.is_none());
            let names = Vec::from_iter(sources.iter().map(|source| source.name.as_str()));
            Some(self.scheme_of(tensor.id.part, &names)?.format(unpacked.depth_of(tensor), dtype))
        };
        model.set_formats(|tensor| {
            *formats.entry(TensorId { item: 0, ..tensor.id }).or_insert_with(|| format_of(tensor))
        });
    }
}

/// The settings of a checkpoint that declares none. `matrix` is a typical one, if its file is on
/// disk. A dequantised checkpoint may keep the quantiser's files, and a quantised one may have lost
/// them.
pub(super) fn of_weights(
    folder: &Path,
    config: Fields,
    matrix: Option<(&String, &TensorInfo)>,
) -> Result<Option<Quantization>, ConfigError> {
    match (Quantization::undeclared(folder, config), matrix) {
        (Err(_), Some((_, matrix))) if matrix.supported_dtype().is_some() => Ok(None),
        (Ok(None), Some((name, matrix))) if matrix.supported_dtype().is_none() => {
            let what = format!("a checkpoint without `{KEY}` whose {name} is {}", matrix.dtype);
            let why = "restore the config.json that was saved with these weights";
            Err(ConfigError::Unsupported {
                path: folder.into(),
                cause: Unsupported::new(what, why),
            })
        }
        (settings, _) => settings,
    }
}

/// The weights of an old AutoGPTQ or AutoAWQ repository, whose only file may have any name.
pub fn lone_quantized_file(names: &BTreeSet<String>) -> Option<&String> {
    let mut files = names.iter().filter(|name| name.ends_with(".safetensors"));
    let has_settings = names.contains(GPTQ_FILE) || names.contains(AWQ_FILE);
    let is_whole = |name: &&String| !name.contains("-of-") && !name.contains('/');
    files.next().filter(is_whole).filter(|_| has_settings && files.next().is_none())
}

/// The configuration, and that of the language model inside it.
fn sections(config: Fields) -> impl Iterator<Item = Fields> {
    [config].into_iter().chain(config.get("text_config").and_then(Value::as_object).map(Fields))
}

fn by_method(settings: Fields) -> Result<Rules, Unsupported> {
    let method = settings.optional_text("quant_method")?.map(str::to_ascii_lowercase);
    match method.as_deref() {
        Some("fp8") => fp8::read(settings),
        Some("fbgemm_fp8") => fp8::read_fbgemm(settings),
        Some("compressed-tensors" | "sparseml") => compressed_tensors::read(settings),
        Some("mxfp4") => mxfp4::read(settings),
        Some("gptq") => gptq::read_gptq(settings),
        Some("awq") => gptq::read_awq(settings),
        Some("auto-round" | "auto_round" | "intel/auto-round") => gptq::read_auto_round(settings),
        Some(method) if method.starts_with("modelopt") => modelopt::read(settings),
        None if settings.has("quant_algo") => modelopt::read(settings),
        None if settings.has("bits") && settings.has("group_size") && !settings.has("desc_act") => {
            Err(mlx())
        }
        None if settings.has("desc_act") => gptq::read_gptq(settings),
        _ => Err(settings.unsupported("quant_method", ADVICE)),
    }
}

fn mlx() -> Unsupported {
    Unsupported::new("MLX's quantisation", ADVICE)
}

/// A list of module names or patterns, which may be absent.
fn names(settings: Fields, key: &str) -> Result<Vec<String>, Unsupported> {
    Ok(settings.list(key, "module names")?.unwrap_or_default())
}

/// The entries of an object of objects, which may be absent.
fn entries<'a>(settings: Fields<'a>, key: &str) -> Result<Vec<(&'a str, Fields<'a>)>, Unsupported> {
    let all = settings.optional_object(key)?.into_iter().flat_map(|all| all.0);
    let entries = all.map(|(name, entry)| Some((name.as_str(), Fields(entry.as_object()?))));
    let entries: Option<_> = entries.collect();
    entries.ok_or_else(|| settings.unsupported(key, "each of its entries must be an object"))
}

/// Fails if one of these keys has a value that Python counts as true.
fn forbid_if_set(settings: Fields, keys: &[&str], what: &str) -> Result<(), Unsupported> {
    let is_set = |value: &Value| match value {
        Value::Bool(flag) => *flag,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    };
    let set = keys.iter().find(|key| settings.get(key).is_some_and(is_set));
    set.map_or(Ok(()), |key| Err(settings.unsupported(key, format!("{what} do not run; {ADVICE}"))))
}
