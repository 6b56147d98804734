//! Reads Gemma's `call:NAME{key:<|"|>text<|"|>,count:1}`, and writes its arguments as JSON.
//!
//! JSON itself is read too. Models write some at times, and a grammar asks for it where a schema
//! has rules that only JSON's grammar keeps.

use std::mem::take;

use serde_json::Value;

use super::{JsonCursor, is_arguments};
use crate::text::reply::lexer::{Lexeme, MAX_TAG_BYTES, Tag};
use crate::text::reply::tool_call::{ParseOutcome, ParsedCall, PartialCall};
use crate::text::reply::{ReplyEnd, ReplySyntax};

#[derive(Clone, Debug, Default)]
pub(in crate::text::reply) struct BareKeysReader {
    before: &'static str,
    quote: &'static str,
    /// `None` until the arguments open.
    name: Option<String>,
    /// The arguments so far, without their last `}`.
    json: String,
    /// Follows `json`.
    cursor: JsonCursor,
    /// Whether the cursor's string was opened by `quote`, and not by JSON's own.
    is_quoted: bool,
    /// A bare key, a number or a literal, which what follows it tells apart.
    word: String,
    /// The length of the text, once the arguments have closed.
    end: Option<usize>,
}

impl BareKeysReader {
    pub fn new(before: &'static str, quote: &'static str) -> Self {
        Self { before, quote, ..Self::default() }
    }

    pub fn is_in_value(&self) -> bool {
        self.cursor.is_in_string
    }

    pub fn partial_call(&self) -> Option<PartialCall<'_>> {
        Some(PartialCall { name: self.name.as_deref()?, arguments: &self.json })
    }

    /// `text` is everything read so far. It ends with `lexeme`, which begins at `start`.
    pub fn read(
        &mut self,
        lexeme: &Lexeme,
        text: &str,
        start: usize,
        syntax: &ReplySyntax,
    ) -> Option<ParseOutcome> {
        if let Some(end) = self.end {
            return match lexeme.tag() {
                _ if lexeme.is_space() => None,
                Some(Tag::ToolCall | Tag::ToolCallEnd) => Some(self.outcome(end, syntax)),
                _ => Some(ParseOutcome::text(start)),
            };
        }
        match *lexeme {
            _ if self.is_quoted && !lexeme.is(self.quote) => {
                let escaped = Value::from(&text[start..]).to_string();
                self.write(&escaped[1..escaped.len() - 1]);
            }
            _ if self.cursor.is_in_string && !self.is_quoted => self.write(&text[start..]),
            _ if self.name.is_some() && lexeme.is(self.quote) => {
                self.write_value();
                self.write("\"");
                self.is_quoted = !self.is_quoted;
            }
            Lexeme::Tag(..) => return Some(ParseOutcome::text(start)),
            Lexeme::Char(character) if self.name.is_some() => {
                self.read_structure(character, text.len());
            }
            Lexeme::Char('{') if self.open(&text[..start], syntax) => {}
            Lexeme::Char(character) => {
                let may_be_name = character != '{' && start < MAX_TAG_BYTES;
                return (!may_be_name).then_some(ParseOutcome::text(start));
            }
        }
        None
    }

    pub fn finish(&self, text: &str, reason: ReplyEnd, syntax: &ReplySyntax) -> ParseOutcome {
        match self.end {
            Some(end) if reason != ReplyEnd::Length || syntax.is_constrained() => {
                self.outcome(end, syntax)
            }
            _ => ParseOutcome::text(text.len()),
        }
    }

    /// Whether `header` names a tool. Only a known one may lack what should come before it.
    fn open(&mut self, header: &str, syntax: &ReplySyntax) -> bool {
        let named = header.strip_prefix(self.before).map(str::trim);
        let is_word = named.is_some_and(|it| !it.is_empty() && !it.contains(char::is_whitespace));
        let name = named.unwrap_or(header.trim());
        if is_word || syntax.tool(name).is_some() {
            self.name = Some(name.into());
            self.write("{");
        }
        self.name.is_some()
    }

    fn read_structure(&mut self, character: char, length: usize) {
        match character {
            ':' => {
                let key = take(&mut self.word);
                if !key.trim().is_empty() {
                    self.write(&Value::from(key.trim()).to_string());
                }
                self.write(": ");
            }
            '{' | '}' | '[' | ']' | ',' | '"' => {
                self.write_value();
                match character {
                    '}' if self.cursor.objects == 1 => self.end = Some(length),
                    ',' => self.write(", "),
                    _ => self.write(character.encode_utf8(&mut [0; 4])),
                }
            }
            _ => self.word.push(character),
        }
    }

    fn write_value(&mut self) {
        let word = take(&mut self.word);
        // Earlier templates show the model Python's word.
        self.write(if word.trim() == "None" { "null" } else { word.trim() });
    }

    fn write(&mut self, json: &str) {
        json.chars().for_each(|character| self.cursor.copy(character, &mut self.json));
    }

    fn outcome(&self, length: usize, syntax: &ReplySyntax) -> ParseOutcome {
        let arguments = format!("{}}}", self.json);
        let name =
            self.name.clone().filter(|_| syntax.is_constrained() || is_arguments(&arguments));
        ParseOutcome { call: name.map(|name| ParsedCall { name, arguments }), length }
    }
}
