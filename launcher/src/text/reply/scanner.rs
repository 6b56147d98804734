//! Splits text into tool calls and plain text, without losing a character.

use std::mem::take;
use std::sync::Arc;

use super::format::CallBody;
use super::json::{BareKeysReader, JsonReader, Opening};
use super::lexer::{Lexeme, Lexer, Tag, name_in};
use super::tool_call::{ParseOutcome, ParsedCall, PartialCall};
use super::xml::{ExactXmlReader, KeyValueReader, XmlReader};
use super::{Constraint, ReplyEnd, ReplySyntax};

pub(super) enum Segment {
    Text(String),
    /// A call's text. Closing tags that follow it come without a call.
    Markup(String, Option<ParsedCall>),
}

#[derive(Clone, Debug)]
enum Reader {
    Json(JsonReader),
    Xml(XmlReader),
    ExactXml(ExactXmlReader),
    KeyValue(KeyValueReader),
    BareKeys(BareKeysReader),
}

/// What came last, ignoring whitespace.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Context {
    Start,
    Text,
    /// A call, whose opening marker may still stand for another.
    ToolCall {
        is_open: bool,
    },
    /// Text after an opening marker, no part of which may be taken for a bare call.
    Malformed,
}

#[derive(Clone, Debug)]
pub(super) struct ToolCallScanner {
    syntax: Arc<ReplySyntax>,
    context: Context,
    starts_line: bool,
    /// One or more opening markers, and the whitespace and punctuation after them.
    opening: String,
    reader: Option<Reader>,
    /// The text that the reader has been given.
    body: String,
}

impl ToolCallScanner {
    /// Without tools, everything is text.
    pub fn new(syntax: Arc<ReplySyntax>) -> Self {
        let (opening, reader, body) = Default::default();
        Self { syntax, context: Context::Start, starts_line: true, opening, reader, body }
    }

    /// Whether a tag here would be part of an argument.
    pub fn is_in_value(&self) -> bool {
        match &self.reader {
            Some(Reader::Json(reader)) => reader.is_in_value(),
            Some(Reader::Xml(reader)) => reader.is_in_value(),
            Some(Reader::KeyValue(reader)) => reader.is_in_value(),
            Some(Reader::BareKeys(reader)) => reader.is_in_value(),
            Some(Reader::ExactXml(_)) | None => false,
        }
    }

