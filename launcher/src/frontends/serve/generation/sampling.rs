//! OpenAI's sampling parameters, and the extra ones that other servers take.

use std::ops::RangeInclusive;

use crynux_protocol::job::Token;
use serde_json::Value;

use crate::frontends::serve::params::Params;
use crate::text::generation::{SamplingParams, ranges};
use crate::text::llm::{Llm, PrepareError};
use crate::util::random_u64;
use crate::web::http::ApiError;

/// A negative seed wraps around.
const SEEDS: RangeInclusive<i128> = i64::MIN as i128..=u64::MAX as i128;

/// llama.cpp's other samplers, with the values that turn them off.
const ABSENT_SAMPLERS: [(&str, i32); 8] = [
    ("dry_multiplier", 0),
    ("dynatemp_range", 0),
    ("min_keep", 0),
    ("mirostat", 0),
    ("n_probs", 0),
    ("tfs_z", 1),
    ("top_n_sigma", -1),
    ("xtc_probability", 0),
];
/// Their settings, which do nothing while they are off.
const ABSENT_SETTINGS: &[&str] = &[
    "dry_allowed_length",
    "dry_base",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
    "dynatemp_exponent",
    "mirostat_eta",
    "mirostat_tau",
    "xtc_threshold",
];

pub fn read(params: &mut Params) -> Result<SamplingParams, ApiError> {
    ABSENT_SAMPLERS.into_iter().try_for_each(|(name, off)| params.only(name, off.into()))?;
    params.skip(ABSENT_SETTINGS);
    let temperature = params.number("temperature", ranges::TEMPERATURE)?;
    // Other servers take -1 for "all", and for a random seed.
    let top_k = params.integer("top_k", -1..=u32::MAX.into())?;
    let seed = params.integer("seed", SEEDS)?.filter(|&seed| seed != -1);
    Ok(SamplingParams {
        temperature: temperature.map(|it| if it < ranges::MIN_TEMPERATURE { 0.0 } else { it }),
        top_k: top_k.map(|count| count.max(0)),
        top_p: params.number("top_p", ranges::TOP_P)?,
        min_p: params.number("min_p", ranges::MIN_P)?,
        typical_p: either(params, ["typical_p", "typ_p"], ranges::TYPICAL_P)?,
        repetition_penalty: repetition_penalty(params)?,
        presence_penalty: params.number("presence_penalty", ranges::PRESENCE_PENALTY)?,
        frequency_penalty: params.number("frequency_penalty", ranges::FREQUENCY_PENALTY)?,
        logit_bias: logit_bias(params)?,
        min_tokens: params.count("min_tokens", 0..=u32::MAX as usize)?,
        seed: seed.map_or_else(random_u64, |seed| seed as u64),
        ..SamplingParams::default()
    })
}

/// A number under transformers' name or llama.cpp's.
fn either(
    params: &mut Params,
    names: [&str; 2],
    range: RangeInclusive<f64>,
) -> Result<Option<f64>, ApiError> {
    let first = params.number(names[0], range.clone())?;
    Ok(first.or(params.number(names[1], range)?))
}

/// llama.cpp applies it to the last `repeat_last_n` tokens. We apply it to all, or for 0 to none.
fn repetition_penalty(params: &mut Params) -> Result<Option<f64>, ApiError> {
    let penalty =
        either(params, ["repetition_penalty", "repeat_penalty"], ranges::REPETITION_PENALTY)?;
    let window = params.integer("repeat_last_n", -1..=u32::MAX.into())?;
    Ok(if window == Some(0) { Some(1.0) } else { penalty })
}

/// OpenAI's object, or llama.cpp's list of pairs, in which `false` bans a token.
fn logit_bias(params: &mut Params) -> Result<Vec<(Token, f32)>, ApiError> {
    let (max_bias, max_tokens) = (f64::from(ranges::MAX_BIAS), ranges::MAX_BIASED_TOKENS);
    let entry = |token: Option<Token>, bias: Value| {
        let bias = if bias == false { -max_bias } else { bias.as_f64()? };
        Some((token?, bias as f32)).filter(|_| bias.abs() <= max_bias)
    };
    let entries = match params.value("logit_bias") {
        None => Some(Vec::new()),
        Some(Value::Object(biases)) => {
            biases.into_iter().map(|(token, bias)| entry(token.parse().ok(), bias)).collect()
        }
        Some(pairs) => serde_json::from_value::<Vec<_>>(pairs)
            .ok()
            .and_then(|pairs| pairs.into_iter().map(|(token, bias)| entry(token, bias)).collect()),
    };
    let rule =
        format!("must map up to {max_tokens} token ids to numbers from -{max_bias} to {max_bias}");
    entries
        .filter(|entries| entries.len() <= max_tokens)
        .ok_or_else(|| params.invalid("logit_bias", rule))
}

/// Replaces transformers' defaults with OpenAI's: sample unless the temperature is 0, never search
/// beams, and filter only as the request or the model asks.
pub fn with_openai_defaults(
    params: SamplingParams,
    llm: &Llm,
) -> Result<SamplingParams, PrepareError> {
    let defaults = llm.generation_defaults()?;
    let temperature = defaults.resolve(params.temperature, "temperature")?;
    Ok(SamplingParams {
        temperature,
        do_sample: Some(temperature != Some(0.0)),
        top_k: defaults.resolve(params.top_k, "top_k")?.or(Some(0)),
        num_beams: Some(1),
        ..params
    })
}
