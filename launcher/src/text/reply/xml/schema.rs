//! Types a parameter by the tool's schema: values are not quoted, so nothing else tells 7 from "7".

use std::collections::HashSet;

use serde_json::Value;

use crate::text::json_type::{type_named, type_of};
use crate::text::reply::json::escape_controls;

/// Names of JSON types, with integers as numbers. None at all stands for any.
pub(super) type Types = HashSet<&'static str>;

/// `schema` describes the tool's parameters.
pub(super) fn parameter_types(key: &str, schema: &Value) -> Types {
    types_of(&schema["properties"][key], schema)
}

/// A value is a string unless it reads as another of `types`, or as any other if none is known.
pub(super) fn as_json(text: &str, types: &Types) -> String {
    // The template shows the model earlier calls with Python's literals.
    let literal = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let literal = escape_controls(literal);
    match serde_json::from_str(&literal).as_ref().map(type_of) {
        Ok(found) if found != "string" && (types.is_empty() || types.contains(found)) => literal,
        _ => Value::from(text).to_string(),
    }
}

/// The types that `schema` allows, with integers as numbers. References point into `root`.
fn types_of<'a>(schema: &'a Value, root: &'a Value) -> Types {
    let items = |list: &'a Value| list.as_array().into_iter().flatten();
    let mut types = HashSet::new();
    let mut followed = HashSet::new();
    let mut schemas = vec![schema];
    while let Some(schema) = schemas.pop() {
        let named = items(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str);
        // A type that JSON lacks leaves the value a string.
        types.extend(named.map(|name| type_named(name).unwrap_or("string")));
        for value in items(&schema["enum"]).chain(schema.get("const")) {
            types.insert(type_of(value));
        }
        schemas.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(|key| items(&schema[key])));
        if let Some(pointer) = schema["$ref"].as_str().and_then(|target| target.strip_prefix('#'))
            && followed.insert(pointer)
        {
            schemas.extend(root.pointer(pointer));
        }
    }
    types
}
