//! Gives messages and tools to a model's chat template, in the shape that templates expect.

use chrono::{NaiveDateTime, NaiveTime};
use serde_json::{Value, json};

use super::{Message, Part, Tool, ToolCall};
use crate::text::llm::{ChatEncoder, ContentPart};
use crate::text::prompt::{ChatError, ChatTemplates, Entries, Json, TemplateInput};

#[derive(Clone, Copy)]
pub(super) struct Template<'a> {
    pub encoder: ChatEncoder<'a>,
    pub templates: &'a ChatTemplates,
    pub now: NaiveDateTime,
}

impl<'a> Template<'a> {
    pub fn of(encoder: ChatEncoder<'a>) -> Option<Self> {
        // The time of day would make every prompt differ, and so defeat the prefix cache.
        let now = chrono::Local::now().date_naive().and_time(NaiveTime::MIN);
        Some(Self { encoder, templates: encoder.templates()?, now })
    }

    pub fn render(
        self,
        messages: &[Message],
        tools: &[Tool],
        arguments: &[(String, Json)],
    ) -> Result<String, ChatError> {
        let tool = |tool: &Tool| entries(json!({"type": "function", "function": tool.function}));
        let tools: Vec<_> = tools.iter().map(tool).collect();
        self.templates.render(&TemplateInput {
            tool_choice: None,
            messages: &messages.iter().map(|it| self.message(it)).collect::<Vec<_>>(),
            tools: Some(&tools[..]).filter(|tools| !tools.is_empty()),
            arguments,
            now: self.now,
        })
    }

    fn message(
        self,
        Message { role, content, name, reasoning, calls, call_id }: &Message,
    ) -> Entries {
        let parts = content.iter().map(|part| match part {
            Part::Text(text) => ContentPart::Text(text.clone()),
            Part::Image(_) => ContentPart::Image,
        });
        // Templates search and join the content even beside tool calls.
        let content = self.encoder.content(parts.collect());
        let mut message = json!({"role": role.name(), "content": content});
        let texts = [("name", name), ("tool_call_id", call_id), ("reasoning_content", reasoning)];
        for (key, text) in texts {
            if let Some(text) = text {
                message[key] = text.as_str().into();
            }
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.iter().map(call).collect();
        }
        entries(message)
    }
}

fn call(ToolCall { id, name, arguments }: &ToolCall) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn entries(object: Value) -> Entries {
    match object.into() {
        Json::Object(entries) => entries,
        _ => Entries::new(),
    }
}
