//! Writes a call's parameters as a JSON object, while their values are still arriving.

use std::collections::HashSet;

use serde_json::Value;

use super::schema::{Types, as_json};
use crate::text::reply::json::JsonCursor;

/// What a value is known to be.
#[derive(Clone, Copy, Debug, Default)]
enum Kind {
    #[default]
    Undecided,
    String,
    /// A list or an object that is still open.
    Container(JsonCursor),
    /// Only its end will tell.
    Held,
}

#[derive(Clone, Debug, Default)]
pub(super) struct ArgumentsWriter {
    /// Everything so far, without the last `}`.
    pub json: String,
    keys: HashSet<String>,
    /// What the open value may be. `None` if it is written as JSON already.
    types: Option<Types>,
    kind: Kind,
    /// Where the open value starts in `json`, and how much of its text has been written there.
    value_start: usize,
    written: usize,
}

impl ArgumentsWriter {
    pub fn has_key(&self, key: &str) -> bool {
        self.keys.contains(key)
    }

    pub fn open(&mut self, key: &str, types: Option<Types>) {
        self.json += if self.keys.is_empty() { "{" } else { ", " };
        self.json += &format!("{}: ", Value::from(key));
        self.keys.insert(key.into());
        (self.types, self.kind) = (types, Kind::Undecided);
        (self.value_start, self.written) = (self.json.len(), 0);
    }

    /// `text` is a longer start of the open value, and does not end with whitespace.
    pub fn extend(&mut self, text: &str) {
        if matches!(self.kind, Kind::Undecided) {
            self.decide(text);
        }
        let new = &text[self.written..];
        match &mut self.kind {
            Kind::Undecided | Kind::Held => return,
            Kind::String => {
                let quoted = Value::from(new).to_string();
                self.json += &quoted[1..quoted.len() - 1];
            }
            Kind::Container(cursor) => {
                for character in new.chars() {
                    cursor.copy(character, &mut self.json);
                    // Anything more could close the arguments.
                    if cursor.objects + cursor.lists == 0 && !cursor.is_in_string {
                        self.kind = Kind::Held;
                        break;
                    }
                }
            }
        }
        self.written = text.len();
    }

    /// Ends the open value, whose whole text this is. False if it is not what it began as.
    pub fn close(&mut self, text: &str) -> bool {
        let value = self.types.as_ref().map_or_else(|| text.trim().into(), |it| as_json(text, it));
        let rest = value.strip_prefix(&self.json[self.value_start..]);
        rest.inspect(|rest| self.json += rest).is_some()
    }

    fn decide(&mut self, text: &str) {
        const LONGEST_WORD: usize = "false".len();
        let words = text.trim_start();
        let looks_like = match words.chars().next() {
            None => return,
            Some('{') => "object",
            Some('[') => "array",
            Some('-' | '0'..='9') => "number",
            Some('t' | 'T' | 'f' | 'F') if words.len() <= LONGEST_WORD => "boolean",
            Some('n' | 'N') if words.len() <= LONGEST_WORD => "null",
            Some(_) => "string",
        };
        let may_be = |name| self.types.as_ref().is_none_or(|it| it.is_empty() || it.contains(name));
        let is_json = self.types.is_none();
        self.kind = match looks_like {
            _ if is_json && !words.starts_with(['{', '[', '"']) => Kind::Held,
            _ if is_json => Kind::Container(JsonCursor::default()),
            "string" => Kind::String,
            other if !may_be(other) => Kind::String,
            "boolean" | "null" => Kind::Undecided,
            "object" | "array" if !may_be("string") => Kind::Container(JsonCursor::default()),
            _ => Kind::Held,
        };
        match self.kind {
            Kind::String => self.json.push('"'),
            Kind::Container(_) => self.written = text.len() - words.len(),
            _ => {}
        }
    }
}
