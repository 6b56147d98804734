//! Follows one call as it is written, and finds where it ends.

use std::mem::take;
use std::ops::Range;

use super::cursor::ControlEscaper;
use super::{JsonCursor, escape_controls, validate};
use crate::text::reply::format::CallBody;
use crate::text::reply::lexer::{Lexeme, MAX_TAG_BYTES, Tag};
use crate::text::reply::tool_call::{ParseOutcome, ParsedCall, PartialCall};
use crate::text::reply::{ReplyEnd, ReplySyntax};

/// What says that the text is a call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(in crate::text::reply) enum Opening {
    #[default]
    Marker,
    /// It starts the answer, in a format that needs no marker there. It must name a known tool.
    Start,
    /// Nothing does, so it needs a known tool's name and a closing marker.
    Missing,
}

#[derive(Clone, Debug, Default)]
pub(in crate::text::reply) struct JsonReader {
    opening: Opening,
    cursor: JsonCursor,
    /// Where the latest string starts.
    string_start: usize,
    /// The latest key of the outermost object, in its quotes.
    key: Range<usize>,
    follows_colon: bool,
    name: Option<String>,
    /// Where the arguments' `{` and `}` are, if they come after the name.
    arguments_start: Option<usize>,
    arguments_end: Option<usize>,
    /// What has been read of them, without that `}`.
    arguments: ControlEscaper,
    /// The length of the text, once the outermost object has closed.
    end: Option<usize>,
    /// Whether a list's comma has followed that.
    has_comma: bool,
}

impl JsonReader {
    pub fn new(opening: Opening) -> Self {
        Self { opening, ..Self::default() }
    }

    pub fn is_in_value(&self) -> bool {
        self.cursor.is_in_string
    }

