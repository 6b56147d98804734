//! Refuses a prompt that is past the context or `--max-prompt-tokens`.

use super::Limits;
use super::catalog::ServedLlm;
use super::error::context_length_exceeded;
use crate::text::prompt::check_text_length;
use crate::web::http::ApiError;

pub fn check_text(bytes: usize, served: &ServedLlm, limits: &Limits) -> Result<(), ApiError> {
    check_text_length(bytes, max_prompt_tokens(served, limits))
        .map_err(|error| context_length_exceeded(error.to_string()))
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
