//! `/v1/messages`.

use serde_json::{Value, json};

use super::request;
use crate::frontends::serve::generation::{
    BlockEvent, BlockKind, Endpoint, EventStream, GenerationParams, Input, Metadata, Reply, Update,
    Usage,
};
use crate::frontends::serve::params::Params;
use crate::text::chat::ReasoningEffort;
use crate::text::reply::FinishReason;
use crate::web::http::ApiError;

/// Clients drop thinking that has none from their history. We never check it.
const SIGNATURE: &str = "unsigned";

pub struct Messages;

impl Endpoint for Messages {
    const KIND: &str = "message";

    fn read(params: &mut Params) -> Result<(Self, Input, GenerationParams), ApiError> {
        let conversation = request::read(params)?;
        let mut generation = GenerationParams::read(params, &["max_tokens"], "stop_sequences")?;
        generation.hides_reasoning = conversation.reasoning_effort == Some(ReasoningEffort::None);
        Ok((Self, Input::Chat(conversation, request::NAMES), generation))
    }

    fn whole(&self, metadata: &Metadata, replies: &[Reply], usage: Usage) -> Value {
        let blocks = replies[0].blocks.iter().map(|it| block(metadata, &it.kind, Some(&it.text)));
        message(metadata, blocks.collect(), Some(&replies[0]), usage)
    }

    /// How much of the prompt is cached is not known yet, so `message_delta` corrects the usage.
    fn stream_start(&mut self, metadata: &Metadata, stream: &mut EventStream) {
        let usage = Usage { prompt_tokens: metadata.prompt_tokens, ..Usage::default() };
        let message = message(metadata, Vec::new(), None, usage);
        stream.typed(&json!({"type": "message_start", "message": message}));
    }

    fn stream_update(&mut self, metadata: &Metadata, update: Update, stream: &mut EventStream) {
        for event in update.events {
            let index = event.block();
            let kind = &update.reply.blocks[index].kind;
            let delta = |kind, key: &str, text: &str| {
                let delta = json!({"type": kind, key: text});
                json!({"type": "content_block_delta", "index": index, "delta": delta})
            };
            stream.typed(&match (&event, kind) {
                (BlockEvent::Opened(_), _) => {
                    let block = block(metadata, kind, None);
                    json!({"type": "content_block_start", "index": index, "content_block": block})
                }
                (BlockEvent::Extended(_, text), BlockKind::Text) => {
                    delta("text_delta", "text", text)
                }
                (BlockEvent::Extended(_, text), BlockKind::Reasoning) => {
                    delta("thinking_delta", "thinking", text)
                }
                (BlockEvent::Extended(_, text), BlockKind::Call { .. }) => {
                    delta("input_json_delta", "partial_json", text)
                }
                (BlockEvent::Closed(_), BlockKind::Reasoning) => {
                    delta("signature_delta", "signature", SIGNATURE)
                }
                (BlockEvent::Closed(_), _) => block_stop(index),
            });
            if let (BlockEvent::Closed(_), BlockKind::Reasoning) = (event, kind) {
                stream.typed(&block_stop(index));
            }
        }
    }

    fn stream_end(
        &mut self,
        metadata: &Metadata,
        replies: &[Reply],
        outcome: Result<Usage, ApiError>,
        stream: &mut EventStream,
    ) {
        let message = match outcome {
            Ok(usage) => message(metadata, Vec::new(), Some(&replies[0]), usage),
            Err(error) => return stream.typed(&error.anthropic_body()),
        };
        let delta = json!({"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]});
        stream.typed(&json!({"type": "message_delta", "delta": delta, "usage": message["usage"]}));
        stream.typed(&json!({"type": "message_stop"}));
    }

    fn stream_keep_alive(&mut self, _: &Metadata, stream: &mut EventStream) {
        stream.typed(&json!({"type": "ping"}));
    }
}

fn block_stop(index: usize) -> Value {
    json!({"type": "content_block_stop", "index": index})
}

/// With no `text`, the block as a stream opens it.
fn block(metadata: &Metadata, kind: &BlockKind, text: Option<&str>) -> Value {
    let (signature, text) = (text.map_or("", |_| SIGNATURE), text.unwrap_or_default());
    match kind {
        BlockKind::Text => json!({"type": "text", "text": text}),
        BlockKind::Reasoning => {
            json!({"type": "thinking", "thinking": text, "signature": signature})
        }
        BlockKind::Call { index, name } => json!({
            "type": "tool_use",
            "id": format!("toolu_{}_{index}", metadata.id),
            "name": name,
            "input": match text {
                "" => json!({}),
                // Only a number beyond a float fails, and {} could pass for a call with defaults.
                _ => serde_json::from_str(text).unwrap_or(json!({"invalid_arguments": text})),
            },
        }),
    }
}

fn has_broken_call(reply: &Reply) -> bool {
    reply.blocks.iter().any(|block| block.is_broken)
}

fn message(metadata: &Metadata, content: Vec<Value>, reply: Option<&Reply>, usage: Usage) -> Value {
    let (stop_reason, stop_sequence) = match reply.and_then(|reply| reply.finish_reason.as_ref()) {
        None => (None, None),
        Some(FinishReason::Eos) => (Some("end_turn"), None),
        Some(FinishReason::StopString(string)) => (Some("stop_sequence"), Some(string)),
        // Anthropic's client would mend the streamed JSON, and run the tool with what there is.
        Some(FinishReason::ToolCalls) if reply.is_some_and(has_broken_call) => {
            (Some("end_turn"), None)
        }
        Some(FinishReason::ToolCalls) => (Some("tool_use"), None),
        Some(FinishReason::Length) => (Some("max_tokens"), None),
    };
    json!({
        "id": format!("msg_{}", metadata.id),
        "type": "message",
        "role": "assistant",
        "model": metadata.model,
        "system_fingerprint": metadata.fingerprint,
        "content": content,
        "stop_reason": stop_reason,
        "stop_sequence": stop_sequence,
        "usage": {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        },
    })
}
