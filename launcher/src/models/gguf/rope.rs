//! The RoPE keys of `config.json`, from a GGUF file's metadata and its tensors of factors.

use std::f64::consts::TAU;

use serde_json::{Value, json};

use super::config::Settings;
use super::error::Problem;
use crate::models::Unsupported;
use crate::models::fields::MAX_POSITIONS;

/// The tensors that are read here, and not by ranks.
pub const TENSORS: [&str; 3] =
    ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];
pub const DEFAULT_THETA: f64 = 10_000.0;
pub const QUERY_SCALE: &str = "attention.temperature_scale";

pub fn config(file: Settings) -> Result<Value, Problem> {
    let head_dim = file.head_dim()?.max(1);
    let dimensions = file.optional_size("rope.dimension_count", head_dim)?.unwrap_or(head_dim);
    let theta = file.optional_number("rope.freq_base")?.unwrap_or(DEFAULT_THETA);
    let [divisors, short, long] = TENSORS.map(|name| file.parts.rope_factors(name));
    let scaling = match (divisors?, short?, long?) {
        (None, None, None) => stated_scaling(file)?,
        (Some(divisors), None, None) if divisors.len() == dimensions / 2 => {
            from_divisors(&divisors, theta, file.context()?)
        }
        (Some(_), ..) => {
            let problem = format!("is not the only list of {} factors", dimensions / 2);
            return Err(Problem::bad_tensor(TENSORS[0], problem));
        }
        (None, Some(short), Some(long)) => long_rope(file, &short, &long)?,
        (None, None, _) => return Err(Problem::MissingTensor(TENSORS[1].into())),
        (None, _, None) => return Err(Problem::MissingTensor(TENSORS[2].into())),
    };
    let share = share(dimensions, head_dim);
    Ok(json!({"rope_theta": theta, "partial_rotary_factor": share, "rope_scaling": scaling}))
}

pub fn original_context(file: Settings) -> Result<usize, Unsupported> {
    let stated = file.optional_size("rope.scaling.original_context_length", MAX_POSITIONS)?;
    Ok(stated.unwrap_or(file.context()?))
}

fn stated_scaling(file: Settings) -> Result<Value, Unsupported> {
    let key = file.key("rope.scaling.type");
    let older = file.optional_number("rope.scale_linear")?;
    let factor = file.optional_number("rope.scaling.factor")?.or(older);
    // The converter does not record that gpt-oss's settings say otherwise.
    let truncates = file.architecture != "gpt-oss";
    let mut scaling = match (file.fields().text(&key, Some("linear"))?, factor) {
        ("none", _) | ("linear" | "yarn", None) => json!({}),
        ("linear", Some(factor)) => json!({"rope_type": "linear", "factor": factor}),
        ("yarn", Some(factor)) => json!({
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original_context(file)?,
            "attention_factor": file.optional_number("rope.scaling.yarn_attn_factor")?,
            "beta_fast": file.optional_number("rope.scaling.yarn_beta_fast")?,
            "beta_slow": file.optional_number("rope.scaling.yarn_beta_slow")?,
            "truncate": file.fields().flag(&file.key("rope.scaling.yarn_truncate"), truncates)?,
        }),
        _ => {
            let why = "the types are none, linear, yarn, and longrope with its tensors of factors";
            return Err(file.fields().unsupported(&key, why));
        }
    };
    if let Some(multiplier) = file.optional_number("rope.scaling.yarn_log_multiplier")? {
        (scaling["mscale"], scaling["mscale_all_dim"]) = (json!(1.0), json!(multiplier));
    }
    if let Some(beta) = file.optional_number(QUERY_SCALE)? {
        scaling["llama_4_scaling_beta"] = json!(beta);
        scaling["original_max_position_embeddings"] = json!(original_context(file)?);
    }
    if let Some(Value::Array(sections)) = file.get("rope.dimension_sections") {
        scaling["mrope_section"] = sections.iter().take(3).cloned().collect();
    }
    Ok(scaling)
}

/// Conversion replaces Llama 3's settings with what they divide each frequency by. Where Meta's
/// settings give these divisors they are restored, so that the frequencies round as the
/// checkpoint's do. LongRoPE can express any others.
fn from_divisors(divisors: &[f32], theta: f64, context: usize) -> Value {
    let (low, high, original) = (1.0, 4.0, 8192);
    let factor = divisors.last().map_or(1.0, |&last| f64::from(last));
    let is_llama3 = divisors.iter().enumerate().all(|(pair, &divisor)| {
        let turns = f64::from(original) / (TAU * theta.powf(pair as f64 / divisors.len() as f64));
        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        (f64::from(divisor) * (kept + (1.0 - kept) / factor) - 1.0).abs() < 1e-5
    });
    match is_llama3 {
        true => json!({
            "rope_type": "llama3", "factor": factor, "low_freq_factor": low,
            "high_freq_factor": high, "original_max_position_embeddings": original,
        }),
        false => json!({
            "rope_type": "longrope", "short_factor": divisors, "long_factor": divisors,
            "attention_factor": 1.0, "original_max_position_embeddings": context,
        }),
    }
}

/// Gemma 4's full attention rotates only the first pairs. Conversion gives the others huge divisors.
pub fn proportional(file: Settings) -> Result<Value, Problem> {
    let [name, ..] = TENSORS;
    let divisors =
        file.parts.rope_factors(name)?.ok_or_else(|| Problem::MissingTensor(name.into()))?;
    let rotating = divisors.iter().take_while(|&&divisor| divisor == 1.0).count();
    if !divisors[rotating..].iter().all(|&divisor| divisor > 1e20) {
        return Err(Problem::bad_tensor(name, "is not a run of ones before a run of huge numbers"));
    }
    Ok(json!({
        "rope_type": "proportional",
        "rope_theta": file.optional_number("rope.freq_base")?.unwrap_or(DEFAULT_THETA),
        "partial_rotary_factor": share(rotating, divisors.len()),
    }))
}

/// The share is multiplied by the whole and rounded down.
fn share(part: usize, whole: usize) -> f64 {
    (part as f64 / whole as f64).next_up().min(1.0)
}

fn long_rope(file: Settings, short: &[f32], long: &[f32]) -> Result<Value, Unsupported> {
    Ok(json!({
        "rope_type": "longrope", "short_factor": short, "long_factor": long,
        "attention_factor": file.optional_number("rope.scaling.attn_factor")?,
        "original_max_position_embeddings": original_context(file)?,
    }))
}
