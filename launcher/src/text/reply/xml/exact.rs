//! Reads a call that a grammar has constrained, in which `</parameter>` ends a value exactly when
//! it starts a line.

use super::form::constrained_types;
use super::writer::ArgumentsWriter;
use crate::text::reply::ReplySyntax;
use crate::text::reply::lexer::{Lexeme, Tag, name_in};
use crate::text::reply::tool_call::{ParseOutcome, ParsedCall, PartialCall};

/// Scans the text after `<function=NAME>`.
#[derive(Clone, Debug)]
pub(in crate::text::reply) struct ExactXmlReader {
    name: String,
    writer: ArgumentsWriter,
    /// Where the open value starts.
    value_start: Option<usize>,
}

impl ExactXmlReader {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), writer: ArgumentsWriter::default(), value_start: None }
    }

    pub fn partial_call(&self) -> PartialCall<'_> {
        let json = self.writer.json.as_str();
        PartialCall { name: &self.name, arguments: if json.is_empty() { "{" } else { json } }
    }

    /// `text` is everything read so far. It ends with `lexeme`, which begins at `start`.
    pub fn read(
        &mut self,
        lexeme: &Lexeme,
        text: &str,
        start: usize,
        syntax: &ReplySyntax,
    ) -> Option<ParseOutcome> {
        match (self.value_start, lexeme.tag()) {
            _ if lexeme.is_space() => {}
            (Some(value_start), tag) => {
                let before = text.get(value_start..start).and_then(|it| it.strip_suffix('\n'));
                match before.filter(|_| tag == Some(Tag::ParameterEnd)) {
                    Some(value) if self.writer.close(value) => self.value_start = None,
                    Some(_) => return Some(ParseOutcome::text(text.len())),
                    None => self.writer.extend(text.get(value_start..).unwrap_or_default()),
                }
            }
            (None, Some(Tag::Parameter)) => {
                let key = name_in(&text[start..]);
                self.writer.open(key, constrained_types(&self.name, key, syntax));
                self.value_start = Some(text.len() + "\n".len());
            }
            (None, Some(Tag::FunctionEnd)) => {
                let arguments = format!("{}}}", self.partial_call().arguments);
                let call = ParsedCall { name: self.name.clone(), arguments };
                return Some(ParseOutcome { call: Some(call), length: text.len() });
            }
            (None, _) => return Some(ParseOutcome::text(start)),
        }
        None
    }
}
