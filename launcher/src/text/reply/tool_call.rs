//! The types that both tool call formats share.

use serde_json::Value;

#[derive(Clone, Debug)]
pub(super) struct ToolCall {
    pub name: String,
    /// The text of a JSON object.
    pub arguments: String,
}

/// What the first `length` bytes of a possible call turned out to be. The rest is parsed again.
pub(super) struct ParseOutcome {
    /// `None` is plain text.
    pub call: Option<ToolCall>,
    pub length: usize,
}

impl ParseOutcome {
    pub fn text(length: usize) -> Self {
        Self { call: None, length }
    }
}

/// The `function` of that name among OpenAI's tool objects.
pub(super) fn find_tool<'a>(tools: &'a [Value], name: &str) -> Option<&'a Value> {
    tools.iter().map(|tool| &tool["function"]).find(|function| function["name"] == name)
}