    pub fn partial_call(&self) -> Option<PartialCall<'_>> {
        let arguments = self.arguments_start.map(|_| self.arguments.json.as_str())?;
        let name = self.name.as_deref().filter(|_| self.opening != Opening::Missing)?;
        Some(PartialCall { name, arguments })
    }

    /// `text` is everything read so far. It ends with `lexeme`, which begins at `start`.
    pub fn read(
        &mut self,
        lexeme: &Lexeme,
        text: &str,
        start: usize,
        syntax: &ReplySyntax,
    ) -> Option<ParseOutcome> {
        if !self.cursor.is_in_string && lexeme.is_space() {
            self.copy_arguments(text);
            return None;
        }
        if let Some(end) = self.end {
            return Some(match self.is_confirmed_by(lexeme, &text[end..start], syntax)? {
                true => self.outcome(&text[..end], syntax),
                false => ParseOutcome::text(end),
            });
        }
        let may_be_call = self.may_hold(lexeme, &text[..start])
            && text[start..].char_indices().all(|(at, character)| {
                self.step(character, &text[..start + at + character.len_utf8()], syntax)
            });
        self.copy_arguments(text);
        (!may_be_call).then_some(ParseOutcome::text(start))
    }

    pub fn finish(&self, text: &str, reason: ReplyEnd, syntax: &ReplySyntax) -> ParseOutcome {
        let is_certain = reason != ReplyEnd::Length || syntax.is_constrained();
        match self.end {
            Some(end) if is_certain && self.opening != Opening::Missing => {
                self.outcome(&text[..end], syntax)
            }
            _ => ParseOutcome::text(text.len()),
        }
    }

    fn copy_arguments(&mut self, text: &str) {
        if let Some(arguments_start) = self.arguments_start {
            self.arguments.extend(&text[arguments_start..self.arguments_end.unwrap_or(text.len())]);
        }
    }

    /// A tag can only be part of a string. A call's marker at the start of a line shows rather that
    /// a quote is missing, which must not swallow the calls that follow.
    fn may_hold(&self, lexeme: &Lexeme, before: &str) -> bool {
        match lexeme.tag() {
            None => true,
            Some(Tag::ToolCall | Tag::ToolCallEnd) if before.ends_with('\n') => false,
            Some(_) => self.cursor.is_in_string,
        }
    }

    /// Whether what follows the object shows that it was a whole call. `None` if it is too early.
    fn is_confirmed_by(
        &mut self,
        lexeme: &Lexeme,
        gap: &str,
        syntax: &ReplySyntax,
    ) -> Option<bool> {
        Some(match *lexeme {
            Lexeme::Tag(Tag::ToolCallEnd, _) => true,
            _ if self.opening == Opening::Missing => false,
            Lexeme::Tag(..) | Lexeme::Char('{') => true,
            _ if self.has_comma => false,
            Lexeme::Char(',') if syntax.calls.has_punctuation(',') => {
                self.has_comma = true;
                return None;
            }
            Lexeme::Char(character) if syntax.calls.has_punctuation(character) => true,
            // The object may have been closed too early, or a tag cut off.
            Lexeme::Char(',' | ':' | '"' | '}' | ']' | '<') => false,
            Lexeme::Char(_) => {
                gap.contains('\n') || matches!(syntax.calls.body, CallBody::Named { .. })
            }
        })
    }

    /// Whether `text`, which ends with `character`, may still be a call.
    fn step(&mut self, character: char, text: &str, syntax: &ReplySyntax) -> bool {
        let at = text.len() - character.len_utf8();
        if self.end.is_some() {
            return false;
        }
        if let CallBody::Named { before, id, after } = syntax.calls.body
            && self.name.is_none()
        {
            if character != '{' {
                return at < MAX_TAG_BYTES;
            }
            let Some(name) = name_in_header(&text[..at], before, id, after, syntax) else {
                return false;
            };
            (self.name, self.arguments_start) = (Some(name.into()), Some(at));
        }
        let was_in_string = self.cursor.is_in_string;
        self.cursor.step(character);
        match (was_in_string, self.cursor.is_in_string) {
            // Outside the arguments, a line break in a string means a missing quote.
            (true, true) => character != '\n' || self.cursor.objects >= arguments_depth(syntax),
            (true, false) => self.cursor.objects > 1 || self.read_outer_string(text, syntax),
            (false, true) => {
                self.string_start = at;
                true
            }
            (false, false) => self.read_structure(character, text, syntax),
        }
    }

    /// Gives up early on other JSON, so that it streams as content.
    fn read_outer_string(&mut self, text: &str, syntax: &ReplySyntax) -> bool {
        if self.name.is_some() {
            self.follows_colon = false;
            self.key = self.string_start..text.len();
            return true;
        }
        let (string, is_marked) = (&text[self.string_start..], self.opening == Opening::Marker);
        if !take(&mut self.follows_colon) {
            let is_first = self.key.is_empty();
            self.key = self.string_start..text.len();
            let is_expected = matches!(string, "\"name\"" | "\"type\"") || is_key(string, syntax);
            return is_marked || !is_first || is_expected;
        }
        if &text[self.key.clone()] != "\"name\"" {
            return true;
        }
        self.name = serde_json::from_str(string).ok().filter(|name: &String| !name.is_empty());
        is_marked || self.name.as_ref().is_some_and(|name| syntax.tool(name).is_some())
    }

    fn read_structure(&mut self, character: char, text: &str, syntax: &ReplySyntax) -> bool {
        let at = text.len() - character.len_utf8();
        let follows_colon = std::mem::replace(&mut self.follows_colon, character == ':');
        match character {
            '{' if self.cursor.objects == 2
                && follows_colon
                && self.name.is_some()
                && is_key(&text[self.key.clone()], syntax) =>
            {
                self.arguments_start.get_or_insert(at);
            }
            '}' if self.cursor.objects < arguments_depth(syntax)
                && self.arguments_start.is_some() =>
            {
                self.arguments_end.get_or_insert(at);
            }
            _ => {}
        }
        if self.cursor.objects == 0 {
            self.end = Some(text.len());
        }
        self.opening == Opening::Marker || at == 0 || !self.key.is_empty()
    }

    fn outcome(&self, text: &str, syntax: &ReplySyntax) -> ParseOutcome {
        let followed = self.partial_call().map(|it| ParsedCall {
            name: it.name.into(),
            arguments: format!("{}}}", it.arguments),
        });
        let call = match syntax.calls.body {
            _ if syntax.is_constrained() => followed,
            CallBody::Named { .. } => followed.filter(|it| validate::is_arguments(&it.arguments)),
            _ => validate::call(&escape_controls(text), keys(syntax)),
        };
        let is_intended = |call: &ParsedCall| {
            self.opening == Opening::Marker || syntax.tool(&call.name).is_some()
        };
        ParseOutcome { call: call.filter(is_intended), length: text.len() }
    }
}

/// How many objects are open directly inside the arguments.
fn arguments_depth(syntax: &ReplySyntax) -> usize {
    match syntax.calls.body {
        CallBody::Named { .. } => 1,
        _ => 2,
    }
}

/// The keys that the arguments may have.
fn keys(syntax: &ReplySyntax) -> &'static [&'static str] {
    match syntax.calls.body {
        CallBody::Object { keys } => keys,
        CallBody::Xml | CallBody::KeyValue(_) => &["arguments"],
        CallBody::Named { .. } | CallBody::BareKeys { .. } | CallBody::Message => &[],
    }
}

fn is_key(quoted: &str, syntax: &ReplySyntax) -> bool {
    let key = quoted.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    key.is_some_and(|key| keys(syntax).contains(&key))
}

/// Only a known tool's name may lack what should follow it.
fn name_in_header<'a>(
    header: &'a str,
    before: &str,
    id: Option<&str>,
    after: &str,
    syntax: &ReplySyntax,
) -> Option<&'a str> {
    let header = header.strip_prefix(before).unwrap_or(header).trim();
    let named = header.strip_suffix(after.trim());
    let name = named.unwrap_or(header);
    let name = id.and_then(|marker| name.split(marker).next()).unwrap_or(name).trim();
    let is_word = !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || c == '<');
    ((named.is_some() && is_word) || syntax.tool(name).is_some()).then_some(name)
}
