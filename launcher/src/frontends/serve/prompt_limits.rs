//! Refuses a prompt that is past the context or `--max-prompt-tokens`.

use super::Limits;
use super::catalog::ServedLlm;
use super::error::context_length_exceeded;
use crate::web::http::ApiError;

/// Far above any real text's average, so that a prompt past it need not be tokenised.
const MAX_BYTES_PER_TOKEN: usize = 32;

pub fn check_text(bytes: usize, served: &ServedLlm, limits: &Limits) -> Result<(), ApiError> {
    let limit = max_prompt_tokens(served, limits);
    match bytes / MAX_BYTES_PER_TOKEN > limit {
        true => Err(context_length_exceeded(format!(
            "the prompt has {bytes} bytes, far past the limit of {limit} tokens"
        ))),
        false => Ok(()),
    }
}

pub fn check_length(tokens: usize, served: &ServedLlm, limits: &Limits) -> Result<(), ApiError> {
    let limit = max_prompt_tokens(served, limits);
    match tokens > limit {
        true => Err(context_length_exceeded(format!(
            "the prompt has {tokens} tokens, and the limit is {limit}"
        ))),
        false => Ok(()),
    }
}

pub fn max_prompt_tokens(served: &ServedLlm, limits: &Limits) -> usize {
    served.llm.model.plan().context.min(limits.max_prompt_tokens.unwrap_or(usize::MAX))
}
