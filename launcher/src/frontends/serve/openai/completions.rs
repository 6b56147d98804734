//! `/v1/completions`.

use crynux_protocol::job::Token;
use serde_json::{Value, json};

use super::choice::{Delta, TokenLogprobs};
use super::request::{self, CommonParams, GenerationRequest, MAX_TOP_LOGPROBS};
use super::response::Endpoint;
use crate::frontends::serve::catalog::Catalog;
use crate::frontends::serve::options::{Limits, MAX_CHOICES};
use crate::frontends::serve::params::Params;
use crate::text::prompt::JsonObject;
use crate::web::http::ApiError;

/// OpenAI's default, which only this endpoint has.
const DEFAULT_MAX_TOKENS: usize = 16;

pub struct Completions;

enum Prompt {
    Text(String),
    Tokens(Vec<Token>),
}

impl Endpoint for Completions {
    const KIND: &str = "completion";
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";

    fn read(
        mut params: Params,
        catalog: &Catalog,
        limits: &Limits,
    ) -> Result<GenerationRequest, ApiError> {
        let served = catalog.find(params.optional::<String>("model", "a string")?.as_deref())?;
        let mut common = CommonParams::read(&mut params, limits)?;
        common.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS.min(limits.max_output_tokens));
        common.logprobs = params.count("logprobs", 0..=MAX_TOP_LOGPROBS)?;
        let prompts = prompts(&mut params)?;
        params.only("echo", json!(false))?;
        params.only("best_of", json!(1))?;
        params.only("suffix", json!(""))?;
        params.finish()?;

        let tokens = prompts.into_iter().map(|prompt| match prompt {
            Prompt::Text(text) => {
                Ok(request::encode_text(&text, &served, limits)?.with_special.into())
            }
            Prompt::Tokens(tokens) => Ok(tokens.into()),
        });
        let tokens = tokens.collect::<Result<_, ApiError>>().map_err(|it| it.about("prompt"))?;
        common.into_request(served, tokens, "prompt", limits)
    }

    fn choice_json(choice: &Delta, _: &str) -> Value {
        json!({"text": choice.content, "logprobs": choice.tokens.as_deref().map(logprobs_json)})
    }

    fn delta_json(delta: &Delta, id: &str) -> Value {
        Self::choice_json(delta, id)
    }
}

fn prompts(params: &mut Params) -> Result<Vec<Prompt>, ApiError> {
    let all = match params.value("prompt").ok_or_else(|| params.invalid("prompt", "is required"))? {
        Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => items,
        only => vec![only],
    };
    if all.len() > MAX_CHOICES {
        return Err(params.invalid("prompt", format!("may list {MAX_CHOICES} at most")));
    }
    let read = |prompt| match prompt {
        Value::String(text) => Some(Prompt::Text(text)),
        tokens => serde_json::from_value(tokens).ok().map(Prompt::Tokens),
    };
    let prompts: Option<_> = all.into_iter().map(read).collect();
    prompts
        .ok_or_else(|| params.invalid("prompt", "must be a string, token ids, or a list of either"))
}

fn logprobs_json(tokens: &[TokenLogprobs]) -> Value {
    let column = |cell: fn(&TokenLogprobs) -> Value| tokens.iter().map(cell).collect::<Value>();
    json!({
        "tokens": column(|token| token.chosen.text().into()),
        "token_logprobs": column(|token| token.chosen.logprob.into()),
        "top_logprobs": column(top_logprobs),
        "text_offset": column(|token| token.offset.into()),
    })
}

/// The chosen token is always included. Of two tokens with the same text, the likelier is kept.
fn top_logprobs(token: &TokenLogprobs) -> Value {
    let mut by_text = JsonObject::new();
    for logprob in token.top.iter().chain([&token.chosen]) {
        by_text.entry(logprob.text()).or_insert(logprob.logprob.into());
    }
    by_text.into()
}
