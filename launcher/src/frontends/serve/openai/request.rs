//! What chat and plain completions have in common: how to sample, when to stop, how to answer.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::frontends::serve::catalog::Served;
use crate::frontends::serve::options::{Limits, MAX_CHOICES};
use crate::frontends::serve::params::Params;
use crate::text::generation::{PreparedJob, SamplingParams, TokenizedPrompt};
use crate::text::llm::{ChatEncoder, Llm, PrepareError};
use crate::text::prompt::{Encoded, Tokenizer, TokenizerError};
use crate::text::reply::ReplyParser;
use crate::text::vision_input::{ImageFile, PromptError};
use crate::web::http::ApiError;

pub const MAX_ALTERNATIVES: usize = 20;
/// The most log-probabilities in one answer, each of which takes a kilobyte or two to write.
const MAX_SCORES: usize = 1 << 18;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 256;
/// Far above any real text's average, so that a prompt past it need not be tokenised.
const MAX_BYTES_PER_TOKEN: usize = 32;
/// Below this a division overflows, and a draw would be the likeliest token anyway.
const LEAST_TEMPERATURE: f64 = 1e-5;

/// A request that has been read and checked.
pub struct Order {
    pub served: Arc<Served>,
    pub tokenizer: Tokenizer,
    /// One for each prompt, with a row for each of its choices.
    pub jobs: Vec<PreparedJob>,
    pub stops: Arc<[String]>,
    /// Only a chat has one.
    pub parser: Option<ReplyParser>,
    /// Whether a choice ends with its first tool call.
    pub is_one_call: bool,
    pub delivery: Delivery,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    Whole,
    Stream { with_usage: bool },
}

/// The parameters that both kinds of request take.
pub struct Settings {
    sampling: SamplingParams,
    choices: usize,
    ignores_end: bool,
    stops: Vec<String>,
    delivery: Delivery,
    pub max_tokens: Option<usize>,
    pub logprobs: Option<usize>,
}

