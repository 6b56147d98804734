//! The arguments that are certain while a call is still open, however `parameters` splits it later.
//!
//! That holds for as long as the call is well formed and no value has a tag in it. From the first
//! tag that is out of place, the rest waits for the call's end.

use serde_json::Value;

use super::parameters::{TagSpan, without_line_breaks};
use super::schema::parameter_types;
use super::writer::ArgumentsWriter;
use crate::text::reply::lexer::Tag;

#[derive(Clone, Debug, Default)]
pub(super) struct Preview {
    writer: ArgumentsWriter,
    /// The index of the tag that opened the current value.
    open: usize,
    is_stalled: bool,
}

impl Preview {
    pub fn arguments(&self) -> &str {
        &self.writer.json
    }

    /// Called after each tag or character but whitespace, from the first parameter on.
    pub fn advance<'a>(&mut self, text: &str, tags: &[TagSpan], schema: impl Fn() -> &'a Value) {
        if self.is_stalled {
            return;
        }
        match &tags[self.open..] {
            [first] if self.writer.json.is_empty() => self.open_value(first.name(text), schema()),
            [open] => {
                let value = &text[open.span.end..];
                self.writer.extend(value.strip_prefix('\n').unwrap_or(value));
            }
            [_, close] if close.tag == Tag::ParameterEnd => {}
            [open, close, next]
                if next.tag == Tag::Parameter
                    && next.follows_tag
                    && (close.starts_line || !open.ends_line(text))
                    && !self.writer.has_key(next.name(text))
                    && self
                        .writer
                        .close(without_line_breaks(&text[open.span.end..close.span.start])) =>
            {
                self.open += 2;
                self.open_value(next.name(text), schema());
            }
            _ => self.is_stalled = true,
        }
    }

    fn open_value(&mut self, key: &str, schema: &Value) {
        self.writer.open(key, Some(parameter_types(key, schema)));
    }
}
