//! `{"name": …, "arguments": {…}}`, the call of Hermes, Qwen2.5 and Qwen3.

use std::collections::HashSet;

use serde::de::IgnoredAny;
use serde_json::{Deserializer, Map, Value};

use super::Ending;
use super::lexer::{Lexeme, Tag};
use super::tool_call::{Call, Verdict, offered};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Structure,
    String,
    Escape,
    /// After an object of this length.
    After(usize),
}

/// Follows the text after a `{` just closely enough to know where its object ends.
#[derive(Clone, Debug)]
pub(super) struct HermesReader {
    /// Without `<tool_call>`, only `</tool_call>` and an offered name make the object a call.
    is_wrapped: bool,
    /// Other JSON in an answer is let go at its first key.
    needs_key: bool,
    place: Place,
    depth: usize,
}

impl HermesReader {
    pub fn new(is_wrapped: bool) -> Self {
        Self { is_wrapped, needs_key: !is_wrapped, place: Place::Structure, depth: 1 }
    }

    pub fn is_in_value(&self) -> bool {
        matches!(self.place, Place::String | Place::Escape)
    }

    /// `text` is all so far, and ends with `lexeme`, which begins at `start`.
    pub fn read(
        &mut self,
        lexeme: &Lexeme,
        text: &str,
        start: usize,
        tools: &[Value],
    ) -> Option<Verdict> {
        match self.place {
            Place::Structure | Place::After(_) if lexeme.is_space() => None,
            Place::Structure if lexeme.tag().is_some() => Some(Verdict::text(start)),
            Place::After(end) => {
                let is_call = match *lexeme {
                    Lexeme::Tag(Tag::CallEnd, _) => true,
                    Lexeme::Tag(..) | Lexeme::Char('{') => self.is_wrapped,
                    // The object may have been closed too early, or a tag cut off.
                    Lexeme::Char(',' | ':' | '"' | '}' | ']' | '<') => false,
                    Lexeme::Char(_) => self.is_wrapped && text[end..start].contains('\n'),
                };
                Some(if is_call { self.verdict(&text[..end], tools) } else { Verdict::text(end) })
            }
            _ => {
                let is_json = text[start..].chars().all(|character| self.step(character, text));
                (!is_json).then_some(Verdict::text(start))
            }
        }
    }

    pub fn finish(&self, text: &str, ending: Ending, tools: &[Value]) -> Verdict {
        match self.place {
            Place::After(end) if self.is_wrapped && ending != Ending::Length => {
                self.verdict(&text[..end], tools)
            }
            _ => Verdict::text(text.len()),
        }
    }

    /// Whether the text may still be a call.
    fn step(&mut self, character: char, text: &str) -> bool {
        match (self.place, character) {
            // JSON forbids it, so a missing quote does not swallow the calls that follow.
            (Place::String | Place::Escape, '\n') => return false,
            (Place::Structure, '"') | (Place::Escape, _) => self.place = Place::String,
            (Place::Structure, _) if self.needs_key => return false,
            (Place::Structure, '{') => self.depth += 1,
            (Place::Structure, '}') if self.depth == 1 => self.place = Place::After(text.len()),
            (Place::Structure, '}') => self.depth -= 1,
            (Place::String, '\\') => self.place = Place::Escape,
            (Place::String, '"') => {
                self.place = Place::Structure;
                return !std::mem::take(&mut self.needs_key)
                    || text.ends_with("\"name\"")
                    || text.ends_with("\"arguments\"");
            }
            _ => {}
        }
        true
    }

    fn verdict(&self, object: &str, tools: &[Value]) -> Verdict {
        let is_meant = |call: &Call| self.is_wrapped || offered(tools, &call.name).is_some();
        Verdict { call: parse(object).filter(is_meant), length: object.len() }
    }
}

/// The arguments keep the model's own spelling, which keeps long numbers whole.
fn parse(object: &str) -> Option<Call> {
    let call: Map<String, Value> = serde_json::from_str(object).ok()?;
    let name = call.get("name")?.as_str().filter(|name| !name.is_empty())?;
    let spellings = members(object)?;
    let arguments = match call.get("arguments") {
        Some(Value::Object(_)) => {
            let (_, spelling) = spellings.iter().find(|(key, _)| key == "arguments")?;
            members(spelling).map(|_| *spelling)?
        }
        Some(Value::String(text)) if serde_json::from_str::<Map<_, _>>(text).is_ok() => {
            members(text).map(|_| text.as_str())?
        }
        // Under another key there may be arguments, which a call without any would lose.
        None if call.len() == 1 => "{}",
        Some(Value::Null) => "{}",
        _ => return None,
    };
    Some(Call { name: name.into(), arguments: arguments.into() })
}

/// The keys of a valid object, with their values as spelt. `None` if a key is repeated, as it is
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
