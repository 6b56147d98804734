//! `/v1/responses`. Nothing is stored, so each request brings its whole history.

mod input;
mod output;
mod stream;
mod tools;

use serde_json::{Value, json};

use self::tools::Toolset;
use super::tool_choice;
use crate::frontends::serve::conversation;
use crate::frontends::serve::generation::{
    Endpoint, EventStream, GenerationParams, Input, Metadata, ParamNames, Reply, Update, Usage,
};
use crate::frontends::serve::params::Params;
use crate::text::chat::Conversation;
use crate::text::prompt::JsonObject;
use crate::web::http::ApiError;

const NAMES: ParamNames = ParamNames { messages: "input", response_format: "text.format" };
const NOTHING_IS_STORED: &str =
    "is not supported, since nothing is stored; send the whole history, with store set to false";

pub struct Responses {
    tools: Toolset,
    /// The parameters that a response repeats.
    echo: JsonObject,
    /// A client that asks for a summary shows nothing else, so it gets the reasoning as one.
    reasoning_is_summary: bool,
    /// How many events have been streamed.
    events: usize,
}

impl Endpoint for Responses {
    const KIND: &str = "response";

    fn read(params: &mut Params) -> Result<(Self, Input, GenerationParams), ApiError> {
        params.ignore_unknown();
        let echo = echo(params);
        for name in ["previous_response_id", "conversation", "prompt"] {
            if params.value(name).is_some() {
                return Err(params.unsupported(name, NOTHING_IS_STORED));
            }
        }
        params.only("background", json!(false))?;
        params.only("top_logprobs", json!(0))?;
        params.skip(&["store", "include", "stream_options", "client_metadata"]);
        let generation = GenerationParams::read(params, &["max_output_tokens"], "stop")?;
        let mut tools = Toolset::default();
        tools.read(params)?;
        let messages = input::read(params, &mut tools)?;
        let format = params.object("text")?.map(|mut text| text.object("format")).transpose()?;
        let mut reasoning = params.object("reasoning")?;
        let effort = reasoning.as_mut().map(|it| conversation::effort(it, "effort")).transpose()?;
        let summary = reasoning.and_then(|mut reasoning| reasoning.value("summary"));
        let mut offered = tools.take_offered();
        let conversation = Conversation {
            messages,
            continues_last_message: false,
            tool_choice: tool_choice::read(params, &mut offered, tools::read_name)?,
            tools: offered,
            is_single_call: params.flag("parallel_tool_calls")? == Some(false),
            response_format: conversation::response_format(format.flatten())?,
            reasoning_effort: effort.flatten(),
            template_arguments: conversation::template_arguments(params)?,
        };
        let reasoning_is_summary = summary.is_some_and(|summary| summary != "none");
        let endpoint = Self { tools, echo, reasoning_is_summary, events: 0 };
        Ok((endpoint, Input::Chat(conversation, NAMES), generation))
    }

    fn whole(&self, metadata: &Metadata, replies: &[Reply], usage: Usage) -> Value {
        self.finished_response(metadata, &replies[0], usage)
    }

    fn stream_start(&mut self, metadata: &Metadata, stream: &mut EventStream) {
        self.send_start(metadata, stream);
    }

    fn stream_update(&mut self, metadata: &Metadata, update: Update, stream: &mut EventStream) {
        for event in update.events {
            self.send_block_event(metadata, update.reply, event, stream);
        }
    }

    fn stream_end(
        &mut self,
        metadata: &Metadata,
        replies: &[Reply],
        outcome: Result<Usage, ApiError>,
        stream: &mut EventStream,
    ) {
        let response = match outcome {
            Ok(usage) => self.whole(metadata, replies, usage),
            Err(error) => self.failed_response(metadata, &error),
        };
        self.send_response(response, stream);
    }
}

fn echo(params: &Params) -> JsonObject {
    let defaults = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("reasoning", Value::Null),
        ("temperature", Value::Null),
        ("text", json!({"format": {"type": "text"}})),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
        ("top_p", Value::Null),
    ];
    let sent =
        |(name, default): (&str, _)| (name.into(), params.peek(name).cloned().unwrap_or(default));
    defaults.into_iter().map(sent).collect()
}
