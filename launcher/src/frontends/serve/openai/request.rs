//! What chat and plain completion requests have in common, and the jobs that they make.

use std::sync::Arc;

use serde_json::{Value, json};

use super::sampling::{self, with_openai_defaults};
use crate::frontends::serve::catalog::ServedLlm;
use crate::frontends::serve::error::context_length_exceeded;
use crate::frontends::serve::options::{Limits, MAX_CHOICES};
use crate::frontends::serve::params::Params;
use crate::frontends::serve::prompt_limits::{check_length, check_text, max_prompt_tokens};
use crate::text::generation::{PreparedJob, SamplingParams, TokenizedPrompt};
use crate::text::llm::ChatEncoder;
use crate::text::prompt::{Encoded, Tokenizer, TokenizerError};
use crate::text::reply::ReplyParser;
use crate::text::vision_input::{ImageFile, PromptError};
use crate::web::http::ApiError;

pub const MAX_TOP_LOGPROBS: usize = 20;
/// The most log-probabilities in one response, each of which takes a kilobyte or two to write.
const MAX_LOGPROBS: usize = 1 << 18;
const MAX_SALT_BYTES: usize = 1024;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 256;

/// A request that has been read and checked.
pub struct GenerationRequest {
    pub served: Arc<ServedLlm>,
    pub tokenizer: Tokenizer,
    /// One for each prompt, with a row for each of its choices.
    pub jobs: Vec<PreparedJob>,
    pub stops: Arc<[String]>,
    /// Splits a chat's reply into reasoning, content and tool calls. A plain completion has none.
    pub parser: Option<ReplyParser>,
    /// Whether a choice ends with its first tool call.
    pub stops_after_first_call: bool,
    pub response_mode: ResponseMode,
    pub cache_salt: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResponseMode {
    Json,
    Stream { include_usage: bool },
}

/// The parameters that both kinds of request take.
pub struct CommonParams {
    sampling: SamplingParams,
    choices: usize,
    ignore_eos: bool,
    stops: Vec<String>,
    response_mode: ResponseMode,
    cache_salt: Option<String>,
    pub max_tokens: Option<usize>,
    /// How many top alternatives to report, if log-probabilities are wanted at all.
    pub logprobs: Option<usize>,
}

impl CommonParams {
    pub fn read(params: &mut Params, limits: &Limits) -> Result<Self, ApiError> {
        params.skip(&["user", "metadata", "safety_identifier", "prompt_cache_key"]);
        let sampling = sampling::read(params)?;
        Ok(Self {
            sampling,
            choices: params.count("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            ignore_eos: params.flag("ignore_eos")?.unwrap_or(false),
            stops: stops(params)?,
            response_mode: response_mode(params)?,
            cache_salt: cache_salt(params)?,
            max_tokens: params.count("max_tokens", 1..=limits.max_output_tokens)?,
            logprobs: None,
        })
    }

    /// Makes the jobs. `param` names the parameter that gave the prompts.
    pub fn into_request(
        self,
        served: Arc<ServedLlm>,
        prompts: Vec<TokenizedPrompt>,
        param: &str,
        limits: &Limits,
    ) -> Result<GenerationRequest, ApiError> {
        if prompts.len() * self.choices > MAX_CHOICES {
            return Err(ApiError::invalid(param, format!("and n make over {MAX_CHOICES} choices")));
        }
        let tokenizer = served.llm.tokenizer().map_err(ApiError::internal)?.clone();
        let logprobs_per_step = self.logprobs.map(|top| prompts.len() * self.choices * (1 + top));
        let max_with_logprobs =
            logprobs_per_step.map_or(usize::MAX, |count| MAX_LOGPROBS / count.max(1));
        if self.max_tokens.is_some_and(|requested| requested > max_with_logprobs) {
            let rule = format!(
                "must be at most {max_with_logprobs} with so many choices and log-probabilities"
            );
            return Err(ApiError::invalid("max_tokens", rule));
        }
        let max_new_tokens = Some(
            self.max_tokens.unwrap_or(limits.max_output_tokens.min(max_with_logprobs)) as i128,
        );
        let sampling = SamplingParams { max_new_tokens, ..self.sampling };
        let sampling = with_openai_defaults(sampling, &served.llm).map_err(ApiError::internal)?;
        let job = |prompt: TokenizedPrompt| {
            check_length(prompt.tokens.len(), &served, limits).map_err(|it| it.about(param))?;
            let mut prepared = served.llm.prepare(prompt, &sampling).map_err(ApiError::internal)?;
            prepared.check_images().map_err(|error| prompt_error(error).about(param))?;
            let job = &mut prepared.job;
            job.eos_tokens.retain(|_| !self.ignore_eos);
            job.pad_token = job.eos_tokens.first().copied().unwrap_or(0);
            (job.rows, job.logprobs) = (self.choices, self.logprobs);
            Ok(prepared)
        };
        let jobs = prompts.into_iter().map(job).collect::<Result<_, ApiError>>()?;
        let (stops, response_mode) = (self.stops.into(), self.response_mode);
        Ok(GenerationRequest {
            served,
            tokenizer,
            jobs,
            stops,
            parser: None,
            stops_after_first_call: false,
            response_mode,
            cache_salt: self.cache_salt,
        })
    }
}

pub fn encode_text(text: &str, served: &ServedLlm, limits: &Limits) -> Result<Encoded, ApiError> {
    check_text(text.len(), served, limits)?;
    served.llm.tokenizer().map_err(ApiError::internal)?.encode(text).map_err(tokenizer_error)
}

fn tokenizer_error(error: TokenizerError) -> ApiError {
    match error {
        TokenizerError::TooLong(_) => context_length_exceeded(error.to_string()),
        _ => ApiError::internal(error),
    }
}

/// Tokenises a chat that has been rendered.
pub fn encode_chat(
    encoder: ChatEncoder,
    text: &str,
    files: Vec<ImageFile>,
    served: &ServedLlm,
    limits: &Limits,
) -> Result<TokenizedPrompt, ApiError> {
    check_text(text.len(), served, limits)?;
    encoder.encode(text, files, max_prompt_tokens(served, limits)).map_err(prompt_error)
}

fn prompt_error(error: PromptError) -> ApiError {
    match error {
        PromptError::TooLong { .. } => context_length_exceeded(error.to_string()),
        PromptError::Tokenizer(error) => tokenizer_error(error),
        PromptError::Settings(_) => ApiError::internal(error),
        _ => ApiError::invalid("messages", format!("cannot be used: {error}")),
    }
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

fn cache_salt(params: &mut Params) -> Result<Option<String>, ApiError> {
    let kind = format!("a string of 1 to {MAX_SALT_BYTES} bytes");
    match params.optional::<String>("cache_salt", &kind)? {
        Some(salt) if !(1..=MAX_SALT_BYTES).contains(&salt.len()) => {
            Err(params.invalid("cache_salt", format!("must be {kind}")))
        }
        salt => Ok(salt),
    }
}

fn response_mode(params: &mut Params) -> Result<ResponseMode, ApiError> {
    let mut include_usage = false;
    if let Some(mut options) = params.object("stream_options")? {
        include_usage = options.flag("include_usage")?.unwrap_or(false);
        options.only("include_obfuscation", json!(false))?;
        options.finish()?;
    }
    Ok(match params.flag("stream")? {
        Some(true) => ResponseMode::Stream { include_usage },
        _ => ResponseMode::Json,
    })
}
