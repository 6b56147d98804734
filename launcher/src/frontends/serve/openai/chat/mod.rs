//! `/v1/chat/completions`.

pub(in crate::frontends::serve) mod messages;

use serde_json::{Value, json};

use super::choices::{ChoiceFormat, ChoiceWriter};
use crate::frontends::serve::generation::{
    BlockEvent, BlockKind, GenerationParams, Input, Logprob, MAX_TOP_LOGPROBS, Reply,
    TokenLogprobs, Update,
};
use crate::frontends::serve::params::Params;
use crate::web::http::ApiError;

pub type ChatCompletions = ChoiceWriter<Chat>;

pub struct Chat;

impl ChoiceFormat for Chat {
    const KIND: &str = "chat";
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn read(params: &mut Params, generation: &mut GenerationParams) -> Result<Input, ApiError> {
        generation.logprobs = read_logprobs(params)?;
        params.only("modalities", json!(["text"]))?;
        params.skip(&["store", "verbosity", "prediction", "reasoning_format"]);
        Ok(Input::Chat(messages::read(params)?, messages::NAMES))
    }

    fn whole(choice: usize, reply: &Reply, id: &str) -> Value {
        let calls = reply.blocks.iter().filter_map(|block| match &block.kind {
            BlockKind::Call { index, name } => {
                Some(call_json(id, choice, *index, name, &block.text))
            }
            _ => None,
        });
        let calls: Vec<_> = calls.collect();
        let content = reply.joined(&BlockKind::Text);
        let content = Some(content).filter(|text| !text.is_empty() || calls.is_empty());
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        let reasoning = reply.joined(&BlockKind::Reasoning);
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        json!({"message": message, "logprobs": logprobs_json(reply.logprobs.as_deref())})
    }

    fn chunk(update: &Update, id: &str) -> Value {
        let mut delta = if update.is_first { json!({"role": "assistant"}) } else { json!({}) };
        let mut calls: Vec<Value> = Vec::new();
        for event in &update.events {
            let (block, text) = match event {
                BlockEvent::Opened(block) => (block, None),
                BlockEvent::Extended(block, text) => (block, Some(text)),
                BlockEvent::Closed(_) => continue,
            };
            match (&update.reply.blocks[*block].kind, text) {
                (BlockKind::Reasoning, Some(text)) => append(&mut delta["reasoning_content"], text),
                (BlockKind::Text, Some(text)) => append(&mut delta["content"], text),
                (BlockKind::Call { index, name }, None) => {
                    let mut call = call_json(id, update.choice, *index, name, "");
                    call["index"] = json!(index);
                    calls.push(call);
                }
                // Clients join a call's pieces across chunks, but not within one.
                (BlockKind::Call { index, .. }, Some(text)) => match calls.last_mut() {
                    Some(call) => append(&mut call["function"]["arguments"], text),
                    None => calls.push(json!({"index": index, "function": {"arguments": text}})),
                },
                (_, None) => {}
            }
        }
        if !calls.is_empty() {
            delta["tool_calls"] = calls.into();
        }
        json!({"delta": delta, "logprobs": logprobs_json(update.logprobs.as_deref())})
    }
}

fn read_logprobs(params: &mut Params) -> Result<Option<usize>, ApiError> {
    match (params.flag("logprobs")?, params.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?) {
        (Some(true), alternatives) => Ok(alternatives.or(Some(0))),
        (_, None | Some(0)) => Ok(None),
        (_, Some(_)) => Err(params.invalid("top_logprobs", "needs logprobs to be true")),
    }
}

fn append(value: &mut Value, text: &str) {
    match value {
        Value::String(earlier) => earlier.push_str(text),
        _ => *value = text.into(),
    }
}

fn call_json(id: &str, choice: usize, index: usize, name: &str, arguments: &str) -> Value {
    json!({
        "id": format!("call_{id}_{choice}_{index}"),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    })
}

fn logprobs_json(tokens: Option<&[TokenLogprobs]>) -> Value {
    let token_json =
        |it: &Logprob| json!({"token": it.text(), "logprob": it.logprob, "bytes": it.bytes});
    let Some(tokens) = tokens else { return Value::Null };
    let content = tokens.iter().map(|token| {
        let mut value = token_json(&token.chosen);
        value["top_logprobs"] = token.top.iter().map(token_json).collect();
        value
    });
    json!({"content": content.collect::<Value>(), "refusal": null})
}
