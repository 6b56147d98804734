//! `/v1/completions`.

use crynux_protocol::job::Token;
use serde_json::{Value, json};

use super::choice::{Delta, TokenOdds};
use super::request::{self, MAX_ALTERNATIVES, Order, Settings};
use super::response::Dialect;
use crate::frontends::serve::catalog::Catalog;
use crate::frontends::serve::options::{Limits, MAX_CHOICES};
use crate::frontends::serve::params::Params;
use crate::text::prompt::JsonObject;
use crate::web::http::ApiError;

/// OpenAI's, for this endpoint alone.
const DEFAULT_MAX_TOKENS: usize = 16;

pub struct Completions;

enum Prompt {
    Text(String),
    Tokens(Vec<Token>),
}

impl Dialect for Completions {
    const KIND: &str = "completion";
    const ID_PREFIX: &str = "cmpl";
    const WHOLE: &str = "text_completion";
    const CHUNK: &str = "text_completion";

    fn read(mut params: Params, catalog: &Catalog, limits: &Limits) -> Result<Order, ApiError> {
        let served = catalog.find(params.optional::<String>("model", "a string")?.as_deref())?;
        let mut settings = Settings::read(&mut params, limits)?;
        settings.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS.min(limits.max_output_tokens));
        settings.logprobs = params.count("logprobs", 0..=MAX_ALTERNATIVES)?;
        let prompts = prompts(&mut params)?;
        params.only("echo", json!(false))?;
        params.only("best_of", json!(1))?;
        params.only("suffix", json!(""))?;
        params.finish()?;

        let tokens = prompts.into_iter().map(|prompt| match prompt {
            Prompt::Text(text) => Ok(request::encode(&text, &served, limits)?.with_special.into()),
            Prompt::Tokens(tokens) => Ok(tokens.into()),
        });
        let tokens = tokens.collect::<Result<_, ApiError>>().map_err(|it| it.about("prompt"))?;
        settings.order(served, tokens, "prompt", limits)
    }

    fn whole(all: &Delta, _: &str) -> Value {
        json!({"text": all.content, "logprobs": all.tokens.as_deref().map(scores)})
    }

    fn chunk(part: &Delta, id: &str) -> Value {
        Self::whole(part, id)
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

fn scores(tokens: &[TokenOdds]) -> Value {
    let column = |cell: fn(&TokenOdds) -> Value| tokens.iter().map(cell).collect::<Value>();
    json!({
        "tokens": column(|token| token.chosen.text().into()),
        "token_logprobs": column(|token| token.chosen.logprob.into()),
        "top_logprobs": column(likeliest),
        "text_offset": column(|token| token.offset.into()),
    })
}

/// The chosen token is always among them. Of two that read alike, the likelier stands.
fn likeliest(token: &TokenOdds) -> Value {
    let mut scores = JsonObject::new();
    for scored in token.likeliest.iter().chain([&token.chosen]) {
        scores.entry(scored.text()).or_insert(scored.logprob.into());
    }
    scores.into()
}
