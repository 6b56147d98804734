//! Reads a chat completion's conversation.

use serde_json::{Value, json};

use crate::frontends::serve::conversation::{self, content, image_url, returned, text};
use crate::frontends::serve::generation::ParamNames;
use crate::frontends::serve::openai::tool_choice;
use crate::frontends::serve::params::Params;
use crate::text::chat::{
    Conversation, Message, Part, ReasoningEffort, ResponseFormat, Role, Tool, ToolCall,
};
use crate::text::prompt::JsonObject;
use crate::web::http::ApiError;

pub const NAMES: ParamNames =
    ParamNames { messages: "messages", response_format: "response_format" };

pub fn read(params: &mut Params) -> Result<Conversation, ApiError> {
    let messages = params.each("messages", message)?;
    let Some(last) = messages.last() else {
        return Err(params.invalid("messages", "must hold a message"));
    };
    let continues_last_message = params.flag("continue_final_message")?.unwrap_or(false);
    if continues_last_message && last.role != Role::Assistant {
        return Err(params.invalid("continue_final_message", "needs an assistant's message last"));
    }
    params.only("add_generation_prompt", json!(!continues_last_message))?;
    let response_format = conversation::response_format(params.object("response_format")?)?;
    let mut tools = params.each("tools", tool)?;
    Ok(Conversation {
        messages,
        continues_last_message,
        tool_choice: tool_choice::read(params, &mut tools, function_name)?,
        tools,
        is_single_call: params.flag("parallel_tool_calls")? == Some(false),
        // The first is llama.cpp's spelling.
        response_format: params
            .value("json_schema")
            .map_or(response_format, ResponseFormat::Schema),
        reasoning_effort: reasoning_effort(params)?,
        template_arguments: conversation::template_arguments(params)?,
    })
}

fn message(params: &mut Params) -> Result<Message, ApiError> {
    let role = conversation::role(params)?;
    let read = |params: &mut Params| match role {
        Role::Tool => {
            params.ignore_unknown();
            returned(params, part)
        }
        _ => part(params),
    };
    let mut message = match content(params, "content", read)? {
        None if matches!(role, Role::System | Role::User) => {
            return Err(params.invalid("content", "is required"));
        }
        parts => Message::new(role, parts.unwrap_or_default()),
    };
    message.extend(params.optional("refusal", "a string")?.map(Part::Text));
    // Other servers answer with this name, and their clients send it back.
    let reasoning = params.optional("reasoning", "a string")?;
    message.reasoning = params.optional("reasoning_content", "a string")?.or(reasoning);
    message.name = params.optional("name", "a string")?;
    message.call_id = params.optional("tool_call_id", "a string")?;
    message.calls = params.each("tool_calls", call)?;
    // Clients add these to an answer, and send them back with it.
    params.skip(&["annotations", "parsed", "reasoning_details", "thinking_blocks"]);
    params.skip(&["cache_control", "provider_specific_fields"]);
    Ok(message)
}

fn part(params: &mut Params) -> Result<Option<Part>, ApiError> {
    params.skip(&["cache_control"]);
    match params.optional::<String>("type", "a string")?.as_deref() {
        None | Some("text") => text(params, "text"),
        Some("refusal") => text(params, "refusal"),
        Some("image_url") if params.peek("image_url").is_some_and(Value::is_string) => {
            image_url(params, "image_url").map(Some)
        }
        Some("image_url") => {
            let mut image = params.required_object("image_url")?;
            let part = image_url(&mut image, "url")?;
            image.finish().map(|()| Some(part))
        }
        _ => Err(params.unsupported("type", r#"is supported only as "text" or "image_url""#)),
    }
}

fn call(params: &mut Params) -> Result<ToolCall, ApiError> {
    params.only("type", json!("function"))?;
    params.skip(&["index"]);
    let id = params.optional("id", "a string")?;
    let mut function = params.required_object("function")?;
    let name = function.required("name", "a string")?;
    let arguments = ToolCall::parse_arguments(function.value("arguments"));
    function.skip(&["parsed_arguments"]);
    function.finish().map(|()| ToolCall { id, name, arguments })
}

/// The template sees the function as it was sent, as it would under transformers.
fn tool(params: &mut Params) -> Result<Tool, ApiError> {
    params.only("type", json!("function"))?;
    params.skip(&["cache_control"]);
    let function: JsonObject = params.required("function", "an object")?;
    let mut checked = Params::of(&params.path("function"), function.clone().into())?;
    Ok(Tool { function, ..conversation::tool(&mut checked, "parameters")? })
}

fn function_name(params: &mut Params) -> Result<String, ApiError> {
    params.required_object("function")?.required("name", "a string")
}

/// Besides OpenAI's spelling there are OpenRouter's, DeepSeek's and Qwen's.
fn reasoning_effort(params: &mut Params) -> Result<Option<ReasoningEffort>, ApiError> {
    let mut effort = conversation::effort(params, "reasoning_effort")?;
    let mut is_on = params.flag("enable_thinking")?;
    if let Some(mut reasoning) = params.object("reasoning")? {
        effort = effort.or(conversation::effort(&mut reasoning, "effort")?);
        is_on = is_on.or(reasoning.flag("enabled")?);
    }
    if let Some(mut thinking) = params.object("thinking")? {
        is_on = Some(thinking.required::<String>("type", "a string")? != "disabled");
    }
    Ok(match is_on {
        Some(false) => Some(ReasoningEffort::None),
        Some(true) => effort.or(Some(ReasoningEffort::Medium)),
        None => effort,
    })
}
