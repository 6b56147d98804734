//! The types of JSON values, as JSON Schema names them. Integers count as numbers.

use serde_json::Value;

pub const TYPES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];

/// The one of [`TYPES`] that a schema means by `name`.
pub fn type_named(name: &str) -> Option<&'static str> {
    let name = if name == "integer" { "number" } else { name };
    TYPES.into_iter().find(|&known| known == name)
}

pub fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
