//! Reads the RoPE configuration, from `rope_parameters` or the older `rope_scaling` and
//! `rope_theta`.

use std::iter::repeat_n;
use std::sync::LazyLock;

use crynux_protocol::description::{Description, QueryScaling, Rope, RopeScaling};
use serde_json::{Map, Value};

use super::fields::{Fields, MAX_POSITIONS, Unsupported};

const DEFAULT_THETA: f64 = 10_000.0;

/// The RoPE parameters. `rope_scaling` takes precedence, and replaces `rope_parameters` entirely.
fn parameters(config: Fields<'_>) -> Result<Fields<'_>, Unsupported> {
    static NONE: LazyLock<Map<String, Value>> = LazyLock::new(Map::new);
    Ok(match config.optional_object("rope_scaling")? {
        Some(older) if !older.0.is_empty() => older,
        _ => config.optional_object("rope_parameters")?.unwrap_or(Fields(&NONE)),
    })
}

/// For families whose RoPE parameters have a default, which a null gets too.
pub fn set_default(config: &mut Map<String, Value>, parameters: Value) {
    if Fields(config).get("rope_parameters").is_none() {
        config.insert("rope_parameters".into(), parameters);
    }
}

pub fn read(config: Fields, max_positions: usize, head_dim: usize) -> Result<Rope, Unsupported> {
    let rope = parameters(config)?;
    rope.forbid(
        &["full_attention", "sliding_attention"],
        "all layers must share one RoPE configuration",
    )?;
    let key = "partial_rotary_factor";
    let source = if rope.has(key) { rope } else { config };
    let share = source.optional_positive(key)?.unwrap_or(1.0);
    let type_key = if rope.has("rope_type") { "rope_type" } else { "type" };
    let kind = rope.text(type_key, Some("default"))?;
    // Proportional RoPE spans the head, and only its first pairs turn.
    let dimensions = if kind == "proportional" && share <= 1.0 {
        head_dim
    } else {
        (head_dim as f64 * share) as usize
    };
    if !(2..=head_dim).contains(&dimensions) || !dimensions.is_multiple_of(2) {
        return Err(
            source.unsupported(key, "the rotary dimension must be even, and at most the head size")
        );
    }

    let theta_source = if rope.has("rope_theta") { rope } else { config };
    let theta = theta_source.positive("rope_theta", Some(DEFAULT_THETA))?;
    let original_positions = || original_positions(config, max_positions);
    let scaling = match kind {
        "default" => RopeScaling::None,
        "mrope" if rope.has("mrope_section") => RopeScaling::None,
        "linear" => RopeScaling::Linear { factor: rope.positive("factor", None)? },
        "proportional" => RopeScaling::Proportional {
            factor: rope.positive("factor", Some(1.0))?,
            pairs: (share * head_dim as f64 / 2.0) as usize,
        },
        "llama3" => RopeScaling::Llama3 {
            factor: rope.positive("factor", None)?,
            low_freq_factor: rope.positive("low_freq_factor", None)?,
            high_freq_factor: rope.positive("high_freq_factor", None)?,
            original_positions: original_positions()?,
        },
        "yarn" => yarn(rope, max_positions, original_positions()?)?,
        "longrope" => longrope(rope, max_positions, original_positions()?, dimensions / 2)?,
        _ => {
            let why = "the rope types are default, linear, proportional, llama3, yarn, longrope";
            return Err(rope.unsupported(type_key, why));
        }
    };
    Ok(Rope { theta, scaling, dimensions, axes: Vec::new() })
}

fn original_positions(config: Fields, default: usize) -> Result<usize, Unsupported> {
    // For this key the top level takes precedence.
    let key = "original_max_position_embeddings";
    if config.has(key) { config } else { parameters(config)? }.size(key, default, MAX_POSITIONS)
}

/// Llama 4's scaling of the queries, whose settings lie among RoPE's.
pub fn query_scaling(config: Fields) -> Result<Option<QueryScaling>, Unsupported> {
    let (rope, key) = (parameters(config)?, "llama_4_scaling_beta");
    if rope.get(key).and_then(Value::as_f64) == Some(0.0) {
        return Ok(None);
    }
    let max_positions = config.size("max_position_embeddings", 0, MAX_POSITIONS)?;
    let period = original_positions(config, max_positions)?;
    Ok(Some(QueryScaling { beta: rope.positive(key, None)?, period }))
}

/// Qwen2.5-VL's M-RoPE: the frequencies form three contiguous sections, for time, height and width.
pub fn chunked_mrope(config: Fields, model: &mut Description) -> Result<(), Unsupported> {
    let Some(rope) = model.ropes.first_mut() else { return Ok(()) };
    let sections =
        sections(config)?.filter(|sizes| sizes.iter().sum::<usize>() == rope.dimensions / 2);
    let why = "it must be three numbers that add up to half the rotary dimension";
    let sections = sections.ok_or(parameters(config)?.unsupported("mrope_section", why))?;
    rope.axes = (0..).zip(sections).flat_map(|(axis, size)| repeat_n(axis, size)).collect();
    Ok(())
}

/// Interleaved M-RoPE: the frequencies cycle through time, height and width until height and width
/// have filled their sections. The rest are for time.
pub fn interleaved_mrope(
    config: Fields,
    default: [usize; 3],
    model: &mut Description,
) -> Result<(), Unsupported> {
    let Some(rope) = model.ropes.first_mut() else { return Ok(()) };
    let sections = sections(config)?.unwrap_or(default);
    let axis = |pair: usize| if pair / 3 < sections[pair % 3] { (pair % 3) as u8 } else { 0 };
    rope.axes = (0..rope.dimensions / 2).map(axis).collect();
    Ok(())
}

fn sections(config: Fields) -> Result<Option<[usize; 3]>, Unsupported> {
    let rope = parameters(config)?;
    let three = |sizes: Vec<u16>| match sizes[..] {
        [time, rows, columns] => Ok([time, rows, columns].map(usize::from)),
        _ => Err(rope.unsupported("mrope_section", "it must be three numbers")),
    };
    rope.list("mrope_section", "small whole numbers")?.map(three).transpose()
}

fn longrope(
    rope: Fields,
    max_positions: usize,
    original_positions: usize,
    pairs: usize,
) -> Result<RopeScaling, Unsupported> {
    let factors = |key| {
        let fits = |list: &Vec<f64>| list.len() == pairs && list.iter().all(|&it| it > 0.0);
        let list = rope.list(key, "numbers")?.filter(fits);
        list.ok_or_else(|| rope.unsupported(key, format!("it must list {pairs} numbers above 0")))
    };
    let original = original_positions as f64;
    let factor = rope.optional_positive("factor")?.unwrap_or(max_positions as f64 / original);
    let implied = if factor <= 1.0 { 1.0 } else { (1.0 + factor.ln() / original.ln()).sqrt() };
    Ok(RopeScaling::Long {
        short: factors("short_factor")?,
        long: factors("long_factor")?,
        attention_factor: rope.optional_positive("attention_factor")?.unwrap_or(implied),
        original_positions,
    })
}

fn yarn(
    rope: Fields,
    max_positions: usize,
    original_positions: usize,
) -> Result<RopeScaling, Unsupported> {
    // Python tests these for truth, so zero counts as unset.
    let nonzero = |key| match rope.get(key) {
        Some(value) if value.as_f64() == Some(0.0) => Ok(None),
        _ => rope.optional_positive(key),
    };
    let factor = if rope.has("factor") && rope.get("factor").is_none() {
        max_positions as f64 / original_positions as f64
    } else {
        rope.positive("factor", None)?
    };
    let mscale = |weight: f64| if factor <= 1.0 { 1.0 } else { 0.1 * weight * factor.ln() + 1.0 };
    let implied = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
        (Some(rotated), Some(all)) => mscale(rotated) / mscale(all),
        _ => mscale(1.0),
    };
    let truncate_is_null = rope.has("truncate") && rope.get("truncate").is_none();
    Ok(RopeScaling::Yarn {
        factor,
        attention_factor: rope.optional_positive("attention_factor")?.unwrap_or(implied),
        beta_fast: nonzero("beta_fast")?.unwrap_or(32.0),
        beta_slow: nonzero("beta_slow")?.unwrap_or(1.0),
        truncate: !truncate_is_null && rope.flag("truncate", true)?,
        original_positions,
    })
}
