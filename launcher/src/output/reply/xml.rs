//! `<function=NAME><parameter=KEY>VALUE</parameter></function>`, the call of Qwen3-Coder and Qwen3.5.
//!
//! Values are not quoted, so only the tool's schema tells the number 7 from the string "7".

use std::collections::HashSet;

use serde_json::Value;

pub(super) const PARAMETER: &str = "<parameter=";
pub(super) const PARAMETER_END: &str = "</parameter>";

/// The call's name, and its arguments as JSON.
pub(super) fn parse(body: &str, tools: &[Value]) -> Option<(String, String)> {
    let function = body.strip_prefix("<function=")?.strip_suffix("</function>")?;
    let (name, mut rest) = split_off_name(function)?;
    let tool = tools.iter().map(|tool| &tool["function"]).find(|tool| tool["name"] == name);
    let parameters = tool.map_or(&Value::Null, |tool| &tool["parameters"]);

    let mut members = Vec::new();
    while !rest.trim_start().is_empty() {
        let (key, after_key) = split_off_name(rest.trim_start().strip_prefix(PARAMETER)?)?;
        let (text, after_value) = after_key.split_once(PARAMETER_END)?;
        // The template puts a value on lines of its own; any other whitespace belongs to it.
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        let value = as_json(text, &types_of(&parameters["properties"][key], parameters));
        members.push(format!("{}: {value}", Value::from(key)));
        rest = after_value;
    }
    Some((name.into(), format!("{{{}}}", members.join(", "))))
}

fn split_off_name(text: &str) -> Option<(&str, &str)> {
    let (name, rest) = text.split_once('>')?;
    (!name.contains(['<', '\n'])).then_some((name.trim(), rest))
}

/// A value is a string unless it reads as another of `types`, or as any other if none is known.
fn as_json(text: &str, types: &HashSet<&str>) -> String {
    // The template shows the model earlier calls in Python's spelling.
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
