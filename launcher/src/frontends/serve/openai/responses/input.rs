//! Reads `instructions` and the items of `input` as messages.

use serde_json::json;

use super::NOTHING_IS_STORED;
use super::output::is_reasoning_id;
use super::tools::{self, Toolset};
use crate::frontends::serve::conversation::{self, content, image_url, returned, text};
use crate::frontends::serve::params::Params;
use crate::text::chat::{Message, Part, Role, ToolCall};
use crate::web::http::ApiError;

/// Tools that the history brings are added to `tools`.
pub fn read(params: &mut Params, tools: &mut Toolset) -> Result<Vec<Message>, ApiError> {
    let instructions = params.optional::<String>("instructions", "a string")?;
    let system = instructions.filter(|it| !it.is_empty()).map(|it| Message::text(Role::System, it));
    let mut messages = Vec::from_iter(system);
    if params.is_list("input") {
        params.each("input", |item| add_item(item, &mut messages, tools))?;
    } else if let Some(text) = params.optional::<String>("input", "a string or a list of items")? {
        messages.push(Message::text(Role::User, text));
    }
    match messages.is_empty() {
        true => Err(params.invalid("input", "must hold a message")),
        false => Ok(messages),
    }
}

fn add_item(
    item: &mut Params,
    messages: &mut Vec<Message>,
    tools: &mut Toolset,
) -> Result<(), ApiError> {
    match item.optional::<String>("type", "a string")?.as_deref().unwrap_or("message") {
        "message" => {
            let role = conversation::role(item)?;
            let parts = content(item, "content", part)?
                .ok_or_else(|| item.invalid("content", "is required"))?;
            match role {
                Role::Assistant => assistant(messages).extend(parts),
                _ => messages.push(Message::new(role, parts)),
            }
        }
        "reasoning" => {
            let mut texts = |name| item.each(name, |it| it.required::<String>("text", "a string"));
            let (content, summary) = (texts("content")?, texts("summary")?);
            for text in if content.is_empty() { summary } else { content } {
                assistant(messages).add_reasoning(text);
            }
        }
        kind @ ("function_call" | "custom_tool_call" | "tool_search_call") => {
            let is_search = kind == "tool_search_call";
            let name = if is_search { tools::SEARCH.into() } else { tools::read_name(item)? };
            let arguments = match item.value(tools::INPUT) {
                Some(input) => json!({tools::INPUT: input}),
                None => ToolCall::parse_arguments(item.value("arguments")),
            };
            let id = item.optional("call_id", "a string")?;
            assistant(messages).calls.push(ToolCall { id, name, arguments });
        }
        "function_call_output" | "custom_tool_call_output" => {
            let parts = content(item, "output", |it| returned(it, part))?.unwrap_or_default();
            messages.push(Message::result(item.optional("call_id", "a string")?, parts));
        }
        "tool_search_output" => {
            let found = conversation::found_tools(&tools.read(item)?);
            messages.push(Message::result(item.optional("call_id", "a string")?, [found]));
        }
        "additional_tools" => drop(tools.read(item)?),
        // Another server ran these, and its answer follows them.
        "web_search_call" | "image_generation_call" => {}
        // Vercel's AI SDK refers to earlier reasoning unasked, and a model can do without it.
        "item_reference" if item.value("id").is_some_and(|id| is_reasoning_id(&id)) => {}
        "item_reference" => {
            return Err(item.unsupported("type", format!("item_reference {NOTHING_IS_STORED}")));
        }
        _ => {
            let why = "must be that of a message, of reasoning, or of a tool's call or output";
            return Err(item.unsupported("type", why));
        }
    }
    Ok(())
}

/// An assistant's turn comes as several items, and templates need it as one message.
fn assistant(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != Role::Assistant) {
        messages.push(Message::new(Role::Assistant, []));
    }
    messages.last_mut().expect("there is one by now")
}

fn part(params: &mut Params) -> Result<Option<Part>, ApiError> {
    match params.required::<String>("type", "a string")?.as_str() {
        "input_text" | "output_text" | "text" => text(params, "text"),
        "refusal" => text(params, "refusal"),
        "input_image" => image_url(params, "image_url").map(Some),
        _ => Err(params.unsupported("type", "must be input_text, output_text or input_image")),
    }
}
