//! Grammars that constrain an answer, written in llguidance's Lark and compiled for one model.
//!
//! A grammar sees the text that the reply's detokenizer gives:
//!
//! - An ordinary token is its bytes. So is an *added* token that is not special, such as Qwen's
//!   `<tool_call>` or `<think>`: a literal or a regex matches it like the same text in pieces, and
//!   a JSON string may hold it as text.
//! - A *special* token, an EOS token, and an id that the tokenizer lacks have no text. No literal,
//!   regex or JSON string matches them.
//! - `<[id]>` matches one token of any kind, and not its text in pieces. Where a token matches both
//!   by id and as text, it is taken by id.
//! - Every EOS token is allowed wherever the grammar is complete, and need not be named.

mod compiled;
mod error;
mod schema;
#[cfg(test)]
mod tests;
mod vocabulary;

pub use compiled::Grammar;
pub use error::GrammarError;
pub use schema::json_rule;
pub use vocabulary::GrammarVocabulary;
