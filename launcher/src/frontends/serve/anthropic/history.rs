//! Reads the system prompt, the messages, and the tools that they leave on offer.

use std::collections::HashMap;

use serde_json::json;

use crate::frontends::serve::conversation::{self, content, image, image_url, returned, text};
use crate::frontends::serve::params::Params;
use crate::text::chat::{Message, Part, Role, Tool, ToolCall};
use crate::web::http::ApiError;

/// Claude Code puts its own notes in these tags, beside a tool's result.
const REMINDER: &str = "<system-reminder>";

#[derive(Default)]
pub struct History {
    messages: Vec<Message>,
    tools: Vec<Tool>,
    /// By name. A deferred tool is offered once a message has loaded it.
    is_offered: HashMap<String, bool>,
}

impl History {
    pub fn read(params: &mut Params) -> Result<(Vec<Message>, Vec<Tool>), ApiError> {
        let mut history = Self::default();
        params.each("tools", |tool| history.add_tool(tool))?;
        let system = content(params, "system", |block| text(block, "text"))?.unwrap_or_default();
        history.push(Message::new(Role::System, system));
        if params.each("messages", |message| history.add_message(message))?.is_empty() {
            return Err(params.invalid("messages", "must hold a message"));
        }
        let Self { messages, mut tools, mut is_offered } = history;
        // Of two definitions with one name, the later stands.
        tools.reverse();
        tools.retain(|tool| is_offered.remove(tool.name()).unwrap_or(false));
        tools.reverse();
        Ok((messages, tools))
    }

    fn add_tool(&mut self, params: &mut Params) -> Result<String, ApiError> {
        // Anthropic's own tools have no schema. Left out, a search would be answered from memory.
        if params.value("type").is_some_and(|kind| kind != "custom") {
            return Err(
                params.unsupported("type", "must be custom, since this server runs no tool")
            );
        }
        let is_deferred = params.flag("defer_loading")?.unwrap_or(false);
        let tool = conversation::tool(params, "input_schema")?;
        let name = tool.name().to_owned();
        self.is_offered.insert(name.clone(), !is_deferred);
        self.tools.push(tool);
        Ok(name)
    }

    fn add_message(&mut self, params: &mut Params) -> Result<(), ApiError> {
        let mut message = Message::new(conversation::role(params)?, []);
        let earlier = self.messages.len();
        let parts = content(params, "content", |block| match self.messages.len() > earlier {
            // Claude Code returns a PDF after the result that announces it.
            true => returned(block, |block| self.read_block(block, &mut message)),
            false => self.read_block(block, &mut message),
        })?;
        let mut parts = parts.ok_or_else(|| params.invalid("content", "is required"))?;
        // As a user's turn, a note would make Qwen's templates drop the reasoning in the prefix cache.
        if let Some(result) = self.messages[earlier..].last_mut() {
            let is_note =
                |part: &mut Part| matches!(part, Part::Text(text) if text.starts_with(REMINDER));
            result.extend(parts.extract_if(.., is_note));
        }
        message.extend(parts);
        self.push(message);
        Ok(())
    }

    /// A message may have held only tools' results, or changes to the tools.
    fn push(&mut self, message: Message) {
        if !message.content.is_empty() || message.role == Role::Assistant {
            self.messages.push(message);
        }
    }

    /// Returns a block that is content. Any other goes into `message` or the history.
    fn read_block(
        &mut self,
        block: &mut Params,
        message: &mut Message,
    ) -> Result<Option<Part>, ApiError> {
        match block.required::<String>("type", "a string")?.as_str() {
            "thinking" => message.add_reasoning(block.required("thinking", "a string")?),
            "redacted_thinking" => {}
            "tool_use" => message.calls.push(ToolCall {
                id: block.optional("id", "a string")?,
                name: block.required("name", "a string")?,
                arguments: ToolCall::parse_arguments(block.value("input")),
            }),
            "tool_result" => {
                let parts =
                    content(block, "content", |block| returned(block, |it| self.read_result(it)))?;
                let has_failed = block.flag("is_error")?.unwrap_or(false);
                let failure = has_failed.then(|| Part::Text("Error:".into()));
                let parts = failure.into_iter().chain(parts.unwrap_or_default());
                self.messages
                    .push(Message::result(block.optional("tool_use_id", "a string")?, parts));
            }
            kind @ ("tool_addition" | "tool_removal") => {
                let mut tool = block.required_object("tool")?;
                let name = match tool.object("definition")? {
                    Some(mut definition) => self.add_tool(&mut definition)?,
                    None => tool.required("name", "a string")?,
                };
                self.is_offered.insert(name, kind == "tool_addition");
            }
            kind => return part(kind, block),
        }
        Ok(None)
    }

    fn read_result(&mut self, block: &mut Params) -> Result<Option<Part>, ApiError> {
        match block.required::<String>("type", "a string")?.as_str() {
            "tool_reference" => {
                let name: String = block.required("tool_name", "a string")?;
                self.is_offered.insert(name.clone(), true);
                Ok(Some(conversation::found_tools(&[name])))
            }
            kind => part(kind, block),
        }
    }
}

fn part(kind: &str, block: &mut Params) -> Result<Option<Part>, ApiError> {
    match kind {
        "text" => text(block, "text"),
        "image" => {
            let mut source = block.required_object("source")?;
            match source.optional::<String>("data", "a string")? {
                Some(base64) => image(&base64, &source.path("data")).map(Some),
                None => image_url(&mut source, "url").map(Some),
            }
        }
        "document" => {
            let mut source = block.required_object("source")?;
            source.only("type", json!("text"))?;
            text(&mut source, "data")
        }
        _ => {
            let why = "must be text, image, document, thinking, tool_use or tool_result";
            Err(block.unsupported("type", why))
        }
    }
}
