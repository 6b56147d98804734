//! The families' formats of tool calls.

use super::{CallBody, CallFormat, Delimiters, ParameterTags};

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
    turn_ends: &[],
};

/// Qwen3-Coder and Qwen3.5.
pub const QWEN_XML: CallFormat = CallFormat { body: CallBody::Xml, ..HERMES };

pub const XML_PARAMETERS: ParameterTags = ParameterTags {
    key: Delimiters { open: "<parameter=", close: ">\n" },
    value_end: "\n</parameter>",
    gap: "\n",
};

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
    body: CallBody::Named { before: "", id: Some("[CALL_ID]"), after: "[ARGS]" },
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
    turn_ends: &[],
};

/// DeepSeek-R1 and its distilled models.
pub const DEEPSEEK_R1: CallFormat = CallFormat {
    list: Delimiters { open: "<｜tool▁calls▁begin｜>", close: "<｜tool▁calls▁end｜>" },
    between_calls: "\n",
    call: Delimiters {
        open: "<｜tool▁call▁begin｜>", close: "\n```<｜tool▁call▁end｜>"
    },
    body: CallBody::Named { before: "function<｜tool▁sep｜>", id: None, after: "\n```json\n" },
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
    body: CallBody::Named { before: "", id: None, after: "<｜tool▁sep｜>" },
    ..DEEPSEEK_R1
};

pub const ARG_KEY: Delimiters = Delimiters { open: "<arg_key>", close: "</arg_key>" };
pub const ARG_VALUE: Delimiters = Delimiters { open: "<arg_value>", close: "</arg_value>" };

/// GLM-4.5 and 4.6.
pub const GLM_4_5: CallFormat = CallFormat {
    call: Delimiters { open: "<tool_call>", close: "</tool_call>" },
    body: CallBody::KeyValue(ParameterTags {
        key: Delimiters { open: ARG_KEY.open, close: "</arg_key>\n<arg_value>" },
        value_end: ARG_VALUE.close,
        gap: "\n",
    }),
    separators: &[ARG_KEY.open, ARG_KEY.close, ARG_VALUE.open, ARG_VALUE.close],
    turn_ends: &["<|user|>", "<|observation|>"],
    ..HERMES
};

/// The same without line breaks.
pub const GLM_4_7: CallFormat = CallFormat {
    between_calls: "",
    body: CallBody::KeyValue(ParameterTags {
        key: Delimiters { open: ARG_KEY.open, close: "</arg_key><arg_value>" },
        value_end: ARG_VALUE.close,
        gap: "",
    }),
    ..GLM_4_5
};

/// The results of its calls are part of the model's turn, so it stops where the first would begin.
pub const GEMMA_4: CallFormat = CallFormat {
    between_calls: "",
    call: Delimiters { open: "<|tool_call>", close: "<tool_call|>" },
    body: CallBody::BareKeys { before: "call:", quote: "<|\"|>" },
    openers: &["<|tool_call>"],
    closers: &["<tool_call|>"],
    separators: &["<|\"|>"],
    result: Delimiters { open: "<|tool_response>", close: "<tool_response|>" },
    turn_ends: &["<turn|>", "<|tool_response>"],
    ..HERMES
};

/// gpt-oss.
pub const HARMONY: CallFormat = CallFormat {
    between_calls: "<|call|><|start|>assistant",
    call: Delimiters { open: harmony::CHANNEL, close: "" },
    body: CallBody::Message,
    openers: &[harmony::CHANNEL],
    closers: &[harmony::CALL, harmony::END, harmony::RETURN],
    separators: &[harmony::MESSAGE, harmony::START, harmony::CONSTRAIN],
    turn_ends: &[harmony::RETURN, harmony::CALL],
    ..HERMES
};

/// A message is `<|start|>assistant`, the rest of a header, `<|message|>`, its text, and an end. The
/// prompt has the first `<|start|>assistant`.
pub mod harmony {
    pub const START: &str = "<|start|>";
    pub const CHANNEL: &str = "<|channel|>";
    pub const CONSTRAIN: &str = "<|constrain|>";
    pub const MESSAGE: &str = "<|message|>";
    /// Ends a message, and not the turn.
    pub const END: &str = "<|end|>";
    pub const CALL: &str = "<|call|>";
    pub const RETURN: &str = "<|return|>";
    /// Comes before the name of a client's tool.
    pub const FUNCTIONS: &str = "functions.";

    /// The header of a call, from after its `<|channel|>`.
    pub fn call_header(name: &str) -> String {
        format!("commentary to={FUNCTIONS}{name} {CONSTRAIN}json{MESSAGE}")
    }
}

/// Where two fit a model equally, the earlier one is taken.
pub const CALL_FORMATS: [&CallFormat; 12] = [
    &HARMONY,
    &GEMMA_4,
    &GLM_4_5,
    &GLM_4_7,
    &MISTRAL_ARGS,
    &MISTRAL_LIST,
    &PHI_4_MINI,
    &DEEPSEEK_R1,
    &DEEPSEEK_V3_1,
    &HERMES,
    &QWEN_XML,
    &LLAMA,
];
