//! OpenAI's messages and tools, as chat templates expect them.

use serde_json::{Value, json};

use super::params::Params;
use crate::http::ApiError;
use crate::prompt::{Entries, Json, JsonObject};

/// These steer `apply_chat_template` itself, and a template of the client's own would be code.
const RESERVED_ARGUMENTS: [&str; 6] =
    ["chat_template", "conversation", "conversations", "messages", "self", "tools"];

pub fn messages(params: &mut Params) -> Result<Vec<Entries>, ApiError> {
    let messages = params.each("messages", message)?;
    if messages.is_empty() {
        return Err(params.invalid("messages", "must hold a message"));
    }
    Ok(messages)
}

fn message(params: &mut Params) -> Result<Entries, ApiError> {
    let role = match params.required::<String>("role", "a string")?.as_str() {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        "tool" => "tool",
        _ => {
            return Err(
                params.invalid("role", "must be system, developer, user, assistant or tool")
            );
        }
    };
    let content = match content(params)? {
        None if role != "assistant" => return Err(params.invalid("content", "is required")),
        // Templates search and join it even beside tool calls.
        content => content.unwrap_or_default(),
    };
    let mut message = json!({"role": role, "content": content});
    for name in ["name", "tool_call_id", "reasoning_content"] {
        if let Some(text) = params.optional::<String>(name, "a string")? {
            message[name] = text.into();
        }
    }
    let calls = params.each("tool_calls", call)?;
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    params.only("annotations", json!([]))?;
    Ok(entries(message))
}

fn content(params: &mut Params) -> Result<Option<String>, ApiError> {
    if params.is_list("content") {
        return params.each("content", part).map(|parts| Some(parts.join("\n")));
    }
    params.optional("content", "a string or a list of parts")
}

fn part(params: &mut Params) -> Result<String, ApiError> {
    params.only("type", json!("text"))?;
    params.required("text", "a string")
}

fn call(params: &mut Params) -> Result<Value, ApiError> {
    params.only("type", json!("function"))?;
    params.skip(&["index"]);
    let id: Option<String> = params.optional("id", "a string")?;
    let function = params.object("function")?;
    let mut function = function.ok_or_else(|| params.invalid("function", "is required"))?;
    let name: String = function.required("name", "a string")?;
    let arguments = match function.value("arguments") {
        Some(Value::String(text)) if text.trim().is_empty() => Some(json!({})),
        Some(Value::String(text)) => serde_json::from_str(&text).ok(),
        other => other.or(Some(json!({}))),
    };
    let arguments = arguments.filter(Value::is_object);
    let arguments =
        arguments.ok_or_else(|| function.invalid("arguments", "must hold a JSON object"))?;
    function.skip(&["parsed_arguments"]);
    function.finish()?;
    Ok(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}))
}

/// Those that the model may call.
pub fn tools(params: &mut Params) -> Result<Vec<Value>, ApiError> {
    let tools = params.each("tools", tool)?;
    match params.value("tool_choice") {
        None => Ok(tools),
        Some(choice) if choice == "auto" => Ok(tools),
        Some(choice) if choice == "none" => Ok(Vec::new()),
        Some(_) => {
            Err(ApiError::unsupported("tool_choice", r#"is supported only as "auto" or "none""#))
        }
    }
}

fn tool(params: &mut Params) -> Result<Value, ApiError> {
    params.only("type", json!("function"))?;
    let function: JsonObject = params.required("function", "an object")?;
    let mut checked = Params::of(&params.path("function"), function.clone().into())?;
    checked.required::<String>("name", "a string")?;
    // Nothing holds the model to the schema.
    checked.only("strict", json!(false))?;
    Ok(json!({"type": "function", "function": function}))
}

pub fn template_arguments(params: &mut Params) -> Result<Entries, ApiError> {
    const NAME: &str = "chat_template_kwargs";
    let arguments: JsonObject = params.optional(NAME, "an object")?.unwrap_or_default();
    match RESERVED_ARGUMENTS.iter().find(|&&name| arguments.contains_key(name)) {
        Some(name) => Err(ApiError::unsupported(&format!("{NAME}.{name}"), "is not supported")),
        None => Ok(entries(arguments.into())),
    }
}

pub fn entries(object: Value) -> Entries {
    match object.into() {
        Json::Object(entries) => entries,
        _ => Entries::new(),
    }
}
