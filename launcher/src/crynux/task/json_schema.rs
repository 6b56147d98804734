//! The limits on a JSON schema that a task carries. What the schema says is not checked.

use super::TaskError;
use super::fields::Field;
use crate::text::prompt::python::{json_float, json_string};
use crate::text::prompt::{Entries, Json};

const MAX_BYTES: usize = 65_536;
const MAX_DEPTH: usize = 32;
const MAX_PROPERTIES: usize = 1024;

#[derive(Default)]
struct Size {
    /// As compact JSON in UTF-8.
    bytes: usize,
    /// The schema itself is at depth 1, and a scalar has a level of its own.
    depth: usize,
    /// The entries of all objects that are the value of a key `properties`.
    properties: usize,
}

pub(super) fn read(field: Field) -> Result<Json, TaskError> {
    let too_large = field.expected(&format!(
        "at most {MAX_BYTES} bytes long and {MAX_DEPTH} levels deep, with at most \
         {MAX_PROPERTIES} properties"
    ));
    let schema = Json::Object(field.object()?);
    if schema.holds_huge_integer() {
        return Err(TaskError::unsupported("an integer wider than 128 bits in a JSON schema"));
    }
    let mut size = Size::default();
    size.add(&schema, 1);
    let fits =
        size.bytes <= MAX_BYTES && size.depth <= MAX_DEPTH && size.properties <= MAX_PROPERTIES;
    if fits { Ok(schema) } else { Err(too_large) }
}

impl Size {
    fn add(&mut self, value: &Json, depth: usize) {
        let brackets_and_commas = |items: usize| 2 + items.saturating_sub(1);
        self.depth = self.depth.max(depth);
        self.bytes += match value {
            Json::Null => "null".len(),
            Json::Bool(flag) => flag.to_string().len(),
            Json::Integer(integer) => integer.to_string().len(),
            Json::Huge { .. } => unreachable!("a schema with one has been refused"),
            Json::Float(float) => json_float(*float).len(),
            Json::String(text) => json_string(text, false).len(),
            Json::List(items) => {
                items.iter().for_each(|item| self.add(item, depth + 1));
                brackets_and_commas(items.len())
            }
            Json::Object(entries) => {
                self.add_entries(entries, depth + 1);
                brackets_and_commas(entries.len())
            }
        };
    }

    fn add_entries(&mut self, entries: &Entries, depth: usize) {
        for (key, value) in entries {
            if let ("properties", Json::Object(properties)) = (key.as_str(), value) {
                self.properties += properties.len();
            }
            self.bytes += json_string(key, false).len() + ":".len();
            self.add(value, depth);
        }
    }
}
