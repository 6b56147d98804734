//! Reads a request's conversation and what it asks of the reply.

use serde_json::{Value, json};

use super::history::History;
use crate::frontends::serve::conversation;
use crate::frontends::serve::generation::ParamNames;
use crate::frontends::serve::params::Params;
use crate::text::chat::{Conversation, ReasoningEffort, Role, ToolChoice};
use crate::web::http::ApiError;

pub const NAMES: ParamNames =
    ParamNames { messages: "messages", response_format: "output_config.format" };

pub fn read(params: &mut Params) -> Result<Conversation, ApiError> {
    params.ignore_unknown();
    params.only("mcp_servers", json!([]))?;
    if params.value("thread").is_some() {
        // On this code, Anthropic's client sends the whole history instead.
        let refusal = params.unsupported("thread", "is not supported, since nothing is stored");
        return Err(ApiError { code: "thread_unsupported_request", ..refusal });
    }
    params.only("compaction", Value::Null)?;
    // Advice on a cache and a history that the client need not manage here.
    params.skip(&["cache_control", "context_management"]);
    let (messages, tools) = History::read(params)?;
    let last = messages.last().filter(|last| last.role == Role::Assistant);
    let (mut format, mut effort) = (params.object("output_format")?, None);
    if let Some(mut config) = params.object("output_config")? {
        format = config.object("format")?.or(format);
        effort = conversation::effort(&mut config, "effort")?;
    }
    // Clients take the first block for the answer unless they have asked for thinking.
    let thinks = params.value("thinking").is_some_and(|thinking| thinking["type"] != "disabled");
    let (tool_choice, is_single_call) = tool_choice(params)?;
    Ok(Conversation {
        continues_last_message: last.is_some_and(|last| last.calls.is_empty()),
        messages,
        tools,
        tool_choice,
        is_single_call,
        response_format: conversation::response_format(format)?,
        reasoning_effort: Some(match thinks {
            true => effort.unwrap_or(ReasoningEffort::Medium),
            false => ReasoningEffort::None,
        }),
        template_arguments: conversation::template_arguments(params)?,
    })
}

/// With whether only one call is wanted.
fn tool_choice(params: &mut Params) -> Result<(ToolChoice, bool), ApiError> {
    let Some(mut params) = params.object("tool_choice")? else { return Ok(Default::default()) };
    let choice = match params.required::<String>("type", "a string")?.as_str() {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(params.required("name", "a string")?),
        _ => return Err(params.invalid("type", "must be auto, none, any or tool")),
    };
    Ok((choice, params.flag("disable_parallel_tool_use")?.unwrap_or(false)))
}
