//! `/v1/chat/completions`.

use serde_json::{Value, json};

use super::choice::{Delta, Scored};
use super::messages;
use super::request::{self, MAX_ALTERNATIVES, Order, Settings};
use super::response::Dialect;
use super::tool_format::teaches_calls;
use crate::frontends::serve::catalog::Catalog;
use crate::frontends::serve::options::Limits;
use crate::frontends::serve::params::Params;
use crate::text::prompt::Conversation;
use crate::text::reply::ReplyParser;
use crate::web::http::ApiError;

pub struct Chat;

impl Dialect for Chat {
    const KIND: &str = "chat";
    const ID_PREFIX: &str = "chatcmpl";
    const WHOLE: &str = "chat.completion";
    const CHUNK: &str = "chat.completion.chunk";

    fn read(mut params: Params, catalog: &Catalog, limits: &Limits) -> Result<Order, ApiError> {
        let served = catalog.find(params.optional::<String>("model", "a string")?.as_deref())?;
        let mut settings = Settings::read(&mut params, limits)?;
        let most = params.count("max_completion_tokens", 1..=limits.max_output_tokens)?;
        settings.max_tokens = most.into_iter().chain(settings.max_tokens).min();
        settings.logprobs = logprobs(&mut params)?;
        let encoder = served.llm.chat_encoder().map_err(ApiError::internal)?;
        let (messages, files) = messages::messages(&mut params, encoder)?;
        if let Some(tower) = served.llm.absent_tower.as_ref().filter(|_| !files.is_empty()) {
            return Err(ApiError::invalid("messages", format!("hold an image, but {tower}")));
        }
        let tools = messages::tools(&mut params)?;
        let arguments = messages::template_arguments(&mut params)?;
        let is_one_call = params.flag("parallel_tool_calls")? == Some(false);
        params.only("response_format", json!({"type": "text"}))?;
        params.only("modalities", json!(["text"]))?;
        params.only("service_tier", json!("auto"))?;
        params.only("store", json!(false))?;
        params.finish()?;

        let templates = encoder.templates().ok_or_else(|| {
            ApiError::invalid("model", "has no chat template; use /v1/completions")
        })?;
        let offered: Vec<_> = tools.iter().cloned().map(messages::entries).collect();
        let text = templates.render(&Conversation {
            messages: &messages,
            tools: Some(&offered[..]).filter(|tools| !tools.is_empty()),
            arguments: &arguments,
            now: chrono::Local::now().naive_local(),
        });
        let text = text.map_err(|error| {
            ApiError::invalid("messages", format!("cannot be rendered: {error}"))
        })?;
        if !tools.is_empty() && !teaches_calls(templates) {
            let why = "are not supported for this model, whose template has neither the Hermes \
                       nor the Qwen format";
            return Err(ApiError::unsupported("tools", why));
        }
        let prompt = request::encode_chat(encoder, &text, files, &served, limits);
        let prompt = prompt.map_err(|error| error.about("messages"))?;
        let order = settings.order(served, vec![prompt], "messages", limits)?;
        Ok(Order { parser: Some(ReplyParser::new(&text, &tools)), is_one_call, ..order })
    }

    fn whole(all: &Delta, id: &str) -> Value {
        let content = Some(&all.content).filter(|text| !text.is_empty() || all.calls.is_empty());
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        add_extras(&mut message, all, id, false);
        json!({"message": message, "logprobs": scores(all)})
    }

    fn chunk(part: &Delta, id: &str) -> Value {
        let mut delta = json!({});
        if part.is_first {
            delta["role"] = "assistant".into();
        }
        if !part.content.is_empty() {
            delta["content"] = part.content.as_str().into();
        }
        add_extras(&mut delta, part, id, true);
        json!({"delta": delta, "logprobs": scores(part)})
    }
}

fn logprobs(params: &mut Params) -> Result<Option<usize>, ApiError> {
    match (params.flag("logprobs")?, params.count("top_logprobs", 0..=MAX_ALTERNATIVES)?) {
        (Some(true), alternatives) => Ok(alternatives.or(Some(0))),
        (_, None | Some(0)) => Ok(None),
        (_, Some(_)) => Err(params.invalid("top_logprobs", "needs logprobs to be true")),
    }
}

fn add_extras(message: &mut Value, delta: &Delta, id: &str, is_chunk: bool) {
    if !delta.reasoning.is_empty() {
        message["reasoning_content"] = delta.reasoning.as_str().into();
    }
    let calls = delta.calls.iter().map(|call| {
        let mut written = json!({
            "id": format!("call_{id}_{}_{}", delta.index, call.index),
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        });
        if is_chunk {
            written["index"] = call.index.into();
        }
        written
    });
    if !delta.calls.is_empty() {
        message["tool_calls"] = calls.collect();
    }
}

fn scores(delta: &Delta) -> Value {
    let spell = |scored: &Scored| json!({"token": scored.text(), "logprob": scored.logprob, "bytes": scored.bytes});
    let Some(tokens) = &delta.tokens else { return Value::Null };
    let content = tokens.iter().map(|token| {
        let mut written = spell(&token.chosen);
        written["top_logprobs"] = token.likeliest.iter().map(spell).collect();
        written
    });
    json!({"content": content.collect::<Value>(), "refusal": null})
}
