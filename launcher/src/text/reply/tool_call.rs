//! What the readers of both call formats have in common.

use serde_json::Value;

#[derive(Clone, Debug)]
pub(super) struct Call {
    pub name: String,
    /// The text of a JSON object.
    pub arguments: String,
}

/// What the first `length` bytes of a possible call have turned out to be. The rest is read again.
pub(super) struct Verdict {
    /// `None` is plain text.
    pub call: Option<Call>,
    pub length: usize,
}

impl Verdict {
    pub fn text(length: usize) -> Self {
        Self { call: None, length }
    }
}

/// The `function` of that name among OpenAI's tool objects.
pub(super) fn offered<'a>(tools: &'a [Value], name: &str) -> Option<&'a Value> {
    tools.iter().map(|tool| &tool["function"]).find(|function| function["name"] == name)
}
