//! Splits streamed text into characters and tags.

use std::mem::take;

use super::ReplySyntax;
use super::format::CallBody;

/// Limits how much text is buffered for a tag with a name.
pub(super) const MAX_TAG_BYTES: usize = 256;

pub(super) const PARAMETER_END: &str = "</parameter>";

const XML: [(&str, Tag); 2] =
    [("</function>", Tag::FunctionEnd), (PARAMETER_END, Tag::ParameterEnd)];
const XML_NAMED: [(&str, Tag); 2] =
    [("<function=", Tag::Function), ("<parameter=", Tag::Parameter)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tag {
    Think,
    ThinkEnd,
    ToolCall,
    ToolCallEnd,
    Function,
    FunctionEnd,
    Parameter,
    ParameterEnd,
    /// A marker inside a call's body, which its reader knows by its text.
    Separator,
}

#[derive(Clone, Debug)]
pub(super) enum Lexeme {
    Char(char),
    /// A tag, and its text.
    Tag(Tag, String),
}

impl Lexeme {
    pub fn tag(&self) -> Option<Tag> {
        match self {
            Self::Char(_) => None,
            Self::Tag(tag, _) => Some(*tag),
        }
    }

    pub fn is(&self, marker: &str) -> bool {
        matches!(self, Self::Tag(_, text) if text == marker)
    }

    pub fn is_space(&self) -> bool {
        matches!(self, Self::Char(character) if character.is_whitespace())
    }

    pub fn append_to(&self, text: &mut String) {
        match self {
            Self::Char(character) => text.push(*character),
            Self::Tag(_, tag) => text.push_str(tag),
        }
    }
}

/// The name in `<function=NAME>` or `<parameter=NAME>`.
pub(super) fn name_in(tag: &str) -> &str {
    tag.split_once('=').map_or("", |(_, name)| name.trim_end_matches('>').trim())
}

#[derive(Clone, Debug)]
pub(super) struct Lexer {
    /// No tag has its first character anywhere else in it.
    plain: Vec<(&'static str, Tag)>,
    named: &'static [(&'static str, Tag)],
    /// Buffered text that may be the start of a tag.
    buffer: String,
}

impl Lexer {
    pub fn new(ReplySyntax { calls, think, .. }: &ReplySyntax) -> Self {
        let mut plain = vec![(think.open, Tag::Think), (think.close, Tag::ThinkEnd)];
        plain.extend(calls.openers.iter().map(|&marker| (marker, Tag::ToolCall)));
        plain.extend(calls.closers.iter().map(|&marker| (marker, Tag::ToolCallEnd)));
        if !matches!(calls.body, CallBody::Named { .. }) {
            plain.extend(calls.separators.iter().map(|&marker| (marker, Tag::Separator)));
        }
        plain.extend(XML.into_iter().filter(|_| calls.reads_xml()));
        let named: &[_] = if calls.reads_xml() { &XML_NAMED } else { &[] };
        Self { plain, named, buffer: String::new() }
    }

    pub fn all(text: &str, syntax: &ReplySyntax) -> Vec<Lexeme> {
        let mut lexer = Self::new(syntax);
        let mut lexemes = lexer.push(text);
        lexemes.extend(lexer.finish());
        lexemes
    }

    pub fn push(&mut self, text: &str) -> Vec<Lexeme> {
        let mut lexemes = Vec::new();
        for character in text.chars() {
            if self.plain.iter().any(|it| it.0.starts_with(character)) {
                lexemes.extend(self.finish());
            } else if self.buffer.is_empty() {
                lexemes.push(Lexeme::Char(character));
                continue;
            }
            self.buffer.push(character);
            if let Some(tag) = self.whole_tag() {
                lexemes.push(Lexeme::Tag(tag, take(&mut self.buffer)));
            } else if !self.may_become_tag() {
                lexemes.extend(self.finish());
            }
        }
        lexemes
    }

    /// Returns the buffered text as plain characters.
    pub fn finish(&mut self) -> Vec<Lexeme> {
        self.buffer.drain(..).map(Lexeme::Char).collect()
    }

    fn whole_tag(&self) -> Option<Tag> {
        let buffer = self.buffer.as_str();
        let has_name = || buffer.ends_with('>') && !name_in(buffer).is_empty();
        let named = self.named.iter().find(|it| buffer.starts_with(it.0) && has_name());
        self.plain.iter().find(|it| it.0 == buffer).or(named).map(|it| it.1)
    }

    fn may_become_tag(&self) -> bool {
        let buffer = self.buffer.as_str();
        let may_be_name = !buffer.ends_with(['>', '\n']) && buffer.len() < MAX_TAG_BYTES;
        self.plain.iter().chain(self.named).any(|it| it.0.starts_with(buffer))
            || (may_be_name && self.named.iter().any(|it| buffer.starts_with(it.0)))
    }
}
