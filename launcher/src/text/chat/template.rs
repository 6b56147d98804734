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
    pub shape: MessageShape,
}

/// What templates differ in, of how they want a message.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct MessageShape {
    pub reasoning: ReasoningField,
    /// Whether content without images must be a string, even for a processor's template.
    pub joins_text: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum ReasoningField {
    #[default]
    ReasoningContent,
    /// gpt-oss's key.
    Thinking,
    /// Mistral's part of the content.
    ThinkingPart,
}

impl<'a> Template<'a> {
    pub fn of(encoder: ChatEncoder<'a>) -> Option<Self> {
        // The time of day would make every prompt differ, and so defeat the prefix cache.
        let now = chrono::Local::now().date_naive().and_time(NaiveTime::MIN);
        Some(Self { encoder, templates: encoder.templates()?, now, shape: MessageShape::default() })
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
        let reasoning_key = match self.shape.reasoning {
            ReasoningField::Thinking => "thinking",
            _ => "reasoning_content",
        };
        let (content, reasoning) = match (self.content(content), reasoning) {
            (content, Some(text)) if self.shape.reasoning == ReasoningField::ThinkingPart => {
                let mut parts = vec![json!({"type": "thinking", "thinking": text})];
                match content {
                    Value::Array(rest) => parts.extend(rest),
                    text => parts.push(json!({"type": "text", "text": text})),
                }
                (parts.into(), &None)
            }
            other => other,
        };
        // Templates search and join the content even beside tool calls.
        let mut message = json!({"role": role.name(), "content": content});
        let texts = [("name", name), ("tool_call_id", call_id), (reasoning_key, reasoning)];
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

    fn content(self, parts: &[Part]) -> Value {
        let texts = parts.iter().map(Part::as_text).collect::<Option<String>>();
        if let Some(text) = texts.filter(|_| self.shape.joins_text) {
            return text.into();
        }
        let part = |part: &Part| {
            part.as_text().map_or(ContentPart::Image, |text| ContentPart::Text(text.into()))
        };
        self.encoder.content(parts.iter().map(part).collect())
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
