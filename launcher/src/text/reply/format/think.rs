//! The families' ways to set reasoning apart from the answer.

use super::harmony;

#[derive(Debug, PartialEq)]
pub struct ThinkTags {
    pub open: &'static str,
    /// What templates put after `open`.
    pub label: &'static str,
    pub close: &'static str,
    /// What templates put before `close`, and after it.
    pub around_close: [&'static str; 2],
    /// What starts an answer's text, with reasoning or without.
    pub answer: &'static str,
}

pub const THINK: ThinkTags = ThinkTags {
    open: "<think>",
    label: "\n",
    close: "</think>",
    around_close: ["\n", "\n\n"],
    answer: "",
};

pub const MISTRAL_THINK: ThinkTags =
    ThinkTags { open: "[THINK]", label: "", close: "[/THINK]", around_close: ["", ""], answer: "" };

pub const GEMMA_THINK: ThinkTags =
    ThinkTags { open: "<|channel>", label: "thought\n", close: "<channel|>", ..MISTRAL_THINK };

pub const HARMONY_THINK: ThinkTags = ThinkTags {
    open: harmony::CHANNEL,
    label: "analysis<|message|>",
    close: harmony::END,
    around_close: ["", "<|start|>assistant"],
    answer: "<|channel|>final<|message|>",
};

impl ThinkTags {
    /// All that comes before the reasoning.
    pub fn opening(&self) -> String {
        [self.open, self.label].concat()
    }

    /// All that comes after it.
    pub fn closing(&self) -> String {
        self.around_close.join(self.close)
    }

    pub fn is_opened_by(&self, prompt: &str) -> bool {
        prompt.trim_end().ends_with(self.opening().trim_end())
    }

    /// Whether the prompt ends with the end of reasoning. In the harmony format every message ends
    /// in the same way, so there the reasoning must be the last message.
    pub fn is_closed_by(&self, prompt: &str) -> bool {
        let Some(before) = prompt.trim_end().strip_suffix(self.closing().trim()) else {
            return false;
        };
        let last_message = before.rsplit(self.close).next().unwrap_or_default();
        self.answer.is_empty() || last_message.contains(&self.opening())
    }
}
