//! Parses `<function=NAME><parameter=KEY>VALUE</parameter></function>`, the tool call format of
//! Qwen3-Coder and Qwen3.5.
//!
//! Nothing in a value is escaped, and models drop and repeat tags, so a tag is judged by what is
//! around it. `reader` finds where a call ends, and `parameters` then splits it.

mod parameters;
mod reader;
mod schema;

pub(super) use reader::XmlReader;
