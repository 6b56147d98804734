//! Divides a text into calls and plain text, and loses no character of it.

use std::mem::take;
use std::sync::Arc;

use serde_json::Value;

use super::Ending;
use super::hermes::HermesReader;
use super::lexer::{CALL_END, Lexeme, Lexer, Tag, name_in};
use super::tool_call::{Call, Verdict, offered};
use super::xml::XmlReader;

pub(super) enum Segment {
    Text(String),
    /// A call's text. Closing tags that follow it come without a call.
    Markup(String, Option<Call>),
}

#[derive(Clone, Debug)]
enum Reader {
    Hermes(HermesReader),
    Xml(XmlReader),
}

/// What came last, whitespace aside.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Context {
    Text,
    /// A call, whose `<tool_call>` may still be open for another.
    Call {
        is_open: bool,
    },
    /// Text inside a `<tool_call>`, of which no part may pass for a call without one.
    Malformed,
}

#[derive(Clone, Debug)]
pub(super) struct Scanner {
    tools: Arc<[Value]>,
    context: Context,
    starts_line: bool,
    /// `<tool_call>`, however often, and the whitespace after it.
    opening: String,
    reader: Option<Reader>,
    /// What the reader has been given.
    body: String,
}

impl Scanner {
    /// Without tools, all is text.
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
        let verdict = match &mut self.reader {
            Some(Reader::Hermes(reader)) => reader.read(lexeme, &self.body, start, &self.tools),
            Some(Reader::Xml(reader)) => reader.read(lexeme, &self.body, start, &self.tools),
            None => return self.read_outside(lexeme, segments),
        };
        if let Some(verdict) = verdict {
            self.settle(verdict, segments);
        }
    }

    pub fn finish(&mut self, ending: Ending, segments: &mut Vec<Segment>) {
        while let Some(reader) = &mut self.reader {
            let verdict = match reader {
                Reader::Hermes(reader) => reader.finish(&self.body, ending, &self.tools),
                Reader::Xml(reader) => reader.finish(&self.body, ending, &self.tools),
            };
            self.settle(verdict, segments);
        }
        segments.push(Segment::Text(take(&mut self.opening)));
    }

    /// `self.body` is the lexeme's text.
    fn read_outside(&mut self, lexeme: &Lexeme, segments: &mut Vec<Segment>) {
        let is_wrapped = self.is_wrapped();
        let may_be_bare = self.context != Context::Malformed;
        let follows_call = matches!(self.context, Context::Call { .. }) && self.opening.is_empty();
        match lexeme {
            _ if self.tools.is_empty() => self.emit_text(segments),
            Lexeme::Tag(Tag::Call, _) => self.opening += &take(&mut self.body),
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
                if is_wrapped || (may_be_bare && offered(&self.tools, name_in(tag)).is_some()) =>
            {
                let reader = XmlReader::new(name_in(tag), is_wrapped, self.starts_line);
                self.reader = Some(Reader::Xml(reader));
            }
            Lexeme::Tag(Tag::CallEnd | Tag::FunctionEnd, _) if follows_call => {
                self.context = Context::Call { is_open: false };
                segments.push(Segment::Markup(take(&mut self.body), None));
            }
            _ => self.emit_text(segments),
        }
    }

    fn is_wrapped(&self) -> bool {
        !self.opening.is_empty() || self.context == Context::Call { is_open: true }
    }

    fn settle(&mut self, Verdict { call, length }: Verdict, segments: &mut Vec<Segment>) {
        let rest = self.body.split_off(length);
        self.reader = None;
        if call.is_some() {
            let is_open = self.is_wrapped() && !self.has_closed_call();
            (self.context, self.starts_line) = (Context::Call { is_open }, true);
            segments.push(Segment::Markup(take(&mut self.opening) + &take(&mut self.body), call));
        } else {
            self.emit_text(segments);
        }
        // A verdict comes no later than the next call's first tag, so this stays linear.
        Lexer::all(&rest).iter().for_each(|lexeme| self.read(lexeme, segments));
    }

    fn has_closed_call(&self) -> bool {
        self.body.ends_with(CALL_END)
    }

    fn emit_text(&mut self, segments: &mut Vec<Segment>) {
        let is_inside = !self.opening.is_empty() || self.context == Context::Malformed;
        let is_malformed = is_inside && !self.has_closed_call();
        self.context = if is_malformed { Context::Malformed } else { Context::Text };
        self.starts_line = self.body.ends_with('\n');
        segments.push(Segment::Text(take(&mut self.opening) + &take(&mut self.body)));
    }
}
