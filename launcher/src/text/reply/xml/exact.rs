//! Reads a call that a grammar has constrained, in which `</parameter>` ends a value exactly when
//! it starts a line.

use super::form::{ValueForm, resolve};
use super::schema::{Types, parameter_types};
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
                self.writer.open(key, self.types(key, syntax));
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

    /// What a parameter's text may stand for, unless it is JSON.
    fn types(&self, key: &str, syntax: &ReplySyntax) -> Option<Types> {
        let root = syntax.parameters(&self.name);
        if syntax.tool(&self.name).is_some_and(|tool| tool.is_enforced) {
            let declared = resolve(root)["properties"].get(key);
            return declared.map_or(ValueForm::Any, |schema| ValueForm::of(schema, root)).types();
        }
        // The text is free, so it may be no more than a string.
        let mut types = parameter_types(key, root);
        types.extend((!types.is_empty()).then_some("string"));
        Some(types)
    }
}
