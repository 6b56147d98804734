//! An LLM task's result, and its bytes.

use crate::text::prompt::python::json_string;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LlmResult {
    pub model: String,
    pub choices: Vec<Choice>,
    pub usage: Usage,
    /// A stop string ended some row. Like the next field, it is not in the result's bytes.
    pub met_stop_string: bool,
    /// A row without a stop string has another `finish_reason` than `Stopping::TokenizerEos` gives.
    pub ended_on_other_eos: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub finish_reason: FinishReason,
    pub content: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// The row's last token, padding included, is one that the release reports as EOS, or the row
    /// met a stop string.
    Stop,
    Length,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// Counts every row, with its EOS token and padding.
    pub completion_tokens: usize,
    pub total_tokens: usize,
}

impl FinishReason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
        }
    }
}

impl LlmResult {
    /// The bytes of `0.json`, which the network hashes: one line of ASCII with no final newline.
    pub fn to_json(&self) -> String {
        let choice = |(index, choice): (usize, &Choice)| {
            let reason = choice.finish_reason.name();
            let content = json_string(&choice.content, true);
            let message = format!(r#"{{"role": "assistant", "content": {content}}}"#);
            format!(r#"{{"finish_reason": "{reason}", "message": {message}, "index": {index}}}"#)
        };
        let model = json_string(&self.model, true);
        let choices = self.choices.iter().enumerate().map(choice).collect::<Vec<_>>().join(", ");
        let usage = format!(
            r#"{{"prompt_tokens": {}, "completion_tokens": {}, "total_tokens": {}}}"#,
            self.usage.prompt_tokens, self.usage.completion_tokens, self.usage.total_tokens
        );
        format!(r#"{{"model": {model}, "choices": [{choices}], "usage": {usage}}}"#)
    }
}
