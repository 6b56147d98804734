//! Writes tools, calls and results as text, for a template that cannot.

use serde_json::{Value, json};

use super::{Tool, ToolCall};
use crate::text::reply::format::{CallBody, CallFormat, ParameterTags, XML_PARAMETERS, harmony};

/// What the system prompt says about the tools.
pub(super) fn instructions(format: &CallFormat, tools: &[Tool]) -> String {
    let arguments = json!({"PARAMETER": "VALUE"});
    let example = calls(format, &[ToolCall { id: None, name: "NAME".into(), arguments }]);
    let list = json(&tools.iter().map(|tool| Value::from(tool.function.clone())).collect());
    let list = format.tools.around(&list);
    format!(
        "You can call the tools that are listed below. To call one, write exactly this, with the \
         tool's name and your arguments:\n{example}\nThen end your message, and the next message \
         will have the result. If you need no tool, answer as usual.\n{list}"
    )
}

pub(in crate::text) fn calls(format: &CallFormat, calls: &[ToolCall]) -> String {
    let call = |it| format.call.around(&body(&format.body, it));
    format.list.around(&calls.iter().map(call).collect::<Vec<_>>().join(format.between_calls))
}

fn body(body: &CallBody, ToolCall { name, arguments, .. }: &ToolCall) -> String {
    match body {
        CallBody::Object { keys } => {
            format!(r#"{{"name": {}, "{}": {}}}"#, json!(name), keys[0], unquoted(arguments))
        }
        CallBody::Named { before, after, .. } => {
            format!("{before}{name}{after}{}", unquoted(arguments))
        }
        CallBody::Xml => {
            format!("<function={name}>{}</function>", parameters(arguments, &XML_PARAMETERS))
        }
        CallBody::KeyValue(tags) => format!("{name}{}", parameters(arguments, tags)),
        CallBody::BareKeys { before, quote } => match arguments.as_str() {
            Some(broken) => format!("{before}{name}{broken}"),
            None => format!("{before}{name}{}", with_bare_keys(arguments, quote)),
        },
        CallBody::Message => harmony::call_header(name) + &unquoted(arguments),
    }
}

/// With the gap that comes before them.
fn parameters(arguments: &Value, ParameterTags { key, value_end, gap }: &ParameterTags) -> String {
    let parameter = |(name, value): (&String, _)| {
        format!("{}{}{value_end}{gap}", key.around(name), unquoted(value))
    };
    match arguments.as_object() {
        Some(all) => format!("{gap}{}", all.iter().map(parameter).collect::<String>()),
        None => format!("{gap}{}{gap}", unquoted(arguments)),
    }
}

fn with_bare_keys(value: &Value, quote: &str) -> String {
    let write = |value| with_bare_keys(value, quote);
    match value {
        Value::String(text) => [quote, text, quote].concat(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(write)).join(",")),
        Value::Object(members) => {
            let member = |(key, value)| format!("{key}:{}", write(value));
            format!("{{{}}}", Vec::from_iter(members.iter().map(member)).join(","))
        }
        scalar => scalar.to_string(),
    }
}

/// A string as it is, and any other value as JSON.
pub(super) fn unquoted(value: &Value) -> String {
    value.as_str().map_or_else(|| json(value), String::from)
}

/// With the spaces that Python puts in, and so the models do too.
pub(super) fn json(value: &Value) -> String {
    let joined = |items: Vec<String>| items.join(", ");
    match value {
        Value::Array(items) => format!("[{}]", joined(items.iter().map(json).collect())),
        Value::Object(members) => {
            let member = |(key, value)| format!("{}: {}", json!(key), json(value));
            format!("{{{}}}", joined(members.iter().map(member).collect()))
        }
        scalar => scalar.to_string(),
    }
}
