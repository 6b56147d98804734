//! Makes the jobs for a conversation or for plain prompts.

use crynux_protocol::job::Token;

use super::GenerationParams;
use super::sampling::with_openai_defaults;
use crate::frontends::serve::catalog::ServedLlm;
use crate::frontends::serve::error::context_length_exceeded;
use crate::frontends::serve::options::{Limits, MAX_CHOICES};
use crate::frontends::serve::prompt_limits::{check_length, check_text, max_prompt_tokens};
use crate::text::chat::{ChatPrompt, Conversation, ConversationError, Message, Part, Role};
use crate::text::generation::{PreparedJob, SamplingParams};
use crate::text::prompt::{Encoded, TokenizerError};
use crate::text::reply::ReplyParser;
use crate::text::vision_input::PromptError;
use crate::web::http::ApiError;

/// The most log-probabilities in one response, each of which takes a kilobyte or two to write.
const MAX_LOGPROBS: usize = 1 << 18;

pub enum Input {
    Chat(Conversation, ParamNames),
    Prompts(Vec<Prompt>),
}

pub enum Prompt {
    Text(String),
    Tokens(Vec<Token>),
}

/// What an API calls the parts of a conversation, for its errors.
#[derive(Clone, Copy)]
pub struct ParamNames {
    pub messages: &'static str,
    pub response_format: &'static str,
}

/// One job for each prompt, with a row for each of its choices, and a chat's parser.
pub fn prepare(
    input: Input,
    params: &GenerationParams,
    served: &ServedLlm,
    limits: &Limits,
) -> Result<(Vec<PreparedJob>, Option<ReplyParser>), ApiError> {
    let (prompts, param) = match &input {
        Input::Chat(_, names) => (1, names.messages),
        Input::Prompts(prompts) => (prompts.len(), "prompt"),
    };
    if prompts * params.choices > MAX_CHOICES {
        return Err(ApiError::invalid(param, format!("and n make over {MAX_CHOICES} choices")));
    }
    let sampling = sampling(params, prompts, served, limits)?;
    let (mut jobs, parser) = match input {
        Input::Chat(conversation, names) => {
            let chat = encode_conversation(conversation, names, served, limits)?;
            let prepared = served.llm.prepare_chat(chat, &sampling);
            prepared.map(|(job, parser)| (vec![job], Some(parser))).map_err(ApiError::internal)?
        }
        Input::Prompts(prompts) => {
            let job = |prompt| {
                let tokens = match prompt {
                    Prompt::Text(text) => encode_text(&text, served, limits)?.with_special,
                    Prompt::Tokens(tokens) => tokens,
                };
                served.llm.prepare(tokens.into(), &sampling).map_err(ApiError::internal)
            };
            (prompts.into_iter().map(job).collect::<Result<_, _>>()?, None)
        }
    };
    for prepared in &mut jobs {
        check_length(prepared.job.prompt.len(), served, limits).map_err(|it| it.about(param))?;
        prepared.check_images().map_err(|error| prompt_error(error, param))?;
        let job = &mut prepared.job;
        job.eos_tokens.retain(|_| !params.ignore_eos);
        job.eos_tokens.extend(&params.stop_tokens);
        job.pad_token = job.eos_tokens.first().copied().unwrap_or(0);
        (job.rows, job.logprobs) = (params.choices, params.logprobs);
    }
    Ok((jobs, parser))
}

fn sampling(
    params: &GenerationParams,
    prompts: usize,
    served: &ServedLlm,
    limits: &Limits,
) -> Result<SamplingParams, ApiError> {
    let vocabulary = served.llm.model.description().vocab;
    if let Some(token) = params.stop_tokens.iter().find(|&&token| token as usize >= vocabulary) {
        let why = format!("has {token}, and the model has only {vocabulary} tokens");
        return Err(ApiError::invalid("stop_token_ids", why));
    }
    let max_new_tokens = Some(max_new_tokens(params, prompts, limits.max_output_tokens) as i128);
    let sampling = SamplingParams { max_new_tokens, ..params.sampling.clone() };
    with_openai_defaults(sampling, &served.llm).map_err(ApiError::internal)
}

fn max_new_tokens(params: &GenerationParams, prompts: usize, limit: usize) -> usize {
    let with_logprobs =
        params.logprobs.map(|top| MAX_LOGPROBS / (prompts * params.choices * (1 + top)).max(1));
    params.max_tokens.into_iter().chain(with_logprobs).fold(limit, usize::min)
}

pub fn encode_text(text: &str, served: &ServedLlm, limits: &Limits) -> Result<Encoded, ApiError> {
    check_text(text.len(), served, limits).map_err(|error| error.about("prompt"))?;
    let tokenizer = served.llm.tokenizer().map_err(ApiError::internal)?;
    tokenizer.encode(text).map_err(|error| prompt_error(error.into(), "prompt"))
}

pub fn encode_conversation(
    mut conversation: Conversation,
    names: ParamNames,
    served: &ServedLlm,
    limits: &Limits,
) -> Result<ChatPrompt, ApiError> {
    use ConversationError::*;
    drop_billing_header(&mut conversation.messages);
    let encoded = served.llm.encode_conversation(conversation, max_prompt_tokens(served, limits));
    let unusable = |param, why| ApiError::unsupported(param, format!("cannot be used: {why}"));
    encoded.map_err(|error| match error {
        Load(_) => ApiError::internal(error),
        NoTemplate => ApiError::invalid("model", "has no chat template; use /v1/completions"),
        Template(error) => {
            ApiError::invalid(names.messages, format!("cannot be rendered: {error}"))
        }
        TooLong(_) => context_length_exceeded(error.to_string()).about(names.messages),
        Prompt(error) => prompt_error(error, names.messages),
        NoVision(why) => unusable(names.messages, format!("there is an image, but {why}")),
        Tools(why) => unusable("tools", why),
        ToolChoice(why) => unusable("tool_choice", why),
        ResponseFormat(why) => unusable(names.response_format, why),
    })
}

/// Claude Code starts its system prompt with this line, which a proxy may pass on to any API. It
/// changes between requests, so nothing after it would be found in the prefix cache.
fn drop_billing_header(messages: &mut [Message]) {
    let system = messages.first_mut().filter(|first| first.role == Role::System);
    if let Some(Part::Text(text)) = system.and_then(|system| system.content.first_mut())
        && text.starts_with("x-anthropic-billing-header:")
    {
        text.drain(..text.find('\n').map_or(text.len(), |end| end + 1));
    }
}

fn prompt_error(error: PromptError, param: &str) -> ApiError {
    match error {
        PromptError::TooLong { .. } | PromptError::Tokenizer(TokenizerError::TooLong(_)) => {
            context_length_exceeded(error.to_string()).about(param)
        }
        PromptError::Tokenizer(_) | PromptError::Settings(_) => ApiError::internal(error),
        _ => ApiError::invalid(param, format!("cannot be used: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frontends::serve::params::Params;

    #[test]
    fn an_answer_has_a_limited_number_of_logprobs() {
        let mut body = Params::of_body(r#"{"max_tokens": 781}"#).unwrap();
        let params = GenerationParams::read(&mut body, &["max_tokens"], "stop").unwrap();
        assert_eq!(max_new_tokens(&params, 1, 1000), 781);
        let params = GenerationParams { choices: 16, logprobs: Some(20), ..params };
        assert_eq!(max_new_tokens(&params, 1, 1000), 780);
    }
}
