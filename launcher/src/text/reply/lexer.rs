//! Splits streamed text into characters and tags.

use std::mem::take;

/// Limits how much text is buffered for a tag with a name.
const MAX_TAG_BYTES: usize = 256;

pub(super) const THINK: &str = "<think>";
pub(super) const THINK_END: &str = "</think>";
pub(super) const TOOL_CALL_END: &str = "</tool_call>";
pub(super) const PARAMETER_END: &str = "</parameter>";

const PLAIN: [(&str, Tag); 6] = [
    (THINK, Tag::Think),
    (THINK_END, Tag::ThinkEnd),
    ("<tool_call>", Tag::ToolCall),
    (TOOL_CALL_END, Tag::ToolCallEnd),
    ("</function>", Tag::FunctionEnd),
    (PARAMETER_END, Tag::ParameterEnd),
];
const NAMED: [(&str, Tag); 2] = [("<function=", Tag::Function), ("<parameter=", Tag::Parameter)];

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

#[derive(Clone, Debug, Default)]
pub(super) struct Lexer {
    /// Buffered text that may be the start of a tag.
    buffer: String,
}

impl Lexer {
    pub fn all(text: &str) -> Vec<Lexeme> {
        let mut lexer = Self::default();
        let mut lexemes = lexer.push(text);
        lexemes.extend(lexer.finish());
        lexemes
    }

    pub fn push(&mut self, text: &str) -> Vec<Lexeme> {
        let mut lexemes = Vec::new();
        for character in text.chars() {
            if character == '<' {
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
        let buffer = Some(self.buffer.as_str()).filter(|buffer| buffer.ends_with('>'))?;
        let named = NAMED.iter().find(|it| buffer.starts_with(it.0) && !name_in(buffer).is_empty());
        PLAIN.iter().find(|it| it.0 == buffer).or(named).map(|it| it.1)
    }

    fn may_become_tag(&self) -> bool {
        let buffer = self.buffer.as_str();
        let may_be_name = !buffer.ends_with(['>', '\n']) && buffer.len() < MAX_TAG_BYTES;
        PLAIN.iter().chain(&NAMED).any(|it| it.0.starts_with(buffer))
            || (may_be_name && NAMED.iter().any(|it| buffer.starts_with(it.0)))
    }
}
