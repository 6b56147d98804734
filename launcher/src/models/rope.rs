//! Rotary positions, from `rope_parameters` or the older `rope_scaling` and `rope_theta`.

use crynux_protocol::description::{Rope, RopeScaling};
use serde_json::Map;

use super::fields::{Fields, MAX_POSITIONS, Unsupported};

const DEFAULT_THETA: f64 = 10_000.0;

pub fn read(config: Fields, max_positions: usize) -> Result<Rope, Unsupported> {
    let none = Map::new();
    // The older key wins, and replaces the newer one whole.
    let rope = match config.optional_object("rope_scaling")? {
        Some(older) if !older.0.is_empty() => older,
        _ => config.optional_object("rope_parameters")?.unwrap_or(Fields(&none)),
    };
    rope.forbid(&["full_attention", "sliding_attention"], "all layers must share one rotation")?;
    for fields in [config, rope] {
        if fields.optional_positive("partial_rotary_factor")?.is_some_and(|part| part != 1.0) {
            return Err(fields.refuse("partial_rotary_factor", "whole heads must rotate"));
        }
    }

    let theta_source = if rope.has("rope_theta") { rope } else { config };
    let theta = theta_source.positive("rope_theta", Some(DEFAULT_THETA))?;
    let original_positions = || {
        // Here it is the top level that wins.
        let key = "original_max_position_embeddings";
        if config.has(key) { config } else { rope }.size(key, max_positions, MAX_POSITIONS)
    };
    let type_key = if rope.has("rope_type") { "rope_type" } else { "type" };
    let scaling = match rope.text(type_key, Some("default"))? {
        "default" => RopeScaling::None,
        "linear" => RopeScaling::Linear { factor: rope.positive("factor", None)? },
        "llama3" => RopeScaling::Llama3 {
            factor: rope.positive("factor", None)?,
            low_freq_factor: rope.positive("low_freq_factor", None)?,
            high_freq_factor: rope.positive("high_freq_factor", None)?,
            original_positions: original_positions()?,
        },
        "yarn" => yarn(rope, max_positions, original_positions()?)?,
        _ => {
            return Err(rope.refuse(type_key, "the rope types are default, linear, llama3, yarn"));
        }
    };
    Ok(Rope { theta, scaling })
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
    let magnitude =
        |weight: f64| if factor <= 1.0 { 1.0 } else { 0.1 * weight * factor.ln() + 1.0 };
    let implied = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
        (Some(rotated), Some(all)) => magnitude(rotated) / magnitude(all),
        _ => magnitude(1.0),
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
