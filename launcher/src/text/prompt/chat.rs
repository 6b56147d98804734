//! `apply_chat_template`: which template runs, and with what variables.

use std::collections::BTreeMap;
use std::thread;

use chrono::NaiveDateTime;

use super::{ChatTemplate, Entries, Json, JsonObject, TemplateError};

/// Each retry renders the whole conversation, so their number is bounded.
const MAX_RETRIES: usize = 32;

/// A template nests as deeply as it is long, and minijinja recurses. Real ones have under 20 KiB.
const MAX_CUSTOM_TEMPLATE_BYTES: usize = 64 << 10;
/// Only the pages that are touched use memory.
const CUSTOM_TEMPLATE_STACK_BYTES: usize = 1 << 30;

type Variables = BTreeMap<String, Json>;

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
    #[error("an integer wider than 128 bits is not supported in a chat template's variables")]
    HugeInteger,
}

pub struct TemplateInput<'a> {
    pub messages: &'a [Entries],
    pub tools: Option<&'a [Entries]>,
    /// A variable that, like `tools`, is kept when the arguments are retried.
    pub tool_choice: Option<&'a str>,
    /// Keyword arguments of the call. Most become template variables.
    pub arguments: &'a [(String, Json)],
    /// The local time that templates see.
    pub now: NaiveDateTime,
}

/// A tokenizer's templates. One that does not compile fails only the conversations that need it.
pub struct ChatTemplates {
    by_name: BTreeMap<String, Result<ChatTemplate, TemplateError>>,
    /// A single template has no name by which a task could choose it.
    is_named: bool,
    special_tokens: JsonObject,
}

impl ChatTemplates {
    pub(super) fn new(
        sources: BTreeMap<String, String>,
        is_named: bool,
        special_tokens: JsonObject,
    ) -> Self {
        let compile = |(name, source): (String, String)| (name, ChatTemplate::compile(&source));
        Self { by_name: sources.into_iter().map(compile).collect(), is_named, special_tokens }
    }

    /// Whether the source of any of them has this text.
    pub fn mentions(&self, text: &str) -> bool {
        self.by_name.values().flatten().any(|template| template.source().contains(text))
    }

    /// After a type error the stock worker tries the arguments one at a time, and then none.
    pub fn render(&self, conversation: &TemplateInput) -> Result<String, ChatError> {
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
        let mut kept_arguments = Entries::new();
        for (name, value) in arguments {
            kept_arguments.push((name.clone(), value.clone()));
            let outcome = self.render_with(conversation, &kept_arguments);
            if !is_type_error(&outcome) {
                return outcome;
            }
            kept_arguments.pop();
            // Dropping an argument also drops the stock worker's own value for it.
            match name.as_str() {
                "add_generation_prompt" => kept_arguments.push((name.clone(), Json::Bool(false))),
                "tools" => kept_arguments.push((name.clone(), Json::Null)),
                "tokenize" => return Err(ChatError::Argument("tokenize")),
                _ => {}
            }
        }
        self.render_with(conversation, &[])
    }

    fn render_with(
        &self,
        conversation: &TemplateInput,
        arguments: &[(String, Json)],
    ) -> Result<String, ChatError> {
        let tokens = self.special_tokens.clone().into_iter();
        let mut variables: Variables = tokens.map(|(name, token)| (name, token.into())).collect();
        variables.insert("messages".into(), Json::objects(conversation.messages));
        variables.insert("tools".into(), conversation.tools.map_or(Json::Null, Json::objects));
        let tool_choice = conversation.tool_choice.map(|choice| Json::String(choice.into()));
        variables.extend(tool_choice.map(|choice| ("tool_choice".into(), choice)));
        variables.insert("documents".into(), Json::Null);
        variables.insert("add_generation_prompt".into(), Json::Bool(true));
        let mut choice = None;
        for (name, value) in arguments {
            let require = |name, holds: bool| holds.then_some(()).ok_or(ChatError::Argument(name));
            let is_off = matches!(value, Json::Null | Json::Bool(false));
            let is_objects = matches!(value, Json::List(items)
                if items.iter().all(|item| matches!(item, Json::Object(_))));
            match name.as_str() {
                "self" | "conversation" | "conversations" | "messages" => {
                    return Err(ChatError::Repeated);
                }
                "chat_template" if matches!(value, Json::Null | Json::String(_)) => {
                    choice = value.as_str()
                }
                "chat_template" => return Err(ChatError::Argument("chat_template")),
                "tools" if !(*value == Json::Null || is_objects) => {
                    return Err(ChatError::Argument("tools"));
                }
                "documents" if !(*value == Json::Null || is_objects) => {
                    return Err(ChatError::Argument("documents"));
                }
                "tokenize" => require("tokenize", is_off)?,
                "continue_final_message" => require("continue_final_message", is_off)?,
                "return_assistant_tokens_mask" => require("return_assistant_tokens_mask", is_off)?,
                // These only affect tokenising, and never reach the template.
                "padding" | "truncation" | "max_length" | "return_tensors" | "return_dict"
                | "tokenizer_kwargs" => {}
                _ => drop(variables.insert(name.clone(), value.clone())),
            }
        }
        if variables.values().any(Json::holds_huge_integer) {
            return Err(ChatError::HugeInteger);
        }
        let has_tools = variables["tools"] != Json::Null;
        let name = match choice {
            Some(name) if self.is_named && self.by_name.contains_key(name) => name,
            Some(source) => return Ok(render_custom(source, &variables, conversation.now)?),
            None if has_tools && self.by_name.contains_key("tool_use") => "tool_use",
            None => "default",
        };
        let template = self.by_name.get(name).ok_or(ChatError::NoDefault)?;
        Ok(template.as_ref().map_err(Clone::clone)?.render(&variables, conversation.now)?)
    }
}

/// Renders a template that came with the task. Its error messages are task text, and must not be
/// shown.
fn render_custom(
    source: &str,
    variables: &Variables,
    now: NaiveDateTime,
) -> Result<String, TemplateError> {
    if source.len() > MAX_CUSTOM_TEMPLATE_BYTES {
        return Err(TemplateError::Limit);
    }
    let rendered = thread::scope(|scope| {
        let render = || ChatTemplate::compile(source)?.render(variables, now);
        let builder = thread::Builder::new().stack_size(CUSTOM_TEMPLATE_STACK_BYTES);
        builder.spawn_scoped(scope, render).ok()?.join().ok()
    });
    rendered.unwrap_or(Err(TemplateError::Limit)).map_err(|error| match error {
        TemplateError::Raised { line, .. } => TemplateError::Raised { line, message: None },
        other => other,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_custom_template_cannot_overflow_the_stack() {
        let sum = |terms| {
            let source = format!("{{{{ 1{} }}}}", "+1".repeat(terms));
            render_custom(&source, &Variables::new(), NaiveDateTime::default())
        };
        assert_eq!(sum(200_000), Err(TemplateError::Limit));
        assert_eq!(sum(10_000).as_deref(), Ok("10001"));
    }
}
