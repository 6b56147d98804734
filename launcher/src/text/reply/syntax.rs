//! What the parser and the grammar both need to know about one reply.

use serde_json::Value;

use super::format::{CallFormat, HERMES, THINK, ThinkTags};

#[derive(Clone, Debug)]
pub struct ReplySyntax {
    pub calls: &'static CallFormat,
    pub think: &'static ThinkTags,
    /// Without any, no call is looked for.
    pub tools: Vec<ToolSchema>,
    pub start: ReplyStart,
    pub constraint: Constraint,
    /// Whether the reply ends with its first call.
    pub is_single_call: bool,
}

#[derive(Clone, Debug)]
pub struct ToolSchema {
    pub name: String,
    /// The JSON Schema of the arguments, or null.
    pub parameters: Value,
    /// Whether a grammar holds the arguments to it.
    pub is_enforced: bool,
}

/// Where the prompt leaves off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReplyStart {
    /// The reply may open its reasoning.
    Fresh,
    /// The prompt has opened the reasoning.
    Reasoning,
    /// The reply continues a message's reasoning.
    MidReasoning,
    /// The reply continues a message's content.
    MidAnswer,
}

/// Under a grammar nothing is repaired, since a repair would find calls that nothing constrained.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Constraint {
    None,
    /// A grammar allows any text, up to the format's first opener.
    TextThenCalls,
    /// A grammar allows either calls or JSON, whose strings may hold any marker.
    JsonOrCalls,
}

impl Default for ReplySyntax {
    fn default() -> Self {
        Self {
            calls: &HERMES,
            think: &THINK,
            tools: Vec::new(),
            start: ReplyStart::Fresh,
            constraint: Constraint::None,
            is_single_call: false,
        }
    }
}

impl ReplySyntax {
    /// The texts that the parser must be given even where they are special tokens.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        self.calls.markers().chain([self.think.open, self.think.close])
    }

    pub(super) fn is_constrained(&self) -> bool {
        self.constraint != Constraint::None
    }

    pub(super) fn tool(&self, name: &str) -> Option<&ToolSchema> {
        self.tools.iter().find(|tool| tool.name == name)
    }

    /// The schema of a tool's arguments, or null.
    pub(super) fn parameters(&self, name: &str) -> &Value {
        self.tool(name).map_or(&Value::Null, |tool| &tool.parameters)
    }
}
