//! OpenAI's messages and tools, as chat templates expect them.

use serde_json::{Value, json};

use crate::frontends::serve::params::Params;
use crate::text::llm::{ChatEncoder, ContentPart};
use crate::text::prompt::{Entries, Json, JsonObject};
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

/// The messages as the encoder's templates expect them, and their images.
pub fn read(
    params: &mut Params,
    encoder: ChatEncoder,
) -> Result<(Vec<Entries>, Vec<ImageFile>), ApiError> {
    let mut images = Vec::new();
    let messages = params.each("messages", |params| message(params, encoder, &mut images))?;
    if messages.is_empty() {
        return Err(params.invalid("messages", "must hold a message"));
    }
    Ok((with_one_system_prompt(messages).into_iter().map(entries).collect(), images))
}

/// Merges leading system messages. Templates allow only one, and clients often send two.
fn with_one_system_prompt(mut messages: Vec<Value>) -> Vec<Value> {
    let leading = messages.iter().take_while(|message| message["role"] == "system").count();
    if leading > 1 {
        let contents = messages.drain(..leading).map(|mut message| message["content"].take());
        let contents: Vec<_> = contents.collect();
        let content = match contents.iter().map(Value::as_str).collect::<Option<Vec<_>>>() {
            Some(texts) => texts.join("\n\n").into(),
            None => {
                contents.iter().filter_map(Value::as_array).flatten().cloned().collect::<Value>()
            }
        };
        messages.insert(0, json!({"role": "system", "content": content}));
    }
    messages
}

fn message(
    params: &mut Params,
    encoder: ChatEncoder,
    images: &mut Vec<ImageFile>,
) -> Result<Value, ApiError> {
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
    let parts = match content(params, encoder.takes_images().then_some(images))? {
        None if role != "assistant" => return Err(params.invalid("content", "is required")),
        // Templates search and join the content even beside tool calls.
        parts => parts.unwrap_or_default(),
    };
    let content = encoder.content(parts);
    let mut message = json!({"role": role, "content": content});
    // Other servers answer with this name, and their clients send it back.
    if let Some(text) = params.optional::<String>("reasoning", "a string")? {
        message["reasoning_content"] = text.into();
    }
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
    params.skip(&["cache_control", "provider_specific_fields"]);
    Ok(message)
}

/// Adjacent text parts are joined by line breaks. With no `images`, an image is refused.
fn content(
    params: &mut Params,
    mut images: Option<&mut Vec<ImageFile>>,
) -> Result<Option<Vec<ContentPart>>, ApiError> {
    if !params.is_list("content") {
        let text = params.optional("content", "a string or a list of parts")?;
        return Ok(text.map(|text| vec![ContentPart::Text(text)]));
    }
    let mut parts = Vec::new();
    for part in params.each("content", |params| part(params, images.as_deref_mut()))? {
        match (parts.last_mut(), part) {
            (Some(ContentPart::Text(lines)), ContentPart::Text(line)) => {
                lines.extend(["\n", &line])
            }
            (_, part) => parts.push(part),
        }
    }
    Ok(Some(parts))
}

fn part(params: &mut Params, images: Option<&mut Vec<ImageFile>>) -> Result<ContentPart, ApiError> {
    params.skip(&["cache_control"]);
    let why = match (params.optional::<String>("type", "a string")?.as_deref(), images) {
        (None | Some("text"), _) => {
            return params.required("text", "a string").map(ContentPart::Text);
        }
        (Some("image_url"), Some(images)) => {
            images.push(image(params)?);
            return Ok(ContentPart::Image);
        }
        (Some("image_url"), None) => "is image_url, but this model reads only text",
        _ => r#"is supported only as "text" or "image_url""#,
    };
    Err(ApiError::unsupported(&params.path("type"), why))
}

/// The file's own bytes say what it is, whatever media type the URL gives.
fn image(params: &mut Params) -> Result<ImageFile, ApiError> {
    let image = params.object("image_url")?;
    let mut image = image.ok_or_else(|| params.invalid("image_url", "is required"))?;
    let url: String = image.required("url", "a string")?;
    image.only("detail", json!("auto"))?;
    let data = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,"));
    let (_, base64) = data.ok_or_else(|| {
        let why = "must be a data URL, as in data:image/png;base64,…; nothing is fetched";
        ApiError::unsupported(&image.path("url"), why)
    })?;
    // The base64 command breaks its output into lines.
    let file = ImageFile::from_base64(&base64.replace(['\r', '\n'], ""), DecodeMode::Displayed);
    let file = file.map_err(|error| image.invalid("url", error))?;
    image.finish().map(|()| file)
}

fn call(params: &mut Params) -> Result<Value, ApiError> {
    params.only("type", json!("function"))?;
    params.skip(&["index"]);
    let id: Option<String> = params.optional("id", "a string")?;
    let function = params.object("function")?;
    let mut function = function.ok_or_else(|| params.invalid("function", "is required"))?;
    let name: String = function.required("name", "a string")?;
    let arguments = match function.value("arguments") {
        Some(Value::String(text)) if text.trim().is_empty() => json!({}),
        // A model's own mistake stays in the history, as it was written.
        Some(Value::String(text)) => serde_json::from_str(&text).unwrap_or(text.into()),
        other => other.unwrap_or(json!({})),
    };
    function.skip(&["parsed_arguments"]);
    function.finish()?;
    Ok(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}))
}

/// The tools that the model may call.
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
    if checked.flag("strict")? == Some(true) {
        let why =
            "is not supported, since decoding is not constrained to the schema; set it to false";
        return Err(ApiError::unsupported(&checked.path("strict"), why));
    }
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