    /// The call that is being written, once it is clearly meant as one. The next segment ends it.
    pub fn partial_call(&self) -> Option<PartialCall<'_>> {
        match self.reader.as_ref()? {
            Reader::Json(reader) => reader.partial_call(),
            Reader::Xml(reader) => reader.partial_call(),
            Reader::ExactXml(reader) => Some(reader.partial_call()),
            Reader::KeyValue(reader) => reader.partial_call(),
            Reader::BareKeys(reader) => reader.partial_call(),
        }
    }

    pub fn read(&mut self, lexeme: &Lexeme, segments: &mut Vec<Segment>) {
        let start = self.body.len();
        lexeme.append_to(&mut self.body);
        if self.reader.is_none() {
            self.reader = self.reader_from(lexeme);
        }
        let outcome = match &mut self.reader {
            Some(Reader::Json(reader)) => reader.read(lexeme, &self.body, start, &self.syntax),
            Some(Reader::Xml(reader)) => reader.read(lexeme, &self.body, start, &self.syntax),
            Some(Reader::ExactXml(reader)) => reader.read(lexeme, &self.body, start, &self.syntax),
            Some(Reader::KeyValue(reader)) => reader.read(lexeme, &self.body, start, &self.syntax),
            Some(Reader::BareKeys(reader)) => reader.read(lexeme, &self.body, start, &self.syntax),
            None => return self.read_outside(lexeme, segments),
        };
        if let Some(outcome) = outcome {
            self.apply_outcome(outcome, segments);
        }
    }

    pub fn finish(&mut self, reason: ReplyEnd, segments: &mut Vec<Segment>) {
        while let Some(reader) = &mut self.reader {
            let outcome = match reader {
                Reader::Json(reader) => reader.finish(&self.body, reason, &self.syntax),
                Reader::Xml(reader) => reader.finish(&self.body, reason, &self.syntax),
                Reader::KeyValue(reader) => reader.finish(&self.body, reason, &self.syntax),
                Reader::BareKeys(reader) => reader.finish(&self.body, reason, &self.syntax),
                Reader::ExactXml(_) => ParseOutcome::text(self.body.len()),
            };
            self.apply_outcome(outcome, segments);
        }
        segments.push(Segment::Text(take(&mut self.opening)));
    }

    /// The reader of a call that may begin with this character.
    fn reader_from(&self, lexeme: &Lexeme) -> Option<Reader> {
        let &Lexeme::Char(character) = lexeme else { return None };
        let is_name = !character.is_whitespace() && !self.opening.is_empty();
        let json = |opening| Reader::Json(JsonReader::new(opening));
        match self.syntax.calls.body {
            CallBody::Named { .. } => is_name.then(|| json(Opening::Marker)),
            CallBody::BareKeys { before, quote } => {
                is_name.then(|| Reader::BareKeys(BareKeysReader::new(before, quote)))
            }
            CallBody::KeyValue(_) if character != '{' => {
                is_name.then(|| Reader::KeyValue(KeyValueReader::default()))
            }
            _ => self.json_opening(character).map(json),
        }
    }

    /// Why `character` may begin a call that is a JSON object, if it may.
    fn json_opening(&self, character: char) -> Option<Opening> {
        let format = self.syntax.calls;
        match character {
            '{' if self.is_wrapped() => Some(Opening::Marker),
            '{' if self.syntax.tools.is_empty() => None,
            '{' if format.is_bare() && self.context == Context::Start => Some(Opening::Start),
            '{' if self.may_lack_marker() && !format.closers.is_empty() => Some(Opening::Missing),
            _ => None,
        }
    }

    /// `self.body` is the lexeme's text.
    fn read_outside(&mut self, lexeme: &Lexeme, segments: &mut Vec<Segment>) {
        let is_wrapped = self.is_wrapped();
        let follows_call =
            matches!(self.context, Context::ToolCall { .. }) && self.opening.is_empty();
        let is_punctuation = matches!(*lexeme, Lexeme::Char(character)
            if is_wrapped && self.syntax.calls.has_punctuation(character));
        match lexeme {
            _ if self.syntax.tools.is_empty() => self.emit_text(segments),
            Lexeme::Tag(Tag::ToolCall, marker) if self.may_open_with(marker) => {
                self.opening += &take(&mut self.body);
            }
            _ if (lexeme.is_space() || is_punctuation) && !self.opening.is_empty() => {
                self.opening += &take(&mut self.body);
            }
            _ if lexeme.is_space() => {
                self.starts_line |= self.body == "\n";
                segments.push(Segment::Text(take(&mut self.body)));
            }
            _ if is_punctuation => {
                self.context = Context::ToolCall { is_open: self.body != "]" };
                segments.push(Segment::Markup(take(&mut self.body), None));
            }
            Lexeme::Tag(Tag::Function, tag) if is_wrapped && self.syntax.is_constrained() => {
                self.reader = Some(Reader::ExactXml(ExactXmlReader::new(name_in(tag))));
            }
            Lexeme::Tag(Tag::Function, tag)
                if is_wrapped
                    || (self.may_lack_marker() && self.syntax.tool(name_in(tag)).is_some()) =>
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

    fn may_lack_marker(&self) -> bool {
        self.context != Context::Malformed && !self.syntax.is_constrained()
    }

    /// Under a grammar, only the marker that the grammar acts on opens the calls.
    fn may_open_with(&self, marker: &str) -> bool {
        let is_first = marker == self.syntax.calls.openers[0];
        match (self.syntax.constraint, self.context) {
            (Constraint::None, _) | (_, Context::ToolCall { .. }) => true,
            _ if !self.opening.is_empty() => true,
            (Constraint::TextThenCalls, _) => is_first,
            (Constraint::JsonOrCalls, context) => is_first && context == Context::Start,
        }
    }

    fn apply_outcome(
        &mut self,
        ParseOutcome { call, length }: ParseOutcome,
        segments: &mut Vec<Segment>,
    ) {
        let rest = self.body.split_off(length);
        self.reader = None;
        if call.is_some() {
            let is_open =
                (self.is_wrapped() || self.syntax.calls.is_bare()) && !self.has_closed_call();
            (self.context, self.starts_line) = (Context::ToolCall { is_open }, true);
            segments.push(Segment::Markup(take(&mut self.opening) + &take(&mut self.body), call));
        } else {
            self.emit_text(segments);
        }
        // An outcome comes no later than the next call's first tag, so this stays linear.
        Lexer::all(&rest, &self.syntax).iter().for_each(|lexeme| self.read(lexeme, segments));
    }

    fn has_closed_call(&self) -> bool {
        self.syntax.calls.closers.iter().any(|marker| self.body.ends_with(marker))
    }

    fn emit_text(&mut self, segments: &mut Vec<Segment>) {
        let is_inside = !self.opening.is_empty() || self.context == Context::Malformed;
        let is_malformed = is_inside && !self.has_closed_call();
        self.context = if is_malformed { Context::Malformed } else { Context::Text };
        self.starts_line = self.body.ends_with('\n');
        segments.push(Segment::Text(take(&mut self.opening) + &take(&mut self.body)));
    }
}
