//! From a conversation to the text of its prompt.

use super::abilities::Abilities;
use super::detect::ChatFormat;
use super::repair::{repair, with_one_system_prompt, with_plain_schemas};
use super::template::Template;
use super::thinking::{self, Prefill};
use super::{Conversation, Message, Part, ResponseFormat, Tool, ToolChoice, tool_text};
use crate::text::prompt::{ChatError, Entries, TemplateError};
use crate::text::reply::ReplyStart;
use crate::text::vision_input::ImageFile;

pub(super) struct Rendered {
    pub text: String,
    /// In the order in which the text has them.
    pub images: Vec<ImageFile>,
    pub start: ReplyStart,
    /// False if the model does not think, or the prompt has closed its reasoning.
    pub may_think: bool,
}

impl Conversation {
    /// The tools whose calls are read.
    pub(super) fn offered_tools(&self) -> &[Tool] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }
}

/// Takes the conversation's messages.
pub(super) fn render(
    conversation: &mut Conversation,
    template: Template,
    format: &ChatFormat,
) -> Result<Rendered, ChatError> {
    let template = Template { shape: format.shape, ..template };
    let messages = std::mem::take(&mut conversation.messages);
    let mut messages = with_one_system_prompt(messages, template.encoder.needs_parts());
    let continues = conversation.continues_last_message;
    let prefill = continues.then(|| Prefill::take(&mut messages, format)).flatten();
    let (effort, explicit) = (conversation.reasoning_effort, &conversation.template_arguments);
    let thinks = thinking::wanted(effort, prefill.as_ref(), explicit);
    let mut arguments = explicit.clone();
    arguments.extend(thinks.into_iter().flat_map(thinking::switches));

    // Hiding the tools in the middle of an agent's work would lose its whole cached prefix.
    let has_calls = messages.iter().any(|message| !message.calls.is_empty());
    let tools = if has_calls { &conversation.tools } else { conversation.offered_tools() };
    let attempt = |abilities: &Abilities, arguments: &Entries| {
        let (listed, taught) =
            if abilities.lists_tools { (tools, &[][..]) } else { (&[][..], tools) };
        let taught = (!taught.is_empty()).then(|| tool_text::instructions(format.calls, taught));
        let instructions = taught.into_iter().chain(format_instructions(conversation));
        let instructions: Vec<_> = instructions.collect();
        let messages = repair(messages.clone(), &instructions, abilities, format.calls);
        let plain = (!abilities.shows_any_schema)
            .then(|| with_plain_schemas(listed, abilities.shows_choices));
        template
            .render(&messages, plain.as_deref().unwrap_or(listed), arguments)
            .map(|text| (text, messages))
    };
    let abilities = if tools.is_empty() { &format.without_tools } else { &format.with_tools };
    let effort = effort
        .and_then(|effort| thinking::effort_argument(format.efforts.nearest(effort), explicit));
    let outcome = match effort {
        // A template may know only some of the efforts.
        Some(effort) => {
            let outcome = attempt(abilities, &[&arguments[..], &[effort]].concat());
            or_retry(outcome, || attempt(abilities, &arguments))
        }
        None => attempt(abilities, &arguments),
    };
    // Something that no probe has tried, such as a tool's schema, may still make it raise.
    let (mut text, messages) = or_retry(outcome, || {
        let plain = attempt(&Abilities::default(), &arguments)?;
        tracing::warn!(
            "the chat template refused a conversation, which it now gets as plain turns"
        );
        Ok(plain)
    })?;

    let start = thinking::start_reply(&mut text, format, thinks, prefill);
    let may_think = start != ReplyStart::MidAnswer
        && format.think.is_some_and(|tags| !tags.is_closed_by(&text));
    Ok(Rendered { images: images(messages), text, start, may_think })
}

/// If the second try fails too, the first error stands.
fn or_retry<T>(
    outcome: Result<T, ChatError>,
    retry: impl FnOnce() -> Result<T, ChatError>,
) -> Result<T, ChatError> {
    use TemplateError::{Failed, Raised, Type};
    match outcome {
        Err(error @ ChatError::Template(Raised { .. } | Type { .. } | Failed { .. })) => {
            retry().map_err(|_| error)
        }
        other => other,
    }
}

/// A grammar only forbids tokens. A model that has not seen the schema knows neither its
/// descriptions nor which keys are still to come.
fn format_instructions(conversation: &Conversation) -> Option<String> {
    match &conversation.response_format {
        ResponseFormat::Text => None,
        ResponseFormat::Json => Some("Give your final answer as a JSON object.".into()),
        ResponseFormat::Schema(schema) => Some(format!(
            "Give your final answer as JSON that follows this schema:\n{}",
            tool_text::json(schema)
        )),
    }
}

fn images(messages: Vec<Message>) -> Vec<ImageFile> {
    let parts = messages.into_iter().flat_map(|message| message.content);
    parts.filter_map(|part| if let Part::Image(file) = part { Some(file) } else { None }).collect()
}
