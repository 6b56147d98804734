//! Splits a reply, as it is written, into its reasoning, its content and its tool calls.
//!
//! `thinking` takes the reasoning off the front, stop strings cut the answer that remains, and
//! `scanner` finds the calls in that. Each reads a character or a whole tag at a time, so it cannot
//! matter where tokens cut the text.

mod detokenize;
mod hermes;
mod lexer;
mod parser;
mod reasoning;
mod scanner;
mod stop_filter;
mod stop_strings;
#[cfg(test)]
mod tests;
mod tool_call;
mod whitespace;
mod xml;

pub use detokenize::{TextStream, answer_text};
pub use parser::{Ending, Piece, ReplyParser};
pub use stop_strings::StopStrings;
