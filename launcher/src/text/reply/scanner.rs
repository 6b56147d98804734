//! Splits text into tool calls and plain text, without losing a character.

use std::mem::take;
use std::sync::Arc;

use serde_json::Value;

use super::StopReason;
use super::hermes::HermesReader;
use super::lexer::{Lexeme, Lexer, TOOL_CALL_END, Tag, name_in};
use super::tool_call::{ParseOutcome, ToolCall, find_tool};
use super::xml::XmlReader;

pub(super) enum Segment {
    Text(String),
    /// A call's text. Closing tags that follow it come without a call.
    Markup(String, Option<ToolCall>),
}

#[derive(Clone, Debug)]
enum Reader {
    Hermes(HermesReader),
    Xml(XmlReader),
}

/// What came last, ignoring whitespace.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Context {
    Text,
    /// A call, whose `<tool_call>` may still be open for another.
    ToolCall {
        is_open: bool,
    },
    /// Text inside a `<tool_call>`, no part of which may be taken for a bare call.
    Malformed,
}

#[derive(Clone, Debug)]
pub(super) struct ToolCallScanner {
    tools: Arc<[Value]>,
    context: Context,
    starts_line: bool,
    /// One or more `<tool_call>` tags, and the whitespace after them.
    opening: String,
    reader: Option<Reader>,
    /// The text that the reader has been given.
    body: String,
}

impl ToolCallScanner {
    /// Without tools, everything is text.
    pub fn new(tools: Arc<[Value]>) -> Self {
        let (opening, reader, body) = Default::default();
        Self { tools, context: Context::Text, starts_line: true, opening, reader, body }
    }

    /// Whether a tag here would be part of an argument.
    pub fn is_in_value(&self) -> bool {
        match &self.reader {
            Some(Reader::Hermes(reader)) => reader.is_in_value(),
            Some(Reader::Xml(reader)) => reader.is_in_value(),
            None => false,
        }
    }

    pub fn read(&mut self, lexeme: &Lexeme, segments: &mut Vec<Segment>) {
        let start = self.body.len();
        lexeme.append_to(&mut self.body);
        let outcome = match &mut self.reader {
            Some(Reader::Hermes(reader)) => reader.read(lexeme, &self.body, start, &self.tools),
            Some(Reader::Xml(reader)) => reader.read(lexeme, &self.body, start, &self.tools),
            None => return self.read_outside(lexeme, segments),
        };
        if let Some(outcome) = outcome {
            self.apply_outcome(outcome, segments);
        }
    }

    pub fn finish(&mut self, reason: StopReason, segments: &mut Vec<Segment>) {
        while let Some(reader) = &mut self.reader {
            let outcome = match reader {
                Reader::Hermes(reader) => reader.finish(&self.body, reason, &self.tools),
                Reader::Xml(reader) => reader.finish(&self.body, reason, &self.tools),
            };
            self.apply_outcome(outcome, segments);
        }
        segments.push(Segment::Text(take(&mut self.opening)));
    }

    /// `self.body` is the lexeme's text.
    fn read_outside(&mut self, lexeme: &Lexeme, segments: &mut Vec<Segment>) {
        let is_wrapped = self.is_wrapped();
        let may_be_bare = self.context != Context::Malformed;
        let follows_call =
            matches!(self.context, Context::ToolCall { .. }) && self.opening.is_empty();
        match lexeme {
            _ if self.tools.is_empty() => self.emit_text(segments),
            Lexeme::Tag(Tag::ToolCall, _) => self.opening += &take(&mut self.body),
            _ if lexeme.is_space() && !self.opening.is_empty() => {
                self.opening += &take(&mut self.body);
            }
            _ if lexeme.is_space() => {
                self.starts_line |= self.body == "\n";
                segments.push(Segment::Text(take(&mut self.body)));
            }
            Lexeme::Char('{') if is_wrapped || may_be_bare => {
                self.reader = Some(Reader::Hermes(HermesReader::new(is_wrapped)));
            }
            Lexeme::Tag(Tag::Function, tag)
                if is_wrapped
                    || (may_be_bare && find_tool(&self.tools, name_in(tag)).is_some()) =>
            {
                let reader = XmlReader::new(name_in(tag), is_wrapped, self.starts_line);
                self.reader = Some(Reader::Xml(reader));
            }
            Lexeme::Tag(Tag::ToolCallEnd | Tag::FunctionEnd, _) if follows_call => {
                self.context = Context::ToolCall { is_open: false };
                segments.push(Segment::Markup(take(&mut self.body), None));
            }
            _ => self.emit_text(segments),
        }
    }

    fn is_wrapped(&self) -> bool {
        !self.opening.is_empty() || self.context == Context::ToolCall { is_open: true }
    }

    fn apply_outcome(
        &mut self,
        ParseOutcome { call, length }: ParseOutcome,
        segments: &mut Vec<Segment>,
    ) {
        let rest = self.body.split_off(length);
        self.reader = None;
        if call.is_some() {
            let is_open = self.is_wrapped() && !self.has_closed_call();
            (self.context, self.starts_line) = (Context::ToolCall { is_open }, true);
            segments.push(Segment::Markup(take(&mut self.opening) + &take(&mut self.body), call));
        } else {
            self.emit_text(segments);
        }
        // An outcome comes no later than the next call's first tag, so this stays linear.
        Lexer::all(&rest).iter().for_each(|lexeme| self.read(lexeme, segments));
    }

    fn has_closed_call(&self) -> bool {
        self.body.ends_with(TOOL_CALL_END)
    }

    fn emit_text(&mut self, segments: &mut Vec<Segment>) {
        let is_inside = !self.opening.is_empty() || self.context == Context::Malformed;
        let is_malformed = is_inside && !self.has_closed_call();
        self.context = if is_malformed { Context::Malformed } else { Context::Text };
        self.starts_line = self.body.ends_with('\n');
        segments.push(Segment::Text(take(&mut self.opening) + &take(&mut self.body)));
    }
}
