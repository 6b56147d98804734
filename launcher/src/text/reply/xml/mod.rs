//! Parses `<function=NAME><parameter=KEY>VALUE</parameter></function>`, the tool call format of
//! Qwen3-Coder and Qwen3.5.
//!
//! Nothing in a value is escaped, and models drop and repeat tags, so a tag is judged by what is
//! around it. `reader` finds where a call ends, and `parameters` then splits it. Until then,
//! `preview` gives what is certain. Under a grammar none of that is needed, and `exact` reads the
//! call instead.
//!
//! `key_value` reads GLM's `<arg_key>` and `<arg_value>`, whose values are typed in the same way.

mod exact;
pub mod form;
mod key_value;
mod parameters;
mod preview;
mod reader;
mod schema;
mod writer;

pub(super) use exact::ExactXmlReader;
pub(super) use key_value::KeyValueReader;
pub(super) use reader::XmlReader;