impl Settings {
    pub fn read(params: &mut Params, limits: &Limits) -> Result<Self, ApiError> {
        params.skip(&["user", "metadata", "safety_identifier", "prompt_cache_key"]);
        params.only("frequency_penalty", json!(0))?;
        params.only("presence_penalty", json!(0))?;
        params.only("logit_bias", json!({}))?;
        let temperature = params.number("temperature", 0.0..=2.0)?;
        // Other servers take -1 for "all".
        let top_k = params.integer("top_k", -1..=u32::MAX.into())?;
        let sampling = SamplingParams {
            temperature: temperature.map(|it| if it < LEAST_TEMPERATURE { 0.0 } else { it }),
            top_k: top_k.map(|count| count.max(0)),
            top_p: params.number("top_p", 0.0..=1.0)?,
            min_p: params.number("min_p", 0.0..=1.0)?,
            typical_p: params.number("typical_p", 0.001..=1.0)?,
            repetition_penalty: params.number("repetition_penalty", 0.01..=100.0)?,
            seed: params
                .integer("seed", i64::MIN.into()..=u64::MAX.into())?
                .map_or_else(random, |seed| seed as u64),
            ..SamplingParams::default()
        };
        Ok(Self {
            sampling,
            choices: params.count("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            ignores_end: params.flag("ignore_eos")?.unwrap_or(false),
            stops: stops(params)?,
            delivery: delivery(params)?,
            max_tokens: params.count("max_tokens", 1..=limits.max_output_tokens)?,
            logprobs: None,
        })
    }

    /// `param` is the one that gave the prompts.
    pub fn order(
        self,
        served: Arc<Served>,
        prompts: Vec<TokenizedPrompt>,
        param: &str,
        limits: &Limits,
    ) -> Result<Order, ApiError> {
        if prompts.len() * self.choices > MAX_CHOICES {
            return Err(ApiError::invalid(param, format!("and n make over {MAX_CHOICES} choices")));
        }
        let tokenizer = served.llm.tokenizer().map_err(ApiError::internal)?.clone();
        let scores = self.logprobs.map(|likeliest| prompts.len() * self.choices * (1 + likeliest));
        let most = scores.map_or(usize::MAX, |scores| MAX_SCORES / scores.max(1));
        if self.max_tokens.is_some_and(|asked| asked > most) {
            let rule = format!("must be at most {most} with so many choices and log-probabilities");
            return Err(ApiError::invalid("max_tokens", rule));
        }
        let max_new_tokens =
            Some(self.max_tokens.unwrap_or(limits.max_output_tokens.min(most)) as i128);
        let sampling = SamplingParams { max_new_tokens, ..self.sampling };
        let sampling = with_openai_defaults(sampling, &served.llm).map_err(ApiError::internal)?;
        let job = |prompt: TokenizedPrompt| {
            check_length(prompt.tokens.len(), &served, limits).map_err(|it| it.about(param))?;
            let mut prepared = served.llm.prepare(prompt, &sampling).map_err(ApiError::internal)?;
            prepared.check_images().map_err(|error| unusable(error).about(param))?;
            let job = &mut prepared.job;
            job.eos_tokens.retain(|_| !self.ignores_end);
            job.pad_token = job.eos_tokens.first().copied().unwrap_or(0);
            (job.rows, job.logprobs) = (self.choices, self.logprobs);
            Ok(prepared)
        };
        let jobs = prompts.into_iter().map(job).collect::<Result<_, ApiError>>()?;
        let (stops, delivery) = (self.stops.into(), self.delivery);
        Ok(Order { served, tokenizer, jobs, stops, parser: None, is_one_call: false, delivery })
    }
}

/// Replaces transformers' defaults with OpenAI's: sample unless the temperature is 0, never search
/// beams, and filter only as the request or the model asks.
fn with_openai_defaults(params: SamplingParams, llm: &Llm) -> Result<SamplingParams, PrepareError> {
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

pub fn random() -> u64 {
    RandomState::new().hash_one(())
}

pub fn encode(text: &str, served: &Served, limits: &Limits) -> Result<Encoded, ApiError> {
    check_text(text.len(), served, limits)?;
    served.llm.tokenizer().map_err(ApiError::internal)?.encode(text).map_err(unencodable)
}

fn unencodable(error: TokenizerError) -> ApiError {
    match error {
        TokenizerError::TooLong(_) => too_long(error.to_string()),
        _ => ApiError::internal(error),
    }
}

/// Tokenises a chat that has been rendered.
pub fn encode_chat(
    encoder: ChatEncoder,
    text: &str,
    files: Vec<ImageFile>,
    served: &Served,
    limits: &Limits,
) -> Result<TokenizedPrompt, ApiError> {
    check_text(text.len(), served, limits)?;
    encoder.encode(text, files, longest_prompt(served, limits)).map_err(unusable)
}

fn unusable(error: PromptError) -> ApiError {
    match error {
        PromptError::TooLong { .. } => too_long(error.to_string()),
        PromptError::Tokenizer(error) => unencodable(error),
        PromptError::Settings(_) => ApiError::internal(error),
        _ => ApiError::invalid("messages", format!("cannot be used: {error}")),
    }
}

pub fn check_text(bytes: usize, served: &Served, limits: &Limits) -> Result<(), ApiError> {
    let most = longest_prompt(served, limits);
    match bytes / MAX_BYTES_PER_TOKEN > most {
        true => Err(too_long(format!(
            "the prompt has {bytes} bytes, far past the limit of {most} tokens"
        ))),
        false => Ok(()),
    }
}

pub fn check_length(tokens: usize, served: &Served, limits: &Limits) -> Result<(), ApiError> {
    let most = longest_prompt(served, limits);
    match tokens > most {
        true => Err(too_long(format!("the prompt has {tokens} tokens, and the limit is {most}"))),
        false => Ok(()),
    }
}

pub fn too_long(why: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "context_length_exceeded", why)
}

fn longest_prompt(served: &Served, limits: &Limits) -> usize {
    served.llm.model.plan().context.min(limits.max_prompt_tokens.unwrap_or(usize::MAX))
}

fn stops(params: &mut Params) -> Result<Vec<String>, ApiError> {
    let stops: Option<Vec<String>> = match params.value("stop") {
        Some(Value::String(only)) => Some(vec![only]),
        Some(list) => serde_json::from_value(list).ok(),
        None => Some(Vec::new()),
    };
    let fits = |stop: &String| (1..=MAX_STOP_BYTES).contains(&stop.len());
    stops.filter(|stops| stops.len() <= MAX_STOPS && stops.iter().all(fits)).ok_or_else(|| {
        let rule = format!("must be up to {MAX_STOPS} strings of 1 to {MAX_STOP_BYTES} bytes");
        params.invalid("stop", rule)
    })
}

fn delivery(params: &mut Params) -> Result<Delivery, ApiError> {
    let mut with_usage = false;
    if let Some(mut options) = params.object("stream_options")? {
        with_usage = options.flag("include_usage")?.unwrap_or(false);
        options.only("include_obfuscation", json!(false))?;
        options.finish()?;
    }
    Ok(match params.flag("stream")? {
        Some(true) => Delivery::Stream { with_usage },
        _ => Delivery::Whole,
    })
}
