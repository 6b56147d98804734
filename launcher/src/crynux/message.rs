//! One message of a task's conversation.

use serde_json::Value;

use super::TaskError;
use super::fields::Field;
use crate::prompt::JsonObject;

/// Templates tell an absent key from a null one: the outer `None` is absent, and the inner is null.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    pub role: Option<&'static str>,
    pub content: Option<Option<Content>>,
    pub tool_call_id: Option<Option<String>>,
    pub tool_calls: Option<Option<Vec<JsonObject>>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Text(String),
    Blocks(Vec<Block>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Block {
    Text(String),
    Image { base64: String },
}

impl Message {
    pub(super) fn read(field: Field) -> Result<Self, TaskError> {
        let mut fields = field.fields()?;
        Ok(Self {
            role: fields
                .optional("role", |role| role.one_of(&["system", "user", "assistant", "tool"]))?,
            content: fields.optional("content", |content| content.or_null(Content::read))?,
            tool_call_id: fields.optional("tool_call_id", |id| id.or_null(Field::string))?,
            tool_calls: fields
                .optional("tool_calls", |calls| calls.or_null(|calls| calls.list(Field::object)))?,
        })
    }

    /// The content as one string, with its blocks joined.
    pub(super) fn text(&self) -> Result<Option<String>, TaskError> {
        self.content.as_ref().and_then(Option::as_ref).map(Content::text).transpose()
    }

    /// The message as a template sees it. The order of the keys can reach the prompt.
    pub(super) fn for_template(&self) -> Result<JsonObject, TaskError> {
        let text = self.text()?;
        let keys = [
            ("role", self.role.map(Value::from)),
            ("content", self.content.is_some().then(|| text.into())),
            ("tool_call_id", self.tool_call_id.clone().map(Value::from)),
            ("tool_calls", self.tool_calls.clone().map(Value::from)),
        ];
        Ok(keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect())
    }
}

impl Content {
    fn read(field: Field) -> Result<Self, TaskError> {
        match field.value {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(_) => field.list(Block::read).map(Self::Blocks),
            _ => Err(field.expected("a string, a list of blocks or null")),
        }
    }

    fn text(&self) -> Result<String, TaskError> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::Blocks(blocks) => blocks.iter().map(Block::text).collect(),
        }
    }
}

impl Block {
    fn read(field: Field) -> Result<Self, TaskError> {
        if field.value.as_object().is_some_and(|keys| keys.len() > 2) {
            return Err(field.expected("a type with its text or base64, and nothing else"));
        }
        let mut fields = field.fields()?;
        if fields.required("type")?.one_of(&["text", "image"])? == "text" {
            return fields.required("text")?.non_empty_string().map(Self::Text);
        }
        let base64 = fields.required("base64")?;
        if base64.value.as_str().is_some_and(is_surely_not_base64) {
            return Err(base64.expected("padded base64 with no spaces or prefix"));
        }
        Ok(Self::Image { base64: base64.non_empty_string()? })
    }

    fn text(&self) -> Result<&str, TaskError> {
        match self {
            Self::Text(text) => Ok(text),
            Self::Image { .. } => Err(TaskError::unsupported("an image in messages")),
        }
    }
}

/// Surplus padding passes, since Python's verdict on it depends on its version.
fn is_surely_not_base64(text: &str) -> bool {
    let digits = text.trim_end_matches('=');
    let is_digit = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/');
    !digits.bytes().all(is_digit) || text.len() < digits.len().next_multiple_of(4)
}
