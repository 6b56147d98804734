//! Parses the calls whose arguments are JSON, or like it.
//!
//! `reader` follows a call as it is written, with the help of `cursor`, and `validate` checks it
//! once it has ended. `bare_keys` turns Gemma's calls into JSON.

mod bare_keys;
mod cursor;
mod reader;
mod validate;

pub(super) use bare_keys::BareKeysReader;
pub(super) use cursor::{JsonCursor, escape_controls};
pub(super) use reader::{JsonReader, Opening};
pub(super) use validate::is_arguments;
