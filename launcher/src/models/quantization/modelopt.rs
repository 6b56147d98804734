//! NVIDIA's ModelOpt, whose settings are in `config.json`, in `hf_quant_config.json` or in both.

use crynux_protocol::description::Codes;
use serde_json::Value;

use super::rules::{Class, Rules, Target};
use super::{ADVICE, Container, Scheme, entries, names};
use crate::models::fields::{Fields, Unsupported};

pub fn read(settings: Fields) -> Result<Rules, Unsupported> {
    let settings = settings.get("quantization").and_then(Value::as_object).map_or(settings, Fields);
    let mut rules = Rules::default();
    for (name, layer) in entries(settings, "quantized_layers")? {
        let scheme = scheme(layer).map_err(|cause| cause.within(name))?;
        rules.add(Target::Parts(name.into()), scheme)?;
    }
    if settings.optional_text("quant_algo")? == Some("MIXED_PRECISION") {
        return Ok(rules);
    }
    for entry in [names(settings, "exclude_modules")?, names(settings, "ignore")?].concat() {
        rules.add(wildcard(&entry), None)?;
    }
    let scheme = scheme(settings)?;
    rules.add(Target::Class(Class::Linear), scheme)?;
    // Early releases never quantised the head, and had no list that could say so.
    if settings.has("exclude_modules") || settings.has("ignore") {
        rules.add(Target::Class(Class::Head), scheme)?;
    }
    Ok(rules)
}

/// Without an algorithm, only the KV cache was calibrated.
fn scheme(settings: Fields) -> Result<Option<Scheme>, Unsupported> {
    let Some(algorithm) = settings.optional_text("quant_algo")? else { return Ok(None) };
    Ok(Some(match algorithm.to_ascii_uppercase().as_str() {
        "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" => Scheme::fp8(None),
        "FP8_PB_WO" => Scheme::fp8(Some([128, 128])),
        "W8A16" => Scheme { codes: Codes::Integer { bits: 8 }, ..Scheme::fp8(None) },
        "NVFP4" | "W4A16_NVFP4" if settings.get("group_size").is_some_and(|size| size != 16) => {
            let why = format!("NVFP4 has groups of 16; {ADVICE}");
            return Err(settings.unsupported("group_size", why));
        }
        "NVFP4" | "W4A16_NVFP4" => Scheme::nvfp4(Container::Bytes),
        _ => return Err(settings.unsupported("quant_algo", ADVICE)),
    }))
}

/// A name in which `*` stands for anything.
fn wildcard(entry: &str) -> Target {
    match entry.contains('*') {
        true => Target::Pattern(format!(r"\Q{}\E$", entry.replace('*', r"\E.*\Q"))),
        false => Target::Parts(entry.into()),
    }
}
