//! Reads GLM's `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`, up to `</tool_call>`.
//!
//! Nothing in a value is escaped. `</arg_value>` ends it only if a key or the call's end follows,
//! and if it closes no `<arg_value>` of the value's own.

use super::form::constrained_types;
use super::schema::parameter_types;
use super::writer::ArgumentsWriter;
use crate::text::reply::format::{ARG_KEY, ARG_VALUE};
use crate::text::reply::json::JsonCursor;
use crate::text::reply::lexer::{Lexeme, MAX_TAG_BYTES, Tag};
use crate::text::reply::tool_call::{ParseOutcome, ParsedCall, PartialCall};
use crate::text::reply::{ReplyEnd, ReplySyntax};

#[derive(Clone, Copy, Debug, Default)]
enum State {
    #[default]
    Name,
    /// In a key that starts here.
    Key(usize),
    BeforeValue,
    Value(OpenValue),
}

#[derive(Clone, Copy, Debug)]
struct OpenValue {
    start: usize,
    /// Where it ends, if only a closing tag and whitespace have come since.
    end: Option<usize>,
    /// How many values it has opened itself.
    depth: usize,
    /// Follows a value that a grammar holds to JSON, whose strings may have any tag.
    json: Option<JsonCursor>,
}

#[derive(Clone, Debug, Default)]
pub(in crate::text::reply) struct KeyValueReader {
    name: String,
    key: String,
    state: State,
    writer: ArgumentsWriter,
}

impl KeyValueReader {
    pub fn is_in_value(&self) -> bool {
        matches!(self.state, State::Value(OpenValue { end: None, .. }))
    }

    pub fn partial_call(&self) -> Option<PartialCall<'_>> {
        let arguments = self.writer.json.as_str();
        (!arguments.is_empty()).then_some(PartialCall { name: &self.name, arguments })
    }

    /// `text` is everything read so far. It ends with `lexeme`, which begins at `start`.
    pub fn read(
        &mut self,
        lexeme: &Lexeme,
        text: &str,
        start: usize,
        syntax: &ReplySyntax,
    ) -> Option<ParseOutcome> {
        let opens_key = lexeme.is(ARG_KEY.open);
        // The next call shows the end of one that lacks its closing tag.
        let ends_call = lexeme.tag() == Some(Tag::ToolCallEnd)
            || (lexeme.tag() == Some(Tag::ToolCall) && !matches!(self.state, State::Name));
        let is_in_place = match self.state {
            State::Value(_) | State::BeforeValue if lexeme.is_space() => return None,
            State::Name if opens_key || ends_call => self.set_name(&text[..start], syntax),
            State::Value(OpenValue { start: value_start, end: Some(end), .. })
                if (opens_key || ends_call) && text[end..].starts_with(ARG_VALUE.close) =>
            {
                self.writer.close(&text[value_start..end])
            }
            State::Value(value) => {
                self.read_value(value, lexeme, text, start, syntax);
                return None;
            }
            State::Key(key_start) if lexeme.is(ARG_KEY.close) => {
                (self.key, self.state) = (text[key_start..start].trim().into(), State::BeforeValue);
                let is_new = syntax.is_constrained() || !self.writer.has_key(&self.key);
                return (self.key.is_empty() || !is_new).then_some(ParseOutcome::text(start));
            }
            State::BeforeValue if lexeme.is(ARG_VALUE.open) => {
                self.open_value(text.len(), syntax);
                return None;
            }
            State::Name if lexeme.tag().is_none() && start < MAX_TAG_BYTES => return None,
            State::Key(key_start)
                if lexeme.tag().is_none() && start - key_start < MAX_TAG_BYTES =>
            {
                return None;
            }
            _ => false,
        };
        match is_in_place {
            false => Some(ParseOutcome::text(start)),
            true if ends_call => Some(self.outcome(start)),
            true => {
                self.state = State::Key(text.len());
                None
            }
        }
    }

    /// At the end of a reply, one of the last two closing tags may be missing.
    pub fn finish(&mut self, text: &str, reason: ReplyEnd, syntax: &ReplySyntax) -> ParseOutcome {
        let is_whole = reason != ReplyEnd::Length
            && match self.state {
                State::Value(OpenValue { start, end: Some(end), .. }) => {
                    // Otherwise the missing tag may be that of an earlier value.
                    let value = &text[start..end];
                    (text[end..].starts_with(ARG_VALUE.close) || !value.contains(ARG_VALUE.open))
                        && self.writer.close(value)
                }
                State::Name => {
                    reason == ReplyEnd::Eos
                        && syntax.tool(text.trim()).is_some()
                        && self.set_name(text, syntax)
                }
                _ => false,
            };
        if is_whole { self.outcome(text.len()) } else { ParseOutcome::text(text.len()) }
    }

    /// Whether the text is a name.
    fn set_name(&mut self, text: &str, syntax: &ReplySyntax) -> bool {
        self.name = text.trim().into();
        !self.name.contains(|it: char| it.is_whitespace() || "<({".contains(it))
            || syntax.tool(&self.name).is_some()
    }

    fn open_value(&mut self, start: usize, syntax: &ReplySyntax) {
        let types = match syntax.is_constrained() {
            true => constrained_types(&self.name, &self.key, syntax),
            false => Some(parameter_types(&self.key, syntax.parameters(&self.name))),
        };
        let json = types.is_none().then(JsonCursor::default);
        self.writer.open(&self.key, types);
        self.state = State::Value(OpenValue { start, end: None, depth: 0, json });
    }

    fn read_value(
        &mut self,
        mut value: OpenValue,
        lexeme: &Lexeme,
        text: &str,
        start: usize,
        syntax: &ReplySyntax,
    ) {
        let is_free = !syntax.is_constrained();
        let closes = lexeme.is(ARG_VALUE.close) && !value.json.is_some_and(|it| it.is_in_string);
        let may_end = closes || (is_free && lexeme.tag() == Some(Tag::ToolCallEnd));
        value.end = (may_end && value.depth == 0).then_some(start);
        value.depth += usize::from(is_free && lexeme.is(ARG_VALUE.open));
        value.depth = value.depth.saturating_sub(closes.into());
        if value.end.is_none() {
            value
                .json
                .iter_mut()
                .for_each(|json| text[start..].chars().for_each(|it| json.step(it)));
            self.writer.extend(&text[value.start..]);
        }
        self.state = State::Value(value);
    }

    fn outcome(&self, length: usize) -> ParseOutcome {
        let arguments = format!("{}}}", self.partial_call().map_or("{", |call| call.arguments));
        ParseOutcome { call: Some(ParsedCall { name: self.name.clone(), arguments }), length }
    }
}
