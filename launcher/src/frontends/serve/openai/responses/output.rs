//! The response object, with an item for each block of the reply.

use serde_json::{Value, json};

use super::Responses;
use super::tools::{INPUT, Origin, ToolKind};
use crate::frontends::serve::generation::{BlockKind, Metadata, Reply, Usage};
use crate::text::reply::FinishReason;
use crate::web::http::ApiError;

const REASONING_PREFIX: &str = "rs";

/// What a block is in this API.
pub enum ItemKind {
    Message,
    Reasoning,
    Summary,
    Call(Origin),
}

pub struct Item<'a> {
    pub kind: ItemKind,
    /// The same in every event and in the final response.
    pub id: String,
    call_id: String,
    pub text: &'a str,
    is_incomplete: bool,
}

impl Responses {
    pub(super) fn item<'a>(&self, metadata: &Metadata, reply: &'a Reply, index: usize) -> Item<'a> {
        let block = &reply.blocks[index];
        let kind = match &block.kind {
            BlockKind::Text => ItemKind::Message,
            BlockKind::Reasoning if self.reasoning_is_summary => ItemKind::Summary,
            BlockKind::Reasoning => ItemKind::Reasoning,
            BlockKind::Call { name, .. } => ItemKind::Call(self.tools.origin(name)),
        };
        let prefix = match kind {
            ItemKind::Message => "msg",
            ItemKind::Reasoning | ItemKind::Summary => REASONING_PREFIX,
            ItemKind::Call(_) => "fc",
        };
        Item {
            kind,
            id: format!("{prefix}_{}_{index}", metadata.id),
            call_id: format!("call_{}_{index}", metadata.id),
            text: &block.text,
            is_incomplete: block.is_broken
                || (is_cut_off(reply) && index + 1 == reply.blocks.len()),
        }
    }

    pub(super) fn response(&self, metadata: &Metadata, status: &str) -> Value {
        let mut response = json!({
            "id": format!("resp_{}", metadata.id),
            "object": "response",
            "created_at": metadata.created,
            "status": status,
            "model": metadata.model,
            "system_fingerprint": metadata.fingerprint,
            "output": [],
            "usage": null,
            "error": null,
            "incomplete_details": null,
            "store": false,
        });
        self.echo.iter().for_each(|(name, value)| response[name] = value.clone());
        response
    }

    pub(super) fn finished_response(
        &self,
        metadata: &Metadata,
        reply: &Reply,
        usage: Usage,
    ) -> Value {
        let mut response = self.response(metadata, "completed");
        if is_cut_off(reply) {
            response["status"] = "incomplete".into();
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        let items = (0..reply.blocks.len()).map(|index| self.item(metadata, reply, index));
        response["output"] = items.map(|item| item.finished()).collect();
        response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        });
        response
    }

    pub(super) fn failed_response(&self, metadata: &Metadata, error: &ApiError) -> Value {
        // Clients retry the first, and give up on the second.
        let may_retry = error.status.is_server_error() && !error.is_final;
        let code = if may_retry { "server_error" } else { "invalid_prompt" };
        let mut response = self.response(metadata, "failed");
        response["error"] = json!({"code": code, "message": error.message});
        response
    }
}

pub fn is_reasoning_id(id: &Value) -> bool {
    id.as_str().is_some_and(|id| id.starts_with(REASONING_PREFIX))
}

fn is_cut_off(reply: &Reply) -> bool {
    reply.finish_reason == Some(FinishReason::Length)
}

impl Item<'_> {
    /// The item before any of its text.
    pub fn started(&self) -> Value {
        self.json("in_progress", None)
    }

    pub fn finished(&self) -> Value {
        self.json(if self.is_incomplete { "incomplete" } else { "completed" }, Some(self.text))
    }

    /// The one part of a message or of reasoning.
    pub fn part(&self, text: &str) -> Value {
        match self.kind {
            ItemKind::Reasoning => json!({"type": "reasoning_text", "text": text}),
            ItemKind::Summary => json!({"type": "summary_text", "text": text}),
            _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
        }
    }

    fn json(&self, status: &str, text: Option<&str>) -> Value {
        let parts = || text.iter().map(|text| self.part(text)).collect::<Value>();
        let mut item = match &self.kind {
            ItemKind::Message => {
                json!({"type": "message", "role": "assistant", "content": parts()})
            }
            ItemKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": parts()}),
            ItemKind::Summary => json!({"type": "reasoning", "summary": parts()}),
            ItemKind::Call(origin) => self.call_json(origin, text.unwrap_or_default()),
        };
        item["id"] = self.id.as_str().into();
        item["status"] = status.into();
        item
    }

    fn call_json(&self, origin: &Origin, arguments: &str) -> Value {
        let (name, parsed) =
            (&origin.name, || serde_json::from_str(arguments).unwrap_or(json!({})));
        let mut call = match origin.kind {
            ToolKind::Function => {
                json!({"type": "function_call", "name": name, "arguments": arguments})
            }
            ToolKind::Custom => {
                // The tool itself is the one to say what is wrong with any other arguments.
                let parsed = parsed();
                let input = parsed[INPUT].as_str().unwrap_or(arguments);
                json!({"type": "custom_tool_call", "name": name, "input": input})
            }
            ToolKind::Search => {
                json!({"type": "tool_search_call", "execution": "client", "arguments": parsed()})
            }
        };
        call["call_id"] = self.call_id.as_str().into();
        if let Some(namespace) = &origin.namespace {
            call["namespace"] = namespace.as_str().into();
        }
        call
    }
}
