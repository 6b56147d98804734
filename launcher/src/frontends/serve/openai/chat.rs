//! `/v1/chat/completions`.

use serde_json::{Value, json};

use super::choice::{Delta, Logprob};
use super::messages;
use super::request::{self, CommonParams, GenerationRequest, MAX_TOP_LOGPROBS};
use super::response::Endpoint;
use super::tool_format::supports_tool_calls;
use crate::frontends::serve::catalog::Catalog;
use crate::frontends::serve::options::Limits;
use crate::frontends::serve::params::Params;
use crate::text::prompt::Conversation;
use crate::text::reply::ReplyParser;
use crate::web::http::ApiError;

pub struct Chat;

impl Endpoint for Chat {
    const KIND: &str = "chat";
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn read(
        mut params: Params,
        catalog: &Catalog,
        limits: &Limits,
    ) -> Result<GenerationRequest, ApiError> {
        let served = catalog.find(params.optional::<String>("model", "a string")?.as_deref())?;
        let mut common = CommonParams::read(&mut params, limits)?;
        let max_completion_tokens =
            params.count("max_completion_tokens", 1..=limits.max_output_tokens)?;
        common.max_tokens = max_completion_tokens.into_iter().chain(common.max_tokens).min();
        common.logprobs = read_logprobs(&mut params)?;
        let encoder = served.llm.chat_encoder().map_err(ApiError::internal)?;
        let (messages, files) = messages::read(&mut params, encoder)?;
        if let Some(tower) = served.llm.missing_tower.as_ref().filter(|_| !files.is_empty()) {
            return Err(ApiError::invalid("messages", format!("hold an image, but {tower}")));
        }
        let tools = messages::tools(&mut params)?;
        let arguments = messages::template_arguments(&mut params)?;
        let stops_after_first_call = params.flag("parallel_tool_calls")? == Some(false);
        params.only("response_format", json!({"type": "text"}))?;
        params.only("modalities", json!(["text"]))?;
        params.only("service_tier", json!("auto"))?;
        params.only("store", json!(false))?;
        params.finish()?;

        let templates = encoder.templates().ok_or_else(|| {
            ApiError::invalid("model", "has no chat template; use /v1/completions")
        })?;
        let tool_entries: Vec<_> = tools.iter().cloned().map(messages::entries).collect();
        let text = templates.render(&Conversation {
            tool_choice: None,
            messages: &messages,
            tools: Some(&tool_entries[..]).filter(|tools| !tools.is_empty()),
            arguments: &arguments,
            now: chrono::Local::now().naive_local(),
        });
        let text = text.map_err(|error| {
            ApiError::invalid("messages", format!("cannot be rendered: {error}"))
        })?;
        if !tools.is_empty() && !supports_tool_calls(templates) {
            let why = "are not supported for this model, whose template has neither the Hermes \
                       nor the Qwen format";
            return Err(ApiError::unsupported("tools", why));
        }
        let prompt = request::encode_chat(encoder, &text, files, &served, limits);
        let prompt = prompt.map_err(|error| error.about("messages"))?;
        let request = common.into_request(served, vec![prompt], "messages", limits)?;
        Ok(GenerationRequest {
            parser: Some(ReplyParser::new(&text, &tools)),
            stops_after_first_call,
            ..request
        })
    }

    fn choice_json(choice: &Delta, id: &str) -> Value {
        let content =
            Some(&choice.content).filter(|text| !text.is_empty() || choice.calls.is_empty());
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        add_reasoning_and_calls(&mut message, choice, id, false);
        json!({"message": message, "logprobs": logprobs_json(choice)})
    }

    fn delta_json(delta: &Delta, id: &str) -> Value {
        let mut message = json!({});
        if delta.is_first {
            message["role"] = "assistant".into();
        }
        if !delta.content.is_empty() {
            message["content"] = delta.content.as_str().into();
        }
        add_reasoning_and_calls(&mut message, delta, id, true);
        json!({"delta": message, "logprobs": logprobs_json(delta)})
    }
}

fn read_logprobs(params: &mut Params) -> Result<Option<usize>, ApiError> {
    match (params.flag("logprobs")?, params.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?) {
        (Some(true), alternatives) => Ok(alternatives.or(Some(0))),
        (_, None | Some(0)) => Ok(None),
        (_, Some(_)) => Err(params.invalid("top_logprobs", "needs logprobs to be true")),
    }
}

fn add_reasoning_and_calls(message: &mut Value, delta: &Delta, id: &str, is_chunk: bool) {
    if !delta.reasoning.is_empty() {
        message["reasoning_content"] = delta.reasoning.as_str().into();
    }
    let calls = delta.calls.iter().map(|call| {
        let mut value = json!({
            "id": format!("call_{id}_{}_{}", delta.index, call.index),
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        });
        if is_chunk {
            value["index"] = call.index.into();
        }
        value
    });
    if !delta.calls.is_empty() {
        message["tool_calls"] = calls.collect();
    }
}

fn logprobs_json(delta: &Delta) -> Value {
    let token_json =
        |it: &Logprob| json!({"token": it.text(), "logprob": it.logprob, "bytes": it.bytes});
    let Some(tokens) = &delta.tokens else { return Value::Null };
    let content = tokens.iter().map(|token| {
        let mut value = token_json(&token.chosen);
        value["top_logprobs"] = token.top.iter().map(token_json).collect();
        value
    });
    json!({"content": content.collect::<Value>(), "refusal": null})
}
