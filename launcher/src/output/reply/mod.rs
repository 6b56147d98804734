//! Splits a reply, as it is written, into its reasoning, its content and its tool calls.
//!
//! `thinking` takes the reasoning off the front, stop strings cut the answer that remains, and
//! `scanner` finds the calls in that. Each reads a character or a whole tag at a time, so it cannot
//! matter where tokens cut the text.

mod call;
mod hermes;
mod lexer;
mod parser;
mod scanner;
mod spacing;
#[cfg(test)]
mod tests;
mod thinking;
mod xml;

pub use parser::{Ending, Piece, ReplyParser};
