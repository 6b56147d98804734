//! One message of a task's conversation.

use super::TaskError;
use super::fields::Field;
use crate::text::llm::PrepareError;
use crate::text::prompt::{Entries, Json};

/// Templates tell an absent key from a null one: the outer `None` is absent, and the inner is null.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    pub role: Option<&'static str>,
    pub content: Option<Option<Content>>,
    pub tool_call_id: Option<Option<String>>,
    pub tool_calls: Option<Option<Vec<Entries>>>,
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
    pub(super) fn read(field: Field, ignored: &mut dyn FnMut(String)) -> Result<Self, TaskError> {
        let mut fields = field.fields()?;
        let message = Self {
            role: fields
                .optional("role", |role| role.one_of(&["system", "user", "assistant", "tool"]))?,
            content: fields.optional("content", |content| content.or_null(Content::read))?,
            tool_call_id: fields.optional("tool_call_id", |id| id.or_null(Field::string))?,
            tool_calls: fields
                .optional("tool_calls", |calls| calls.or_null(|calls| calls.list(Field::object)))?,
        };
        fields.finish(ignored)?;
        Ok(message)
    }

    /// Whether it holds an image that some versions of Python take and others call invalid.
    pub(super) fn has_surplus_padding(&self) -> bool {
        self.images().any(|base64| padding(base64) == Some(Padding::Surplus))
    }

    /// The message's images, as base64.
    pub(super) fn images(&self) -> impl Iterator<Item = &str> {
        let blocks = match &self.content {
            Some(Some(Content::Blocks(blocks))) => &blocks[..],
            _ => &[],
        };
        blocks.iter().filter_map(|block| match block {
            Block::Image { base64 } => Some(base64.as_str()),
            Block::Text(_) => None,
        })
    }

    pub(super) fn text_bytes(&self) -> usize {
        match &self.content {
            Some(Some(Content::Text(text))) => text.len(),
            Some(Some(Content::Blocks(blocks))) => {
                blocks.iter().flat_map(Block::text).map(str::len).sum()
            }
            _ => 0,
        }
    }

    /// The content as one string, with its blocks joined.
    pub(super) fn text(&self) -> Result<Option<String>, TaskError> {
        self.content.as_ref().and_then(Option::as_ref).map(Content::text).transpose()
    }

    /// The message as a tokenizer's template sees it.
    pub(super) fn for_template(&self) -> Result<Entries, TaskError> {
        Ok(self.entries(self.text()?.map_or(Json::Null, Json::String)))
    }

    /// The message as a processor's template sees it.
    pub(super) fn for_processor(&self) -> Entries {
        let list = |blocks: &[Block]| Json::List(blocks.iter().map(Block::for_processor).collect());
        self.entries(match self.content.as_ref().and_then(Option::as_ref) {
            None => Json::Null,
            Some(Content::Text(text)) => Json::String(text.clone()),
            Some(Content::Blocks(blocks)) => list(blocks),
        })
    }

    /// Keeps the schema's order of keys, which a template can print.
    fn entries(&self, content: Json) -> Entries {
        let string = |text: Option<String>| text.map_or(Json::Null, Json::String);
        let objects = |calls: &Option<Vec<_>>| calls.as_deref().map_or(Json::Null, Json::objects);
        let keys = [
            ("role", self.role.map(|role| Json::String(role.into()))),
            ("content", self.content.is_some().then_some(content)),
            ("tool_call_id", self.tool_call_id.clone().map(string)),
            ("tool_calls", self.tool_calls.as_ref().map(objects)),
        ];
        keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
    }
}

impl Content {
    fn read(field: Field) -> Result<Self, TaskError> {
        match field.value {
            Json::String(text) => Ok(Self::Text(text)),
            Json::List(_) => field.list(Block::read).map(Self::Blocks),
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
        let malformed =
            field.expected("of type text with a text, or image with a base64, and no more");
        let mut fields = field.fields()?;
        // pydantic tries a block as text first, then as an image.
        let is =
            |kind: Option<&mut Json>, name| kind.is_some_and(|kind| kind.as_str() == Some(name));
        if is(fields.find("type"), "text") && fields.has_only(["type", "text"]) {
            return fields.required("text")?.non_empty_string().map(Self::Text);
        }
        if !(is(fields.find("type"), "image") && fields.has_only(["type", "base64"])) {
            return Err(malformed);
        }
        let base64 = fields.required("base64")?;
        if base64.value.as_str().and_then(padding).is_none() {
            return Err(base64.expected("padded base64 with no spaces or prefix"));
        }
        Ok(Self::Image { base64: base64.non_empty_string()? })
    }

    fn text(&self) -> Result<&str, TaskError> {
        match self {
            Self::Text(text) => Ok(text),
            Self::Image { .. } => Err(PrepareError::TextOnly.into()),
        }
    }

    /// An image's data is left out: no template prints it, and it would use up their budget.
    fn for_processor(&self) -> Json {
        let (kind, key, value) = match self {
            Self::Text(text) => ("text", "text", text.as_str()),
            Self::Image { .. } => ("image", "base64", ""),
        };
        let entry = |(key, value): (&str, &str)| (key.into(), Json::String(value.into()));
        Json::Object([("type", kind), (key, value)].map(entry).into())
    }
}

#[derive(PartialEq)]
enum Padding {
    Exact,
    Surplus,
}

/// `None` if no version of Python takes the text for base64.
fn padding(text: &str) -> Option<Padding> {
    let digits = text.trim_end_matches('=');
    if !digits.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/')) {
        return None;
    }
    match (digits.len() % 4, text.len() - digits.len()) {
        (0, 0) | (2, 2) | (3, 1) => Some(Padding::Exact),
        // Python 3.10 takes up to two signs anywhere, and 3.11 any number after a whole group.
        (0, 1) | (0 | 3, 2) => Some(Padding::Surplus),
        (0, _) if !digits.is_empty() => Some(Padding::Surplus),
        _ => None,
    }
}
