//! The parameters that say how to generate, which every API takes under the same names.

use crynux_protocol::job::Token;
use serde_json::{Value, json};

use super::sampling;
use crate::frontends::serve::params::Params;
use crate::text::generation::SamplingParams;
use crate::web::http::ApiError;

const MAX_SALT_BYTES: usize = 1024;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 256;

pub struct GenerationParams {
    pub sampling: SamplingParams,
    pub choices: usize,
    /// A ceiling. The answer also ends at the server's limit, and when the context is full.
    pub max_tokens: Option<usize>,
    pub ignore_eos: bool,
    pub stops: Vec<String>,
    pub stop_tokens: Vec<Token>,
    /// How many top alternatives to report, if log-probabilities are wanted at all.
    pub logprobs: Option<usize>,
    pub cache_salt: Option<String>,
    pub is_streamed: bool,
    pub hides_reasoning: bool,
}

impl GenerationParams {
    /// The APIs differ in what they call the length limit and the stop strings.
    pub fn read(params: &mut Params, limits: &[&str], stop: &str) -> Result<Self, ApiError> {
        // Labels, and advice on caching. No answer depends on the cache.
        params.skip(&["user", "metadata", "safety_identifier", "service_tier", "id_slot"]);
        params.skip(&["prompt_cache_key", "prompt_cache_retention", "cache_prompt", "n_keep"]);
        params.skip(&["timings_per_token", "return_progress", "samplers"]);
        params.only("grammar", json!(""))?;
        params.only("skip_special_tokens", json!(true))?;
        params.only("include_stop_str_in_output", json!(false))?;
        let limits = limits.iter().filter_map(|name| max_tokens(params, name).transpose());
        Ok(Self {
            max_tokens: limits.collect::<Result<Vec<_>, _>>()?.into_iter().min(),
            sampling: sampling::read(params)?,
            choices: 1,
            ignore_eos: params.flag("ignore_eos")?.unwrap_or(false),
            stops: stops(params, stop)?,
            stop_tokens: stop_tokens(params)?,
            logprobs: None,
            cache_salt: cache_salt(params)?,
            is_streamed: params.flag("stream")?.unwrap_or(false),
            hides_reasoning: false,
        })
    }
}

/// llama.cpp's clients write -1 for "no limit", and others the largest number that they have.
fn max_tokens(params: &mut Params, name: &str) -> Result<Option<usize>, ApiError> {
    match params.integer(name, -1..=i128::MAX) {
        Ok(Some(-1)) => Ok(Some(usize::MAX)),
        Ok(Some(0)) | Err(_) => Err(params.invalid(name, "must be a whole number above 0, or -1")),
        Ok(count) => Ok(count.map(|count| count.try_into().unwrap_or(usize::MAX))),
    }
}

fn stops(params: &mut Params, name: &str) -> Result<Vec<String>, ApiError> {
    let stops: Option<Vec<String>> = match params.value(name) {
        Some(Value::String(only)) => Some(vec![only]),
        Some(list) => serde_json::from_value(list).ok(),
        None => Some(Vec::new()),
    };
    // A form with an empty field sends an empty string.
    let stops = stops.map(|stops| Vec::from_iter(stops.into_iter().filter(|it| !it.is_empty())));
    let fits = |stop: &String| stop.len() <= MAX_STOP_BYTES;
    stops.filter(|stops| stops.len() <= MAX_STOPS && stops.iter().all(fits)).ok_or_else(|| {
        let rule = format!("must be up to {MAX_STOPS} strings of at most {MAX_STOP_BYTES} bytes");
        params.invalid(name, rule)
    })
}

fn stop_tokens(params: &mut Params) -> Result<Vec<Token>, ApiError> {
    let kind = format!("a list of up to {MAX_STOPS} token ids");
    match params.optional::<Vec<Token>>("stop_token_ids", &kind)?.unwrap_or_default() {
        tokens if tokens.len() > MAX_STOPS => {
            Err(params.invalid("stop_token_ids", format!("must be {kind}")))
        }
        tokens => Ok(tokens),
    }
}

fn cache_salt(params: &mut Params) -> Result<Option<String>, ApiError> {
    let kind = format!("a string of 1 to {MAX_SALT_BYTES} bytes");
    match params.optional::<String>("cache_salt", &kind)? {
        Some(salt) if !(1..=MAX_SALT_BYTES).contains(&salt.len()) => {
            Err(params.invalid("cache_salt", format!("must be {kind}")))
        }
        salt => Ok(salt),
    }
}
