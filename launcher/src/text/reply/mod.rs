//! Turns generated tokens into a reply: its text, stop strings, reasoning and tool calls.
//!
//! - `decoder` does all of that for one row, and `detokenize` turns tokens into text as they come.
//! - `stop_strings` finds stop strings in tokens, as transformers does, and `stop_decoded` in a
//!   row's decoded text. `stop_filter` finds them in a stream and cuts them off, as OpenAI's API
//!   does.
//! - `format` describes how each family writes calls and reasoning.
//! - `parser` splits the text: `reasoning` takes the reasoning off the front, `stop_filter` cuts
//!   the rest, and `answer` streams the calls that `scanner` finds in that, with the `json` or the
//!   `xml` reader. Each reads a character or a whole tag at a time, so token boundaries cannot
//!   change the result.
//! - `channels` does the parser's work for gpt-oss, whose reply is a series of messages.

mod answer;
mod channels;
mod decoder;
mod detokenize;
pub mod format;
mod json;
mod lexer;
mod parser;
mod reasoning;
mod scanner;
mod stop_decoded;
mod stop_filter;
mod stop_strings;
mod syntax;
#[cfg(test)]
mod tests;
mod tool_call;
mod whitespace;
mod xml;

pub use decoder::{FinishReason, ReplyDecoder};
pub use detokenize::IncrementalDetokenizer;
pub use parser::{ReplyDelta, ReplyEnd, ReplyParser};
pub use stop_decoded::DecodedStopStrings;
pub use stop_strings::StopStringCriteria;
pub use syntax::{Constraint, ReplyStart, ReplySyntax, ToolSchema};
pub use xml::form as xml_form;
