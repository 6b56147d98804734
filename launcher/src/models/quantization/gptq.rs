//! GPTQ, AWQ and AutoRound, which all store `qweight`, `qzeros` and `scales`.

use crynux_protocol::description::{Codes, DType, Scale};
use serde_json::{Map, Value};

use super::rules::{Class, Rules, Target};
use super::{ADVICE, Container, Scheme, entries, forbid_if_set, names, scheme};
use crate::models::fields::{Fields, Unsupported};

/// The keys that an entry for some modules may override.
const SCHEME_KEYS: [&str; 5] = ["bits", "group_size", "sym", "desc_act", "data_type"];

pub fn read_gptq(settings: Fields) -> Result<Rules, Unsupported> {
    forbid_if_set(settings, &["is_marlin_format"], "Marlin's packings")?;
    let key =
        if settings.get("checkpoint_format").is_some() { "checkpoint_format" } else { "format" };
    let is_version_1 = match settings.optional_text(key)?.map(str::to_ascii_lowercase).as_deref() {
        None | Some("gptq") => true,
        Some("gptq_v2") => false,
        Some(_) => return Err(settings.unsupported(key, ADVICE)),
    };
    let container = Container::Gptq { is_version_1 };
    rules(settings, container)
}

pub fn read_awq(settings: Fields) -> Result<Rules, Unsupported> {
    for key in ["version", "format", "checkpoint_format"] {
        if settings.optional_text(key)?.is_some_and(|name| !name.eq_ignore_ascii_case("gemm")) {
            return Err(settings.unsupported(key, format!("AWQ's must be gemm; {ADVICE}")));
        }
    }
    if settings.optional_text("backend")? == Some("llm-awq") {
        return Err(settings.unsupported("backend", ADVICE));
    }
    let mut renamed = settings.0.clone();
    for (old, new) in [("w_bit", "bits"), ("q_group_size", "group_size")] {
        renamed.extend(settings.get(old).map(|value| (new.into(), value.clone())));
    }
    renamed.insert("sym".into(), (!settings.flag("zero_point", true)?).into());
    let settings = Fields(&renamed);
    rules(settings, Container::Awq)
}

pub fn read_auto_round(settings: Fields) -> Result<Rules, Unsupported> {
    // Early releases name the packing in `backend`.
    let is_early = !settings.has("packing_format") && settings.get("backend").is_some();
    let key = if is_early { "backend" } else { "packing_format" };
    let packing = settings.text(key, Some("auto"))?;
    let container = match packing.strip_prefix("auto_round").unwrap_or(packing) {
        "" | ":gptqmodel" | ":exllamav2" | ":tritonv2" => Container::Gptq { is_version_1: false },
        name if name.contains("marlin") => return Err(settings.unsupported(key, ADVICE)),
        name if name.contains("awq") => Container::Awq,
        name if name.contains("gptqmodel") => Container::Gptq { is_version_1: false },
        name if name.contains("gptq") || name == "auto" => Container::Gptq { is_version_1: true },
        _ => return Err(settings.unsupported(key, ADVICE)),
    };
    rules(settings, container)
}

/// The three borrow one another's ways of choosing modules.
fn rules(settings: Fields, container: Container) -> Result<Rules, Unsupported> {
    forbid_if_set(settings, &["rotation", "rotation_config", "hadamard_config"], "rotations")?;
    forbid_if_set(settings, &["adapter"], "adapters")?;
    if settings.optional_text("pack_dtype")?.is_some_and(|name| !name.ends_with("int32")) {
        return Err(settings.unsupported("pack_dtype", format!("it must be int32; {ADVICE}")));
    }
    let usual = scheme(settings, container)?;
    let overridden = |name: &str, own: Fields| {
        let value_of = |key: &str| Some((key.into(), own.get(key).or(settings.get(key))?.clone()));
        let merged: Map<String, Value> = SCHEME_KEYS.into_iter().filter_map(value_of).collect();
        scheme(Fields(&merged), container).map_err(|cause| cause.within(name))
    };
    let mut rules = Rules::default();
    rules.skip(&names(settings, "modules_to_not_convert")?)?;
    for (name, own) in entries(settings, "extra_config")? {
        rules.add(Target::loose(name), overridden(name, own)?)?;
    }
    // An entry of `dynamic` only changes a module that is quantised anyway.
    let has_head = settings.get("lm_head") == Some(&Value::Bool(true));
    rules.add(Target::Class(Class::Embedding), None)?;
    if !has_head {
        rules.add(Target::Class(Class::Head), None)?;
    }
    for (name, own) in entries(settings, "dynamic")? {
        match name.strip_prefix("-:") {
            Some(pattern) => rules.add(Target::Pattern(pattern.into()), None)?,
            None => {
                let pattern = name.strip_prefix("+:").unwrap_or(name);
                rules.add(Target::Pattern(pattern.into()), overridden(name, own)?)?;
            }
        }
    }
    rules.add(Target::Class(Class::Head), usual)?;
    let key = "modules_in_block_to_quantize";
    match settings.list::<Vec<String>>(key, "lists of module names")? {
        None => rules.add(Target::Class(Class::Linear), usual)?,
        Some(lists) => {
            lists.concat().iter().try_for_each(|name| rules.add(Target::loose(name), usual))?;
        }
    }
    Ok(rules)
}

/// `None` for modules that keep 16 bits or more.
fn scheme(settings: Fields, container: Container) -> Result<Option<Scheme>, Unsupported> {
    if settings.integer("bits", 4)? >= 16 {
        return Ok(None);
    }
    if settings.optional_text("data_type")?.is_some_and(|name| !name.starts_with("int")) {
        return Err(settings.unsupported("data_type", ADVICE));
    }
    let codes = scheme::integer_codes(settings, "bits", 4)?;
    if container == Container::Awq && codes != (Codes::Integer { bits: 4 }) {
        return Err(settings.unsupported("bits", format!("AWQ has 4; {ADVICE}")));
    }
    Ok(Some(Scheme {
        container,
        codes,
        block: scheme::group(settings, "group_size", 128)?,
        scale: Some(Scale::Float(DType::Float16)),
        has_zero_points: !settings.flag("sym", true)?,
        is_permuted: container != Container::Awq && settings.flag("desc_act", false)?,
    }))
}
