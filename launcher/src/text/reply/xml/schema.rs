//! Types a parameter by the tool's schema: values are not quoted, so nothing else tells 7 from "7".

use std::collections::HashSet;

use serde_json::Value;

/// Names of JSON types, with integers as numbers. None at all stands for any.
pub(super) type Types = HashSet<&'static str>;

const TYPES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];

/// `schema` describes the tool's parameters.
pub(super) fn parameter_types(key: &str, schema: &Value) -> Types {
    let named = types_of(&schema["properties"][key], schema);
    // A type that JSON lacks leaves the value a string.
    let known = |name| TYPES.into_iter().find(|&it| it == name).unwrap_or("string");
    named.into_iter().map(known).collect()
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
    match serde_json::from_str(literal).as_ref().map(type_of) {
        Ok(found) if found != "string" && (types.is_empty() || types.contains(found)) => {
            literal.into()
        }
        _ => Value::from(text).to_string(),
    }
}

/// The types that `schema` allows, with integers as numbers. References point into `root`.
fn types_of<'a>(schema: &'a Value, root: &'a Value) -> HashSet<&'a str> {
    let items = |list: &'a Value| list.as_array().into_iter().flatten();
    let mut types = HashSet::new();
    let mut followed = HashSet::new();
    let mut schemas = vec![schema];
    while let Some(schema) = schemas.pop() {
        let named = items(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str);
        types.extend(named.map(|name| if name == "integer" { "number" } else { name }));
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

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
