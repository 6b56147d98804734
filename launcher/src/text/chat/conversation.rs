//! What a client says and asks for, in no API's terms and no template's.

use serde_json::{Value, json};

use crate::text::prompt::{Entries, JsonObject};
use crate::text::vision_input::ImageFile;
use crate::util::surrogates;

#[derive(Clone, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// Whether the reply continues the last message, which is then the assistant's.
    pub continues_last_message: bool,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// Whether the reply ends with its first tool call.
    pub is_single_call: bool,
    pub response_format: ResponseFormat,
    /// `None` leaves it to the template.
    pub reasoning_effort: Option<ReasoningEffort>,
    /// Variables for the chat template, which outrank what `reasoning_effort` sets.
    pub template_arguments: Entries,
}

#[derive(Clone)]
pub struct Message {
    pub role: Role,
    pub content: Vec<Part>,
    /// The speaker's name, or a tool's.
    pub name: Option<String>,
    pub reasoning: Option<String>,
    pub calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub call_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone)]
pub enum Part {
    Text(String),
    Image(ImageFile),
}

/// A call in the history.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub id: Option<String>,
    pub name: String,
    /// An object, unless the model made a mistake. Text that is not JSON stays a string.
    pub arguments: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    /// OpenAI's function object, which is what templates show: a `name`, and perhaps a
    /// `description` and the JSON Schema of the `parameters`.
    pub function: JsonObject,
    /// Whether the arguments must follow the schema.
    pub is_strict: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ResponseFormat {
    #[default]
    Text,
    /// Any JSON object.
    Json,
    Schema(Value),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ReasoningEffort {
    None,
    Minimal,
    Low,
    Medium,
    #[serde(alias = "xhigh", alias = "max")]
    High,
}

impl Conversation {
    /// For a model that reads only text. An agent cannot take a tool's result out of its history,
    /// so refusing it would end the session.
    pub fn omit_images_from_tools(&mut self) {
        for message in self.messages.iter_mut().filter(|message| message.role == Role::Tool) {
            let parts = std::mem::take(&mut message.content).into_iter();
            message.extend(parts.map(|part| match part {
                Part::Image(_) => Part::Text("[An image, which you cannot see.]".into()),
                text => text,
            }));
        }
    }
}

impl Message {
    pub fn new(role: Role, parts: impl IntoIterator<Item = Part>) -> Self {
        let (content, name, reasoning, calls, call_id) = Default::default();
        let mut message = Self { role, content, name, reasoning, calls, call_id };
        message.extend(parts);
        message
    }

    pub fn text(role: Role, text: impl Into<String>) -> Self {
        Self::new(role, [Part::Text(text.into())])
    }

    /// A tool's answer to a call.
    pub fn result(call_id: Option<String>, parts: impl IntoIterator<Item = Part>) -> Self {
        Self { call_id, ..Self::new(Role::Tool, parts) }
    }

    pub fn add_reasoning(&mut self, text: String) {
        match &mut self.reasoning {
            Some(earlier) => earlier.extend(["\n\n", &text]),
            None => self.reasoning = Some(text),
        }
    }

    /// Adjacent text parts are joined by line breaks.
    pub fn extend(&mut self, parts: impl IntoIterator<Item = Part>) {
        for part in parts {
            match (self.content.last_mut(), part) {
                (Some(Part::Text(lines)), Part::Text(line)) => lines.extend(["\n", &line]),
                (_, part) => self.content.push(part),
            }
        }
    }
}

impl Part {
    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Image(_) => None,
        }
    }
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

impl ToolCall {
    /// Arguments may come as JSON text, as an object, or not at all.
    pub fn parse_arguments(sent: Option<Value>) -> Value {
        match sent {
            Some(Value::String(text)) if text.trim().is_empty() => json!({}),
            Some(Value::String(text)) => {
                serde_json::from_str(&surrogates::replace_lone(&text)).unwrap_or(text.into())
            }
            other => other.unwrap_or(json!({})),
        }
    }
}

impl Tool {
    /// Templates print a missing description or schema badly, or fail on it.
    pub fn new(name: String, description: Option<String>, parameters: Option<Value>) -> Self {
        let parameters = parameters.unwrap_or_else(|| json!({"type": "object", "properties": {}}));
        let function = JsonObject::from_iter([
            ("name".into(), name.into()),
            ("description".into(), description.unwrap_or_default().into()),
            ("parameters".into(), parameters),
        ]);
        Self { function, is_strict: false }
    }

    pub fn name(&self) -> &str {
        self.function.get("name").and_then(Value::as_str).unwrap_or_default()
    }

    pub fn parameters(&self) -> Option<&Value> {
        self.function.get("parameters").filter(|schema| !schema.is_null())
    }
}
