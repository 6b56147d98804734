//! What chat and plain completions have in common: how to sample, when to stop, how to answer.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use axum::http::StatusCode;
use crynux_protocol::images::VisionInput;
use crynux_protocol::job::{Job, Token};
use serde_json::{Value, json};

use super::catalog::Served;
use super::options::{Limits, MAX_CHOICES};
use super::params::Params;
use crate::crynux::task::GenerationConfig;
use crate::engine::PictureSource;
use crate::text::prompt::{Encoded, Tokenizer, TokenizerError};
use crate::text::reply::ReplyParser;
use crate::text::vision_input::{ImageFile, PendingImages, Processor, PromptError};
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
    pub jobs: Vec<Job>,
    /// Of a chat's one job.
    pub pictures: Option<PictureSource>,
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
    config: GenerationConfig,
    choices: usize,
    seed: u64,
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
        let config = GenerationConfig {
            temperature: temperature.map(|it| if it < LEAST_TEMPERATURE { 0.0 } else { it }),
            top_k: top_k.map(|count| count.max(0)),
            top_p: params.number("top_p", 0.0..=1.0)?,
            min_p: params.number("min_p", 0.0..=1.0)?,
            typical_p: params.number("typical_p", 0.001..=1.0)?,
            repetition_penalty: params.number("repetition_penalty", 0.01..=100.0)?,
            ..GenerationConfig::default()
        };
        let seed = params.integer("seed", i64::MIN.into()..=u64::MAX.into())?;
        Ok(Self {
            config,
            choices: params.count("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            seed: seed.map_or_else(random, |seed| seed as u64),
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
        prompts: Vec<Vec<Token>>,
        param: &str,
        limits: &Limits,
    ) -> Result<Order, ApiError> {
        if prompts.len() * self.choices > MAX_CHOICES {
            return Err(ApiError::invalid(param, format!("and n make over {MAX_CHOICES} choices")));
        }
        let tokenizer = served.tokenizer()?.clone();
        let scores = self.logprobs.map(|likeliest| prompts.len() * self.choices * (1 + likeliest));
        let most = scores.map_or(usize::MAX, |scores| MAX_SCORES / scores.max(1));
        if self.max_tokens.is_some_and(|asked| asked > most) {
            let rule = format!("must be at most {most} with so many choices and log-probabilities");
            return Err(ApiError::invalid("max_tokens", rule));
        }
        let max_new_tokens =
            Some(self.max_tokens.unwrap_or(limits.max_output_tokens.min(most)) as i128);
        let config = GenerationConfig { max_new_tokens, ..self.config };
        let job = |prompt: Vec<Token>| {
            check_length(prompt.len(), &served, limits).map_err(|error| error.about(param))?;
            let job = served.llm.sampling_job(config.clone(), prompt);
            let mut job = job.map_err(|error| ApiError::internal(error.detail))?;
            // A chat template ends a turn with this one, whatever the generation config lists.
            job.eos_tokens.extend(tokenizer.eos_token().filter(|it| !job.eos_tokens.contains(it)));
            job.eos_tokens.retain(|_| !self.ignores_end);
            job.pad_token = job.eos_tokens.first().copied().unwrap_or(0);
            Ok(Job { rows: self.choices, seed: self.seed, logprobs: self.logprobs, ..job })
        };
        let jobs = prompts.into_iter().map(job).collect::<Result<_, ApiError>>()?;
        let (stops, delivery) = (self.stops.into(), self.delivery);
        Ok(Order {
            served,
            tokenizer,
            jobs,
            pictures: None,
            stops,
            parser: None,
            is_one_call: false,
            delivery,
        })
    }
}

pub fn random() -> u64 {
    RandomState::new().hash_one(())
}

pub fn encode(text: &str, served: &Served, limits: &Limits) -> Result<Encoded, ApiError> {
    check_text(text.len(), served, limits)?;
    served.tokenizer()?.encode(text).map_err(unencodable)
}

fn unencodable(error: TokenizerError) -> ApiError {
    match error {
        TokenizerError::TooLong(_) => too_long(error.to_string()),
        _ => ApiError::internal(error),
    }
}

/// The tokens, and any pictures' sizes with the source of their pixels.
type Prompt = (Vec<Token>, Option<(VisionInput, PictureSource)>);

pub fn encode_with(
    processor: &Processor,
    text: &str,
    files: Vec<ImageFile>,
    served: &Served,
    limits: &Limits,
) -> Result<Prompt, ApiError> {
    check_text(text.len(), served, limits)?;
    let unusable = |error| match error {
        PromptError::TooLong { .. } => too_long(error.to_string()),
        PromptError::Tokenizer(error) => unencodable(error),
        PromptError::Settings(_) => ApiError::internal(error),
        _ => ApiError::invalid("messages", format!("cannot be used: {error}")),
    };
    let (prompt, images) =
        processor.prompt(text, files, longest_prompt(served, limits)).map_err(unusable)?;
    images.iter().try_for_each(|(_, pending)| pending.check()).map_err(unusable)?;
    Ok((prompt, images.map(|(sizes, pending)| (sizes, PendingImages::into_source(pending.into())))))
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
