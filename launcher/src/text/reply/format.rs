//! How each family writes its tool calls and its reasoning. The parser, the grammar and our own
//! instructions all follow from these descriptions.

/// A reply's calls are `list.0`, each call with `list.1` between them, and `list.2`. A call is
/// `call.0`, its body and `call.1`.
#[derive(Debug, PartialEq)]
pub struct CallFormat {
    pub list: (&'static str, &'static str, &'static str),
    pub call: (&'static str, &'static str),
    pub body: CallBody,
    /// The markers that begin a call, or the list. A reply's calls start with the first.
    pub openers: &'static [&'static str],
    pub closers: &'static [&'static str],
    /// The markers inside a call's body.
    pub separators: &'static [&'static str],
    /// Around the list of tools, where the template does not show it.
    pub tools: (&'static str, &'static str),
    /// Around a call's result, where the template cannot write one.
    pub result: (&'static str, &'static str),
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
    list: ("", "\n", ""),
    call: ("<tool_call>\n", "\n</tool_call>"),
    body: CallBody::Object { keys: &["arguments"] },
    openers: &["<tool_call>"],
    closers: &["</tool_call>"],
    separators: &[],
    tools: ("<tools>", "</tools>"),
    result: ("<tool_response>\n", "\n</tool_response>"),
};

/// Qwen3-Coder and Qwen3.5.
pub const QWEN_XML: CallFormat = CallFormat { body: CallBody::Xml, ..HERMES };

pub const LLAMA: CallFormat = CallFormat {
    list: ("", "; ", ""),
    call: ("", ""),
    body: CallBody::Object { keys: &["parameters", "arguments"] },
    openers: &["<|python_tag|>"],
    closers: &[],
    ..HERMES
};

/// Up to Mistral Small 3.1.
pub const MISTRAL_LIST: CallFormat = CallFormat {
    list: ("[TOOL_CALLS][", ", ", "]"),
    call: ("", ""),
    openers: &["[TOOL_CALLS]"],
    closers: &[],
    ..HERMES
};

/// From Mistral Small 3.2 on.
pub const MISTRAL_ARGS: CallFormat = CallFormat {
    list: ("", "", ""),
    call: ("[TOOL_CALLS]", ""),
    body: CallBody::Named { before: "", after: "[ARGS]" },
    separators: &["[ARGS]", "[CALL_ID]"],
    ..MISTRAL_LIST
};

pub const PHI_4_MINI: CallFormat = CallFormat {
    list: ("<|tool_call|>[", ", ", "]<|/tool_call|>"),
    call: ("", ""),
    body: CallBody::Object { keys: &["arguments", "parameters"] },
    openers: &["<|tool_call|>"],
    closers: &["<|/tool_call|>"],
    separators: &[],
    tools: ("<|tool|>", "<|/tool|>"),
    result: ("<|tool_response|>", ""),
};

/// DeepSeek-R1 and its distilled models.
pub const DEEPSEEK_R1: CallFormat = CallFormat {
    list: ("<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>"),
    call: ("<｜tool▁call▁begin｜>", "\n```<｜tool▁call▁end｜>"),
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
    result: ("<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"),
    ..HERMES
};

pub const DEEPSEEK_V3_1: CallFormat = CallFormat {
    list: (DEEPSEEK_R1.list.0, "", DEEPSEEK_R1.list.2),
    call: (DEEPSEEK_R1.call.0, "<｜tool▁call▁end｜>"),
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
        self.list.0.is_empty() && self.call.0.is_empty()
    }

    /// Qwen's models write either of their two formats inside the same tags.
    pub(super) fn reads_xml(&self) -> bool {
        self.openers == QWEN_XML.openers
    }

    /// Whether the format has this character between its markers and a call's body.
    pub(super) fn has_punctuation(&self, character: char) -> bool {
        let parts = [self.list.0, self.list.1, self.list.2, self.call.1];
        "[],;`".contains(character) && parts.iter().any(|part| part.contains(character))
    }
}
