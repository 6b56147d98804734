//! OpenAI's sampling parameters, and the extra ones that other servers take.

use std::ops::RangeInclusive;

use serde_json::json;

use crate::frontends::serve::params::Params;
use crate::frontends::serve::random_u64;
use crate::text::generation::SamplingParams;
use crate::text::llm::{Llm, PrepareError};
use crate::web::http::ApiError;

/// Below this a division overflows, and a draw would be the likeliest token anyway.
const MIN_TEMPERATURE: f64 = 1e-5;
/// A negative seed wraps around.
const SEEDS: RangeInclusive<i128> = i64::MIN as i128..=u64::MAX as i128;

pub fn read(params: &mut Params) -> Result<SamplingParams, ApiError> {
    params.only("frequency_penalty", json!(0))?;
    params.only("presence_penalty", json!(0))?;
    params.only("logit_bias", json!({}))?;
    let temperature = params.number("temperature", 0.0..=2.0)?;
    // Other servers take -1 for "all".
    let top_k = params.integer("top_k", -1..=u32::MAX.into())?;
    Ok(SamplingParams {
        temperature: temperature.map(|it| if it < MIN_TEMPERATURE { 0.0 } else { it }),
        top_k: top_k.map(|count| count.max(0)),
        top_p: params.number("top_p", 0.0..=1.0)?,
        min_p: params.number("min_p", 0.0..=1.0)?,
        typical_p: params.number("typical_p", 0.001..=1.0)?,
        repetition_penalty: params.number("repetition_penalty", 0.01..=100.0)?,
        seed: params.integer("seed", SEEDS)?.map_or_else(random_u64, |seed| seed as u64),
        ..SamplingParams::default()
    })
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
