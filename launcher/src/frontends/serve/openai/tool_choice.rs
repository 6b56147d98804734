//! `tool_choice`, in chat completions and in the Responses API.

use std::collections::HashSet;

use serde_json::Value;

use crate::frontends::serve::params::Params;
use crate::text::chat::{Tool, ToolChoice};
use crate::web::http::ApiError;

const NAME: &str = "tool_choice";
const RULE: &str = "must be auto, none, required, or an object of type function or allowed_tools";

/// `read_name` reads how the API names one tool. Tools that are not allowed leave `tools`.
pub fn read(
    params: &mut Params,
    tools: &mut Vec<Tool>,
    read_name: fn(&mut Params) -> Result<String, ApiError>,
) -> Result<ToolChoice, ApiError> {
    if !params.peek(NAME).is_some_and(Value::is_object) {
        return mode(params.value(NAME)).ok_or_else(|| params.invalid(NAME, RULE));
    }
    let mut choice = params.required_object(NAME)?;
    choice.ignore_unknown();
    match choice.optional::<String>("type", "a string")?.as_deref() {
        None | Some("function" | "custom") => read_name(&mut choice).map(ToolChoice::Named),
        Some("allowed_tools") => {
            let mut allowed = choice.object("allowed_tools")?.unwrap_or(choice);
            let names = HashSet::<_>::from_iter(allowed.each("tools", read_name)?);
            tools.retain(|tool| names.contains(tool.name()));
            mode(allowed.value("mode"))
                .ok_or_else(|| allowed.invalid("mode", "must be auto or required"))
        }
        Some(_) => Err(params.invalid(NAME, RULE)),
    }
}

fn mode(mode: Option<Value>) -> Option<ToolChoice> {
    match mode.as_ref().map_or(Some("auto"), Value::as_str)? {
        "auto" => Some(ToolChoice::Auto),
        "none" => Some(ToolChoice::None),
        // The second is Mistral's word.
        "required" | "any" => Some(ToolChoice::Required),
        _ => None,
    }
}
