//! The parts of an LLM task that only the strict schema has.

use std::collections::HashSet;

use super::fields::{Field, Fields};
use super::quantization::QuantizationConfig;
use super::{LlmTask, TaskError, json_schema};
use crate::text::prompt::{Entries, Json};

enum ToolChoice {
    Mode(&'static str),
    Named(String),
}

/// Reads the keys that are left of a task. It refuses what is not supported last, since an invalid
/// task must be called so.
pub(super) fn read_own_keys(mut fields: Fields, task: &mut LlmTask) -> Result<(), TaskError> {
    fields.required("version")?.non_empty_string()?;
    task.revision = fields.nullable("revision", Field::non_empty_string)?;
    let choice = fields.nullable("tool_choice", tool_choice)?;
    let has_format = fields.nullable("response_format", check_response_format)?.is_some();
    let quantization = fields.nullable("quantization_config", QuantizationConfig::read)?;
    fields.refuse_unread()?;

    let tools = task.tools.iter().flatten().flatten();
    let functions: Vec<_> = tools.filter(|(key, _)| key == "function").map(|(_, it)| it).collect();
    check_names(&functions, choice.as_ref())?;
    let has_strict_tool = functions.iter().any(|it| it.get("strict") == Some(&Json::Bool(true)));
    task.tool_choice = match choice {
        None => None,
        Some(ToolChoice::Mode(mode @ ("none" | "auto"))) => Some(mode),
        Some(_) => return Err(TaskError::unsupported("a tool_choice that forces a call")),
    };
    task.quantization = quantization.map(|config| config.resolve(task.dtype)).transpose()?;
    let unsupported = [
        ("a strict tool", has_strict_tool && task.tool_choice != Some("none")),
        ("response_format", has_format),
    ];
    match unsupported.into_iter().find(|&(_, is_used)| is_used) {
        Some((feature, _)) => Err(TaskError::unsupported(feature)),
        None => Ok(()),
    }
}

fn check_names(functions: &[&Json], choice: Option<&ToolChoice>) -> Result<(), TaskError> {
    let names: HashSet<_> = functions.iter().filter_map(|it| it.get("name")?.as_str()).collect();
    Err(TaskError::invalid(match choice {
        _ if names.len() < functions.len() => "tools must have different names",
        Some(ToolChoice::Mode("required")) if names.is_empty() => {
            "tool_choice is required, but there are no tools"
        }
        Some(ToolChoice::Named(name)) if !names.contains(name.as_str()) => {
            "tool_choice must name one of the tools"
        }
        _ => return Ok(()),
    }))
}

/// A tool as a template sees it, with its keys in the schema's order.
pub(super) fn tool(field: Field) -> Result<Entries, TaskError> {
    let mut function = function_of(field)?;
    let keys = [
        ("name", Some(Json::String(function.required("name")?.non_empty_string()?))),
        ("description", function.optional("description", Field::string)?.map(Json::String)),
        ("parameters", function.optional("parameters", json_schema::read)?),
        ("strict", function.optional("strict", Field::boolean)?.map(Json::Bool)),
    ];
    function.refuse_unread()?;
    let given = keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect();
    let kind = Json::String("function".into());
    Ok(vec![("type".into(), kind), ("function".into(), Json::Object(given))])
}

/// Reads `{"type": "function", "function": …}`.
fn function_of(field: Field) -> Result<Fields, TaskError> {
    let mut fields = field.fields()?;
    fields.required("type")?.one_of(&["function"])?;
    let function = fields.required("function")?;
    fields.refuse_unread()?;
    function.fields()
}

fn tool_choice(field: Field) -> Result<ToolChoice, TaskError> {
    if !matches!(field.value, Json::Object(_)) {
        return field.one_of(&["none", "auto", "required"]).map(ToolChoice::Mode);
    }
    let mut function = function_of(field)?;
    let name = function.required("name")?.non_empty_string()?;
    function.refuse_unread()?;
    Ok(ToolChoice::Named(name))
}

fn check_response_format(field: Field) -> Result<(), TaskError> {
    let mut fields = field.fields()?;
    if fields.required("type")?.one_of(&["json_object", "json_schema"])? == "json_schema" {
        let mut definition = fields.required("json_schema")?.fields()?;
        definition.required("name")?.non_empty_string()?;
        definition.optional("description", Field::string)?;
        json_schema::read(definition.required("schema")?)?;
        definition.optional("strict", Field::boolean)?;
        definition.refuse_unread()?;
    }
    fields.refuse_unread()
}
