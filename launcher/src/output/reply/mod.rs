//! Splits an answer, as it is written, into its reasoning, its content and its tool calls.

mod call;
mod hermes;
mod parser;
#[cfg(test)]
mod tests;
mod xml;

pub use parser::{Piece, ReplyParser};
