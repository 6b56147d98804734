//! Reads a LoRA file as pairs of matrices, each for one module of the pipeline.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crynux_protocol::description::DType;
use crynux_protocol::diffusion::{ADAPTER_DOWN, ADAPTER_UP, Adapter, Pipeline};
use safetensors::Dtype;
use serde_json::Value;

use super::locate::squeezed;
use super::lora_keys::{Role, Target, Targets};
use crate::models::CheckpointError;
use crate::models::checkpoint::header::{self, TensorInfo};
use crate::util::python_json;

/// The metadata key under which diffusers saves peft's config, as JSON with keys such as
/// `unet.lora_alpha`.
const PEFT_CONFIG_KEY: &str = "lora_adapter_metadata";

#[derive(Default)]
pub struct Lora {
    pub adapters: BTreeMap<String, Adapter>,
    /// Each matrix's offset and dtype, by its network and name.
    pub matrices: BTreeMap<String, (u64, DType)>,
}

/// The tensors that the file has for one module, by [`Role`], each with its key.
type ModuleTensors<'a> = [Option<(&'a str, &'a TensorInfo)>; 3];

impl Lora {
    pub fn read(path: &Path, pipeline: &Pipeline, strength: f64) -> Result<Self, CheckpointError> {
        let (header, metadata) =
            header::read_with_metadata(path).map_err(CheckpointError::reading(path))?;
        let file = File::open(path).map_err(CheckpointError::reading(path))?;
        let peft_config =
            metadata.get(PEFT_CONFIG_KEY).map(|json| python_json::parse(json)).transpose();
        peft_config
            .map_err(|error| format!("its {PEFT_CONFIG_KEY} is broken ({error})"))
            .and_then(|peft_config| {
                let (targets, peft_config) =
                    (Targets::of(pipeline), peft_config.unwrap_or_default());
                Self::from_modules(
                    &group_by_module(&header, &targets)?,
                    &file,
                    &peft_config,
                    strength,
                )
            })
            .map_err(|problem| CheckpointError::Lora { path: path.into(), problem })
    }

    fn from_modules(
        modules: &BTreeMap<String, (&Target, ModuleTensors)>,
        file: &File,
        peft_config: &Value,
        strength: f64,
    ) -> Result<Self, String> {
        let mut lora = Self::default();
        let mut first_ranks = BTreeMap::new();
        for (name, &(target, [down, up, alpha])) in modules {
            let (Some(down), Some(up)) = (down, up) else {
                return Err(format!("it lacks one of the two matrices for {name}"));
            };
            let rank = down.1.shape.first().map_or(1, |&rank| rank.max(1));
            let shapes = [[&[rank], &target.shape[1..]].concat(), vec![target.shape[0], rank]];
            let matrices = [(ADAPTER_DOWN, down), (ADAPTER_UP, up)];
            for ((role, (key, stored)), expected) in matrices.into_iter().zip(shapes) {
                if squeezed(&stored.shape) != squeezed(&expected) {
                    return Err(format!(
                        "{key} has the shape {:?} and not {expected:?}, so it is for another model",
                        stored.shape
                    ));
                }
                let unsupported = || format!("{key} is {}, which is not supported", stored.dtype);
                let dtype = stored.supported_dtype().ok_or_else(unsupported)?;
                lora.matrices.insert(format!("{name}.{role}"), (stored.offset, dtype));
            }
            // Where no alpha is given, diffusers takes the first rank in that network for all.
            let first_rank = *first_ranks.entry(target.network).or_insert(rank);
            let setting = |key: &str| &peft_config[format!("{}.{key}", target.network)];
            let alpha = match alpha {
                Some((key, stored)) => {
                    scalar(file, stored).ok_or_else(|| format!("{key} is not one finite number"))?
                }
                None => alpha_from_pattern(setting("alpha_pattern"), &target.module)?
                    .or(setting("lora_alpha").as_f64())
                    .unwrap_or(first_rank as f64),
            };
            let use_rslora = setting("use_rslora").as_bool() == Some(true);
            let divisor = if use_rslora { (rank as f64).sqrt() } else { rank as f64 };
            lora.adapters.insert(name.clone(), Adapter { rank, scale: strength * alpha / divisor });
        }
        Ok(lora)
    }
}

fn group_by_module<'a>(
    header: &'a header::Header,
    targets: &'a Targets,
) -> Result<BTreeMap<String, (&'a Target, ModuleTensors<'a>)>, String> {
    let mut modules = BTreeMap::new();
    for (key, stored) in header {
        let (target, role): (_, Role) = targets.resolve(key).ok_or_else(|| {
            format!(
                "{key:.200} is not a standard LoRA matrix of this pipeline's UNet or text encoders; the \
                 file is for another model, or of another kind, such as DoRA or LoHa"
            )
        })?;
        let name = format!("{}.{}", target.network, target.module);
        let (_, entries): &mut (_, ModuleTensors) =
            modules.entry(name).or_insert((target, [None; 3]));
        if let Some((other, _)) = entries[role as usize].replace((key, stored)) {
            return Err(format!("{other} and {key} are two names for one tensor"));
        }
    }
    if modules.is_empty() {
        return Err("it holds no tensors".into());
    }
    Ok(modules)
}

/// The alpha of the first pattern that the module's name ends with.
fn alpha_from_pattern(patterns: &Value, module: &str) -> Result<Option<f64>, String> {
    let name = format!(".text_model.{module}");
    for (pattern, alpha) in patterns.as_object().into_iter().flatten() {
        if !pattern.chars().all(|it| it.is_ascii_alphanumeric() || matches!(it, '_' | '.')) {
            return Err(format!("the regular expression {pattern:.200} is not supported"));
        }
        if name.strip_suffix(pattern.as_str()).is_some_and(|start| start.ends_with('.')) {
            return Ok(alpha.as_f64());
        }
    }
    Ok(None)
}

fn scalar(file: &File, stored: &TensorInfo) -> Option<f64> {
    let mut bytes = [0; 8];
    file.read_exact_at(bytes.get_mut(..stored.dtype.bitsize() / 8)?, stored.offset).ok()?;
    let bits = u64::from_le_bytes(bytes);
    let scalar = match stored.dtype {
        Dtype::F64 => f64::from_bits(bits),
        Dtype::F32 => f32::from_bits(bits as u32).into(),
        Dtype::BF16 => f32::from_bits((bits as u32) << 16).into(),
        // The same fields in a float32, whose exponent's bias is greater by 112.
        Dtype::F16 if bits & 0x7c00 != 0x7c00 => {
            let moved = ((bits & 0x8000) << 16) | ((bits & 0x7fff) << 13);
            f64::from(f32::from_bits(moved as u32)) * 2f64.powi(112)
        }
        Dtype::I64 => bits as i64 as f64,
        Dtype::I32 => (bits as i32).into(),
        _ => return None,
    };
    (squeezed(&stored.shape).is_empty() && scalar.is_finite()).then_some(scalar)
}
