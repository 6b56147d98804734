//! `apply_chat_template`: which template runs, and with what variables.

use std::collections::BTreeMap;

use chrono::NaiveDateTime;
use serde_json::Value;

use super::{ChatTemplate, JsonObject, TemplateError};

/// Each retry renders the whole conversation, so their number is bounded.
const MAX_RETRIES: usize = 32;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ChatError {
    #[error(transparent)]
    Template(#[from] TemplateError),
    #[error(
        "the model has several chat templates and no default; name one in template_args.chat_template"
    )]
    NoDefault,
    #[error("template_args.{0} is not supported with this value")]
    Argument(&'static str),
    #[error("template_args repeats an argument that is already given")]
    Repeated,
}

pub struct Conversation<'a> {
    pub messages: &'a [JsonObject],
    pub tools: Option<&'a [JsonObject]>,
    /// Keyword arguments of the call. Most become template variables.
    pub arguments: &'a JsonObject,
    /// The local time that templates see.
    pub now: NaiveDateTime,
}

/// A tokenizer's templates. One that does not compile fails only the conversations that need it.
pub struct ChatTemplates {
    by_name: BTreeMap<String, Result<ChatTemplate, TemplateError>>,
    /// A lone template has no name for a task to pick it by.
    named: bool,
    special_tokens: JsonObject,
}

impl ChatTemplates {
    pub(super) fn new(
        sources: BTreeMap<String, String>,
        named: bool,
        special_tokens: JsonObject,
    ) -> Self {
        let compile = |(name, source): (String, String)| (name, ChatTemplate::compile(&source));
        Self { by_name: sources.into_iter().map(compile).collect(), named, special_tokens }
    }

    /// After a type error the stock worker tries the arguments one at a time, and then none.
    pub fn render(&self, conversation: &Conversation) -> Result<String, ChatError> {
        let is_type_error = |outcome: &Result<String, ChatError>| {
            matches!(
                outcome,
                Err(ChatError::Repeated | ChatError::Template(TemplateError::Type { .. }))
            )
        };
        let arguments = conversation.arguments;
        let outcome = self.render_with(conversation, arguments);
        if !is_type_error(&outcome) || !(1..=MAX_RETRIES).contains(&arguments.len()) {
            return outcome;
        }
        let mut standing = JsonObject::new();
        for (name, value) in arguments {
            standing.insert(name.clone(), value.clone());
            let outcome = self.render_with(conversation, &standing);
            if !is_type_error(&outcome) {
                return outcome;
            }
            // Withdrawing an argument also withdraws the worker's own value for it.
            match name.as_str() {
                "add_generation_prompt" => standing.insert(name.clone(), false.into()),
                "tools" => standing.insert(name.clone(), Value::Null),
                "tokenize" => return Err(ChatError::Argument("tokenize")),
                _ => standing.shift_remove(name),
            };
        }
        self.render_with(conversation, &JsonObject::new())
    }

    fn render_with(
        &self,
        conversation: &Conversation,
        arguments: &JsonObject,
    ) -> Result<String, ChatError> {
        let mut variables = self.special_tokens.clone();
        variables.insert("messages".into(), conversation.messages.into());
        variables.insert("tools".into(), conversation.tools.into());
        variables.insert("documents".into(), Value::Null);
        variables.insert("add_generation_prompt".into(), true.into());
        let mut choice = None;
        for (name, value) in arguments {
            let require = |name, holds: bool| holds.then_some(()).ok_or(ChatError::Argument(name));
            let is_off = value.is_null() || *value == false;
            let is_objects = value.as_array().is_some_and(|list| list.iter().all(Value::is_object));
            match name.as_str() {
                "self" | "conversation" | "conversations" | "messages" => {
                    return Err(ChatError::Repeated);
                }
                "chat_template" if value.is_null() || value.is_string() => choice = value.as_str(),
                "chat_template" => return Err(ChatError::Argument("chat_template")),
                "tools" if !(value.is_null() || is_objects) => {
                    return Err(ChatError::Argument("tools"));
                }
                "documents" if !(value.is_null() || is_objects) => {
                    return Err(ChatError::Argument("documents"));
                }
                "tokenize" => require("tokenize", is_off)?,
                "continue_final_message" => require("continue_final_message", is_off)?,
                "return_assistant_tokens_mask" => require("return_assistant_tokens_mask", is_off)?,
                // These only steer tokenising, and never reach the template.
                "padding" | "truncation" | "max_length" | "return_tensors" | "return_dict"
                | "tokenizer_kwargs" => {}
                _ => drop(variables.insert(name.clone(), value.clone())),
            }
        }
        let has_tools = !variables["tools"].is_null();
        let name = match choice {
            Some(name) if self.named && self.by_name.contains_key(name) => name,
            Some(source) => return Ok(render_foreign(source, &variables, conversation.now)?),
            None if has_tools && self.by_name.contains_key("tool_use") => "tool_use",
            None => "default",
        };
        let template = self.by_name.get(name).ok_or(ChatError::NoDefault)?;
        Ok(template.as_ref().map_err(Clone::clone)?.render(&variables, conversation.now)?)
    }
}

/// Renders a template that came with the task, whose messages are task text and cannot be shown.
fn render_foreign(
    source: &str,
    variables: &JsonObject,
    now: NaiveDateTime,
) -> Result<String, TemplateError> {
    ChatTemplate::compile(source)?.render(variables, now).map_err(|error| match error {
        TemplateError::Raised { line, .. } => TemplateError::Raised { line, message: None },
        other => other,
    })
}
