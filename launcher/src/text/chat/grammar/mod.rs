//! The grammar of a reply that has a response format, strict tools or a forced call.
//!
//! `reply` writes the rules of the whole, or `channels` for the harmony format, and `call` those of
//! one tool's call. Arguments that are not JSON are in `xml` (Qwen and GLM) and `bare_keys` (Gemma).
//! `compiler` chooses which schemas are enforced. The parser, told of the constraint, reads back
//! whatever the rules allow.

mod bare_keys;
mod call;
mod channels;
mod compiler;
mod lark;
mod reply;
mod subschema;
mod xml;

use std::collections::HashSet;

use serde_json::json;

use self::compiler::Compiler;
use self::lark::Lark;
use self::reply::ReplyShape;
use super::{Conversation, ConversationError, ResponseFormat, Tool, ToolChoice};
use crate::text::grammar::{Grammar, GrammarError, GrammarVocabulary, json_rule};
use crate::text::prompt::Tokenizer;
use crate::text::reply::{Constraint, ReplyStart, ReplySyntax};

/// After a failure each tool is compiled alone, so their number is bounded.
const MAX_TOOLS: usize = 1024;

impl Conversation {
    pub(super) fn needs_grammar(&self) -> bool {
        self.response_format != ResponseFormat::Text
            || self.forces_call()
            || self.offered_tools().iter().any(|tool| tool.is_strict)
    }

    fn forces_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// Blames what asked for the grammar.
    pub(super) fn grammar_error(&self, error: GrammarError) -> ConversationError {
        match self.response_format {
            _ if self.forces_call() => ConversationError::ToolChoice(error.to_string()),
            ResponseFormat::Text => ConversationError::Tools(error.to_string()),
            _ => ConversationError::ResponseFormat(error.to_string()),
        }
    }

    /// The tools that the reply may call. Of two with one name, the parser knows the first.
    fn callable_tools(&self) -> Result<Vec<&Tool>, ConversationError> {
        let mut names = HashSet::new();
        let mut tools: Vec<_> = self.offered_tools().iter().collect();
        tools.retain(|tool| names.insert(tool.name()));
        match &self.tool_choice {
            ToolChoice::Named(name) if !names.contains(name.as_str()) => {
                return Err(ConversationError::ToolChoice(format!("no tool is named `{name}`")));
            }
            ToolChoice::Named(name) => tools.retain(|tool| tool.name() == name),
            ToolChoice::Required if tools.is_empty() => {
                let why = "a call is required, but there are no tools";
                return Err(ConversationError::ToolChoice(why.into()));
            }
            _ => {}
        }
        if tools.len() > MAX_TOOLS {
            let why = format!("a constrained reply can have at most {MAX_TOOLS} tools");
            return Err(ConversationError::Tools(why));
        }
        Ok(tools)
    }
}

/// Compiles the grammar, and tells `syntax` what it enforces.
pub(super) fn constrain(
    conversation: &Conversation,
    may_think: bool,
    syntax: &mut ReplySyntax,
    tokenizer: &Tokenizer,
    vocabulary: &GrammarVocabulary,
) -> Result<Grammar, ConversationError> {
    let tools = conversation.callable_tools()?;
    let answer = answer_rule(conversation, syntax.start)?;
    let allows_text = answer.is_none() && !conversation.forces_call();
    let shape = ReplyShape {
        // Where text is free, so is a thought, which a system prompt may ask any model for.
        may_think: may_think || (allows_text && syntax.start == ReplyStart::Fresh),
        allows_text,
        is_single_call: syntax.is_single_call
            || matches!(conversation.tool_choice, ToolChoice::Named(_)),
        json: answer.as_deref(),
    };
    let lark = Lark::new(syntax, tokenizer);
    let compiler = Compiler { conversation, shape, syntax, lark: &lark, vocabulary };
    let (grammar, enforced) = compiler.compile(&tools)?;

    syntax.constraint =
        if answer.is_some() { Constraint::JsonOrCalls } else { Constraint::TextThenCalls };
    for tool in &mut syntax.tools {
        tool.is_enforced = enforced.contains(tool.name.as_str());
    }
    Ok(grammar)
}

/// The rule of a JSON answer, if the reply may be one.
fn answer_rule(
    conversation: &Conversation,
    start: ReplyStart,
) -> Result<Option<String>, ConversationError> {
    let rule = match &conversation.response_format {
        _ if conversation.forces_call() => return Ok(None),
        ResponseFormat::Text => return Ok(None),
        _ if start == ReplyStart::MidAnswer => {
            let why = "a message that is continued cannot be held to a format";
            return Err(ConversationError::ResponseFormat(why.into()));
        }
        ResponseFormat::Json => json_rule(&json!({"type": "object"})),
        ResponseFormat::Schema(schema) => json_rule(schema),
    };
    rule.map(Some).map_err(|error| conversation.grammar_error(error))
}
