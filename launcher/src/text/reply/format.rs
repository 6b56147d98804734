//! How each family writes its tool calls and its reasoning. The parser, the grammar and our own
//! instructions all follow from these descriptions.

#[derive(Debug, PartialEq)]
pub struct CallFormat {
    /// Around all of a reply's calls.
    pub list: Delimiters,
    pub between_calls: &'static str,
    /// Around each call's body.
    pub call: Delimiters,
    pub body: CallBody,
    /// The markers that begin a call, or the list. A reply's calls start with the first.
    pub openers: &'static [&'static str],
    pub closers: &'static [&'static str],
    /// The markers inside a call's body.
    pub separators: &'static [&'static str],
    /// Around the list of tools, where the template does not show it.
    pub tools: Delimiters,
    /// Around a call's result, where the template cannot write one.
    pub result: Delimiters,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delimiters {
    pub open: &'static str,
    pub close: &'static str,
}

impl Delimiters {
    const NONE: Self = Self { open: "", close: "" };

    pub fn around(self, text: &str) -> String {
        [self.open, text, self.close].concat()
    }
}

#[derive(Debug, PartialEq)]
pub enum CallBody {
    /// `{"name": NAME, KEY: ARGUMENTS}`. The first key is the format's own, and models also use the
    /// others.
    Object { keys: &'static [&'static str] },
    /// `before`, the name, `after`, and the arguments as JSON.
    Named { before: &'static str, after: &'static str },
    /// `<function=NAME>`, and a `<parameter=KEY>` for each argument.
    Xml,
}

/// Hermes, Qwen2.5 and Qwen3, and what we teach a model that has no format of its own.
pub const HERMES: CallFormat = CallFormat {
    list: Delimiters::NONE,
    between_calls: "\n",
    call: Delimiters { open: "<tool_call>\n", close: "\n</tool_call>" },
    body: CallBody::Object { keys: &["arguments"] },
    openers: &["<tool_call>"],
    closers: &["</tool_call>"],
    separators: &[],
    tools: Delimiters { open: "<tools>", close: "</tools>" },
    result: Delimiters { open: "<tool_response>\n", close: "\n</tool_response>" },
};

/// Qwen3-Coder and Qwen3.5.
pub const QWEN_XML: CallFormat = CallFormat { body: CallBody::Xml, ..HERMES };

pub const LLAMA: CallFormat = CallFormat {
    list: Delimiters::NONE,
    between_calls: "; ",
    call: Delimiters::NONE,
    body: CallBody::Object { keys: &["parameters", "arguments"] },
    openers: &["<|python_tag|>"],
    closers: &[],
    ..HERMES
};

/// Up to Mistral Small 3.1.
pub const MISTRAL_LIST: CallFormat = CallFormat {
    list: Delimiters { open: "[TOOL_CALLS][", close: "]" },
    between_calls: ", ",
    call: Delimiters::NONE,
    openers: &["[TOOL_CALLS]"],
    closers: &[],
    ..HERMES
};

/// From Mistral Small 3.2 on.
pub const MISTRAL_ARGS: CallFormat = CallFormat {
    list: Delimiters::NONE,
    between_calls: "",
    call: Delimiters { open: "[TOOL_CALLS]", close: "" },
    body: CallBody::Named { before: "", after: "[ARGS]" },
    separators: &["[ARGS]", "[CALL_ID]"],
    ..MISTRAL_LIST
};

pub const PHI_4_MINI: CallFormat = CallFormat {
    list: Delimiters { open: "<|tool_call|>[", close: "]<|/tool_call|>" },
    between_calls: ", ",
    call: Delimiters::NONE,
    body: CallBody::Object { keys: &["arguments", "parameters"] },
    openers: &["<|tool_call|>"],
    closers: &["<|/tool_call|>"],
    separators: &[],
    tools: Delimiters { open: "<|tool|>", close: "<|/tool|>" },
    result: Delimiters { open: "<|tool_response|>", close: "" },
};

/// DeepSeek-R1 and its distilled models.
pub const DEEPSEEK_R1: CallFormat = CallFormat {
    list: Delimiters { open: "<｜tool▁calls▁begin｜>", close: "<｜tool▁calls▁end｜>" },
    between_calls: "\n",
    call: Delimiters {
        open: "<｜tool▁call▁begin｜>", close: "\n```<｜tool▁call▁end｜>"
    },
    body: CallBody::Named { before: "function<｜tool▁sep｜>", after: "\n```json\n" },
    // Most distilled models have no tokens for these, and misspell the first.
    openers: &[
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool_calls_begin｜>",
        "<｜tool calls begin｜>",
    ],
    closers: &["<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"],
    separators: &["<｜tool▁sep｜>"],
    result: Delimiters {
        open: "<｜tool▁output▁begin｜>", close: "<｜tool▁output▁end｜>"
    },
    ..HERMES
};

pub const DEEPSEEK_V3_1: CallFormat = CallFormat {
    between_calls: "",
    call: Delimiters { open: DEEPSEEK_R1.call.open, close: "<｜tool▁call▁end｜>" },
    body: CallBody::Named { before: "", after: "<｜tool▁sep｜>" },
    ..DEEPSEEK_R1
};

/// Where two fit a model equally, the earlier one is taken.
pub const CALL_FORMATS: [&CallFormat; 8] = [
    &MISTRAL_ARGS,
    &MISTRAL_LIST,
    &PHI_4_MINI,
    &DEEPSEEK_R1,
    &DEEPSEEK_V3_1,
    &HERMES,
    &QWEN_XML,
    &LLAMA,
];

#[derive(Debug, PartialEq)]
pub struct ThinkTags {
    pub open: &'static str,
    pub close: &'static str,
    /// What templates put inside each tag, and twice after the closing one.
    pub gap: &'static str,
}

pub const THINK: ThinkTags = ThinkTags { open: "<think>", close: "</think>", gap: "\n" };
pub const MISTRAL_THINK: ThinkTags = ThinkTags { open: "[THINK]", close: "[/THINK]", gap: "" };

impl CallFormat {
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        [self.openers, self.closers, self.separators].into_iter().flatten().copied()
    }

    /// Whether a call needs no marker at the start of an answer.
    pub fn is_bare(&self) -> bool {
        self.list.open.is_empty() && self.call.open.is_empty()
    }

    /// Qwen's models write either of their two formats inside the same tags.
    pub(super) fn reads_xml(&self) -> bool {
        self.openers == QWEN_XML.openers
    }

    /// Whether the format has this character between its markers and a call's body.
    pub(super) fn has_punctuation(&self, character: char) -> bool {
        let parts = [self.list.open, self.between_calls, self.list.close, self.call.close];
        "[],;`".contains(character) && parts.iter().any(|part| part.contains(character))
    }
}
