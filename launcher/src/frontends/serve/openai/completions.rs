//! `/v1/completions`.

use serde_json::{Value, json};

use super::choices::{ChoiceFormat, ChoiceWriter};
use crate::frontends::serve::generation::{
    BlockEvent, BlockKind, GenerationParams, Input, MAX_TOP_LOGPROBS, Prompt, Reply, TokenLogprobs,
    Update,
};
use crate::frontends::serve::options::MAX_CHOICES;
use crate::frontends::serve::params::Params;
use crate::text::prompt::JsonObject;
use crate::web::http::ApiError;

/// OpenAI's default, which only this endpoint has.
const DEFAULT_MAX_TOKENS: usize = 16;

pub type Completions = ChoiceWriter<Text>;

pub struct Text;

impl ChoiceFormat for Text {
    const KIND: &str = "completion";
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";

    fn read(params: &mut Params, generation: &mut GenerationParams) -> Result<Input, ApiError> {
        generation.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
        generation.logprobs = params.count("logprobs", 0..=MAX_TOP_LOGPROBS)?;
        params.only("echo", json!(false))?;
        params.only("best_of", json!(1))?;
        params.only("suffix", json!(""))?;
        prompts(params).map(Input::Prompts)
    }

    fn whole(_: usize, reply: &Reply, _: &str) -> Value {
        let logprobs = reply.logprobs.as_deref().map(logprobs_json);
        json!({"text": reply.joined(&BlockKind::Text), "logprobs": logprobs})
    }

    fn chunk(update: &Update, _: &str) -> Value {
        let pieces = update.events.iter().filter_map(|event| match event {
            BlockEvent::Extended(_, text) => Some(text.as_str()),
            _ => None,
        });
        let logprobs = update.logprobs.as_deref().map(logprobs_json);
        json!({"text": pieces.collect::<String>(), "logprobs": logprobs})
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
