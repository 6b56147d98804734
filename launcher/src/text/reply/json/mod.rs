//! Parses the calls whose arguments are JSON, which is every format but Qwen's XML.
//!
//! `reader` follows a call as it is written, with the help of `cursor`, and `validate` checks it
//! once it has ended.

mod cursor;
mod reader;
mod validate;

pub(super) use cursor::{JsonCursor, escape_controls};
pub(super) use reader::{JsonReader, Opening};
