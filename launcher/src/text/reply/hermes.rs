//! Parses `{"name": …, "arguments": {…}}`, the tool call format of Hermes, Qwen2.5 and Qwen3.

use std::collections::HashSet;

use serde::de::IgnoredAny;
use serde_json::{Deserializer, Map, Value};

use super::StopReason;
use super::lexer::{Lexeme, Tag};
use super::tool_call::{ParseOutcome, ToolCall, find_tool};

#[derive(Clone, Copy, Debug, PartialEq)]
enum JsonState {
    Structure,
    String,
    Escape,
    /// After an object of this length.
    After(usize),
}

/// Scans the text after a `{` just closely enough to find where its object ends.
#[derive(Clone, Debug)]
pub(super) struct HermesReader {
    /// Whether `<tool_call>` came first. If not, the object is a call only with `</tool_call>` and
    /// a known tool's name.
    is_wrapped: bool,
    /// Whether the first key is still to be checked, so that other JSON in a reply is released
    /// early.
    needs_key: bool,
    state: JsonState,
    depth: usize,
}

impl HermesReader {
    pub fn new(is_wrapped: bool) -> Self {
        Self { is_wrapped, needs_key: !is_wrapped, state: JsonState::Structure, depth: 1 }
    }

    pub fn is_in_value(&self) -> bool {
        matches!(self.state, JsonState::String | JsonState::Escape)
    }

    /// `text` is everything read so far. It ends with `lexeme`, which begins at `start`.
    pub fn read(
        &mut self,
        lexeme: &Lexeme,
        text: &str,
        start: usize,
        tools: &[Value],
    ) -> Option<ParseOutcome> {
        match self.state {
            JsonState::Structure | JsonState::After(_) if lexeme.is_space() => None,
            JsonState::Structure if lexeme.tag().is_some() => Some(ParseOutcome::text(start)),
            JsonState::After(end) => {
                let is_call = match *lexeme {
                    Lexeme::Tag(Tag::ToolCallEnd, _) => true,
                    Lexeme::Tag(..) | Lexeme::Char('{') => self.is_wrapped,
                    // The object may have been closed too early, or a tag cut off.
                    Lexeme::Char(',' | ':' | '"' | '}' | ']' | '<') => false,
                    Lexeme::Char(_) => self.is_wrapped && text[end..start].contains('\n'),
                };
                Some(if is_call {
                    self.outcome(&text[..end], tools)
                } else {
                    ParseOutcome::text(end)
                })
            }
            _ => {
                let is_json = text[start..].chars().all(|character| self.step(character, text));
                (!is_json).then_some(ParseOutcome::text(start))
            }
        }
    }

    pub fn finish(&self, text: &str, reason: StopReason, tools: &[Value]) -> ParseOutcome {
        match self.state {
            JsonState::After(end) if self.is_wrapped && reason != StopReason::Length => {
                self.outcome(&text[..end], tools)
            }
            _ => ParseOutcome::text(text.len()),
        }
    }

    /// Whether the text may still be a call.
    fn step(&mut self, character: char, text: &str) -> bool {
        match (self.state, character) {
            // JSON strings have no raw newlines, so a missing quote does not swallow the calls that
            // follow.
            (JsonState::String | JsonState::Escape, '\n') => return false,
            (JsonState::Structure, '"') | (JsonState::Escape, _) => self.state = JsonState::String,
            (JsonState::Structure, _) if self.needs_key => return false,
            (JsonState::Structure, '{') => self.depth += 1,
            (JsonState::Structure, '}') if self.depth == 1 => {
                self.state = JsonState::After(text.len())
            }
            (JsonState::Structure, '}') => self.depth -= 1,
            (JsonState::String, '\\') => self.state = JsonState::Escape,
            (JsonState::String, '"') => {
                self.state = JsonState::Structure;
                return !std::mem::take(&mut self.needs_key)
                    || text.ends_with("\"name\"")
                    || text.ends_with("\"arguments\"");
            }
            _ => {}
        }
        true
    }

    fn outcome(&self, object: &str, tools: &[Value]) -> ParseOutcome {
        let is_intended =
            |call: &ToolCall| self.is_wrapped || find_tool(tools, &call.name).is_some();
        ParseOutcome { call: parse(object).filter(is_intended), length: object.len() }
    }
}

/// The arguments stay exactly as the model wrote them, so long numbers keep their digits.
fn parse(object: &str) -> Option<ToolCall> {
    let call: Map<String, Value> = serde_json::from_str(object).ok()?;
    let name = call.get("name")?.as_str().filter(|name| !name.is_empty())?;
    let raw_members = members(object)?;
    let arguments = match call.get("arguments") {
        Some(Value::Object(_)) => {
            let (_, raw) = raw_members.iter().find(|(key, _)| key == "arguments")?;
            members(raw).map(|_| *raw)?
        }
        Some(Value::String(text)) if serde_json::from_str::<Map<_, _>>(text).is_ok() => {
            members(text).map(|_| text.as_str())?
        }
        // Under another key there may be arguments, which a call without any would lose.
        None if call.len() == 1 => "{}",
        Some(Value::Null) => "{}",
        _ => return None,
    };
    Some(ToolCall { name: name.into(), arguments: arguments.into() })
}

/// The keys of a valid object, with their values' raw text. `None` if a key is repeated, as it is
/// when two calls have run together.
fn members(object: &str) -> Option<Vec<(String, &str)>> {
    let (mut rest, mut members, mut keys) = (object, Vec::new(), HashSet::new());
    while let Some(member) = rest.trim_start().strip_prefix(['{', ','])
        && let Some((key, after_key)) = split_off_value(member)
    {
        let (value, after_value) = split_off_value(after_key.trim_start().strip_prefix(':')?)?;
        let key: String = serde_json::from_str(key).ok()?;
        if !keys.insert(key.clone()) {
            return None;
        }
        members.push((key, value.trim_start()));
        rest = after_value;
    }
    Some(members)
}

fn split_off_value(text: &str) -> Option<(&str, &str)> {
    let mut values = Deserializer::from_str(text).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    Some(text.split_at(values.byte_offset()))
}
