//! compressed-tensors, which LLM Compressor writes.

use crynux_protocol::description::{Codes, Scale};

use super::rules::{Class, Rules, Target};
use super::{ADVICE, Container, MX_GROUP, Scheme, entries, forbid_if_set, names, scheme};
use crate::models::fields::{Fields, Unsupported};

pub fn read(settings: Fields) -> Result<Rules, Unsupported> {
    forbid_if_set(settings, &["transform_config"], "rotations and other transforms")?;
    forbid_if_set(settings, &["moe_sparsity_config"], "pruned experts")?;
    // Sparse weights that are stored with their zeros are like any others.
    if let Some(sparsity) = settings.optional_object("sparsity_config")?
        && sparsity.optional_text("format")?.is_some_and(|format| format != "dense")
    {
        return Err(sparsity.unsupported("format", ADVICE).within("sparsity_config"));
    }
    let mut targeted = Vec::new();
    for (name, group) in entries(settings, "config_groups")? {
        let scheme = scheme(settings, group).map_err(|cause| cause.within(name))?;
        let all = names(group, "targets")?;
        targeted.extend(all.iter().flat_map(|entry| targets(entry)).map(|target| (target, scheme)));
    }
    targeted.sort_by_key(|(target, _)| match target {
        Target::Name(_) | Target::Parts(_) => 0,
        Target::Pattern(_) => 1,
        Target::Class(_) => 2,
    });
    let mut rules = Rules::default();
    let ignored = names(settings, "ignore")?;
    let ignored = ignored.iter().flat_map(|entry| targets(entry)).map(|target| (target, None));
    ignored.chain(targeted).try_for_each(|(target, scheme)| rules.add(target, scheme))?;
    Ok(rules)
}

fn targets(entry: &str) -> Vec<Target> {
    match (entry, entry.strip_prefix("re:")) {
        (_, Some(pattern)) => vec![Target::Pattern(pattern.into())],
        ("Linear", _) => vec![Target::Class(Class::Linear), Target::Class(Class::Head)],
        ("Embedding", _) => vec![Target::Class(Class::Embedding)],
        _ => vec![Target::Name(entry.into())],
    }
}

/// `None` if the group's weights are stored as they were.
fn scheme(settings: Fields, group: Fields) -> Result<Option<Scheme>, Unsupported> {
    let Some(weights) = group.optional_object("weights")? else { return Ok(None) };
    let formatted = if group.get("format").is_some() { group } else { settings };
    let container = match formatted.text("format", Some("dense"))? {
        "dense" | "fakequant" => return Ok(None),
        "int-quantized" | "float-quantized" | "naive-quantized" => Container::Bytes,
        "pack-quantized" | "nvfp4-pack-quantized" | "mxfp4-pack-quantized" => Container::Packed,
        _ => return Err(formatted.unsupported("format", ADVICE)),
    };
    let block = match weights.optional_text("strategy")? {
        Some("tensor" | "channel") => None,
        Some("block") => scheme::block(weights, "block_structure")?,
        None if weights.get("group_size").is_none() => None,
        None | Some("group" | "tensor_group") => scheme::group(weights, "group_size", 0)?,
        Some(_) => return Err(weights.unsupported("strategy", ADVICE)),
    };
    let has_zero_points = !weights.flag("symmetric", true)?;
    let codes = match (weights.text("type", Some("int"))?, weights.integer("num_bits", 8)?) {
        ("int", _) => scheme::integer_codes(weights, "num_bits", 8)?,
        ("float", _) if has_zero_points => return Err(weights.unsupported("symmetric", ADVICE)),
        ("float", 8) if container == Container::Bytes => Codes::E4m3,
        ("float", 4) if container == Container::Packed && block == Some([1, 16]) => {
            return Ok(Some(Scheme::nvfp4(container)));
        }
        ("float", 4) if container == Container::Packed && block == Some([1, MX_GROUP]) => {
            return Ok(Some(Scheme::mxfp4(container)));
        }
        _ => {
            return Err(
                weights.unsupported("type", format!("it is not FP8, MXFP4 or NVFP4; {ADVICE}"))
            );
        }
    };
    let dtype = weights.optional_text("scale_dtype")?;
    let scale = dtype.and_then(|name| name.trim_start_matches("torch.").parse().ok());
    let order = weights.get("actorder");
    let is_permuted = order.is_some_and(|it| it == true || it == "group" || it == "dynamic");
    let scale = scale.map(Scale::Float);
    Ok(Some(Scheme { container, codes, block, scale, has_zero_points, is_permuted }))
}
