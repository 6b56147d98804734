//! Turns generated tokens into a reply: its text, stop strings, reasoning and tool calls.
//!
//! - `detokenize` turns tokens into text as they come.
//! - `stop_strings` finds stop strings in tokens, as transformers does, and `stop_decoded` in a
//!   row's decoded text. `stop_filter` finds them in a stream and cuts them off, as OpenAI's API
//!   does.
//! - `parser` splits the text: `reasoning` takes the reasoning off the front, `stop_filter` cuts
//!   the rest, and `scanner` finds the tool calls in that, in the `hermes` or `xml` format. Each
//!   reads a character or a whole tag at a time, so token boundaries cannot change the result.

mod decoder;
mod detokenize;
mod hermes;
mod lexer;
mod parser;
mod reasoning;
mod scanner;
mod stop_decoded;
mod stop_filter;
mod stop_strings;
#[cfg(test)]
mod tests;
mod tool_call;
mod whitespace;
mod xml;

pub use decoder::{FinishReason, ReplyDecoder, ReplyDelta};
pub use detokenize::IncrementalDetokenizer;
pub use parser::{Piece, ReplyParser, StopReason};
pub use stop_decoded::DecodedStopStrings;
pub use stop_strings::StopStringCriteria;
