//! Reads the parts of a conversation that several APIs write alike.

use serde_json::Value;

use super::params::Params;
use crate::text::chat::{Part, ReasoningEffort, ResponseFormat, Role, Tool};
use crate::text::prompt::{Entries, JsonObject};
use crate::text::vision_input::{DecodeMode, ImageFile};
use crate::web::http::ApiError;

/// These control `apply_chat_template` itself, and a template of the client's own would be code.
const RESERVED_ARGUMENTS: &[&str] = &[
    "chat_template",
    "continue_final_message",
    "conversation",
    "conversations",
    "max_length",
    "messages",
    "padding",
    "return_assistant_tokens_mask",
    "return_dict",
    "return_tensors",
    "self",
    "tokenize",
    "tokenizer_kwargs",
    "tools",
    "truncation",
];

/// A namespace is copied into the name of each of its tools.
const MAX_NAME_BYTES: usize = 256;

/// Reads the name of a tool or of a namespace.
pub fn name(params: &mut Params, key: &str) -> Result<String, ApiError> {
    match params.required::<String>(key, "a string")? {
        name if name.len() > MAX_NAME_BYTES => {
            Err(params.invalid(key, format!("may have {MAX_NAME_BYTES} bytes at most")))
        }
        name => Ok(name),
    }
}

pub fn role(params: &mut Params) -> Result<Role, ApiError> {
    match params.required::<String>("role", "a string")?.as_str() {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" => Ok(Role::Tool),
        _ => Err(params.invalid("role", "must be system, developer, user, assistant or tool")),
    }
}

/// Content that is a string, or a list whose items `read` makes parts of.
pub fn content(
    params: &mut Params,
    name: &str,
    read: impl FnMut(&mut Params) -> Result<Option<Part>, ApiError>,
) -> Result<Option<Vec<Part>>, ApiError> {
    if params.is_list(name) {
        return Ok(Some(params.each(name, read)?.into_iter().flatten().collect()));
    }
    Ok(params.optional(name, "a string or a list of parts")?.map(|text| vec![Part::Text(text)]))
}

/// Reads a part that a tool has returned. An agent cannot take it out of its history, so refusing
/// an attachment would end the session.
pub fn returned(
    params: &mut Params,
    read: impl FnOnce(&mut Params) -> Result<Option<Part>, ApiError>,
) -> Result<Option<Part>, ApiError> {
    let kind = params.peek("type").and_then(Value::as_str);
    let is_attachment =
        kind.is_some_and(|kind| !kind.ends_with("text") && !kind.starts_with("tool"));
    match read(params) {
        Err(_) if is_attachment => {
            Ok(Some(Part::Text("[An attachment, which you cannot read.]".into())))
        }
        outcome => outcome,
    }
}

pub fn text(params: &mut Params, name: &str) -> Result<Option<Part>, ApiError> {
    Ok(Some(Part::Text(params.required(name, "a string")?)))
}

/// The file's own bytes say what it is, whatever media type the URL gives.
pub fn image_url(params: &mut Params, name: &str) -> Result<Part, ApiError> {
    let url: String = params.required(name, "a string")?;
    // The model's own processor decides how finely it sees an image.
    params.skip(&["detail"]);
    let data = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,"));
    let (_, base64) = data.ok_or_else(|| {
        let why = "must be a data URL, as in data:image/png;base64,…; nothing is fetched";
        ApiError::unsupported(&params.path(name), why)
    })?;
    image(base64, &params.path(name))
}

pub fn image(base64: &str, param: &str) -> Result<Part, ApiError> {
    // The base64 command breaks its output into lines.
    let file = ImageFile::from_base64(&base64.replace(['\r', '\n'], ""), DecodeMode::Displayed);
    file.map(Part::Image).map_err(|error| ApiError::invalid(param, error))
}

/// A tool whose keys stand side by side, with its JSON Schema under `schema_name`.
pub fn tool(params: &mut Params, schema_name: &str) -> Result<Tool, ApiError> {
    let name = name(params, "name")?;
    let description = params.optional("description", "a string")?;
    let parameters = params.optional::<JsonObject>(schema_name, "an object")?.map(Value::from);
    let is_strict = params.flag("strict")?.unwrap_or(false);
    Ok(Tool { is_strict, ..Tool::new(name, description, parameters) })
}

/// What the model is told when its search for tools has found these.
pub fn found_tools(names: &[String]) -> Part {
    Part::Text(match names {
        [] => "No tool was found.".into(),
        _ => format!("You can now call {}.", names.join(", ")),
    })
}

/// A response format with a `type`. Chat completions have the schema one level further down.
pub fn response_format(format: Option<Params>) -> Result<ResponseFormat, ApiError> {
    let Some(mut format) = format else { return Ok(ResponseFormat::Text) };
    let kind: String = format.required("type", "a string")?;
    let mut nested = format.object("json_schema")?;
    let holder = nested.as_mut().unwrap_or(&mut format);
    // A schema is always enforced.
    holder.skip(&["name", "strict"]);
    let (mut schema, description) = (holder.value("schema"), holder.value("description"));
    if let (Some(Value::Object(schema)), Some(description)) = (&mut schema, description) {
        schema.entry("description").or_insert(description);
    }
    let read = match (kind.as_str(), schema) {
        ("text", _) => ResponseFormat::Text,
        // llama.cpp takes a schema beside json_object.
        ("json_object" | "json_schema", Some(schema)) => ResponseFormat::Schema(schema),
        ("json_object", None) => ResponseFormat::Json,
        ("json_schema", None) => return Err(holder.invalid("schema", "is required")),
        _ => return Err(format.invalid("type", "must be text, json_object or json_schema")),
    };
    nested.into_iter().chain([format]).try_for_each(Params::finish).map(|()| read)
}

pub fn effort(params: &mut Params, name: &str) -> Result<Option<ReasoningEffort>, ApiError> {
    params.optional(name, "none, minimal, low, medium, high, xhigh or max")
}

pub fn template_arguments(params: &mut Params) -> Result<Entries, ApiError> {
    const NAME: &str = "chat_template_kwargs";
    let arguments: JsonObject = params.optional(NAME, "an object")?.unwrap_or_default();
    match RESERVED_ARGUMENTS.iter().find(|&&name| arguments.contains_key(name)) {
        Some(name) => Err(ApiError::unsupported(&format!("{NAME}.{name}"), "is not supported")),
        None => Ok(arguments.into_iter().map(|(name, value)| (name, value.into())).collect()),
    }
}
