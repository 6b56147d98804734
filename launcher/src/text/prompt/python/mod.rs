//! Python's ways with text, which reach both the prompt and the result.

mod json;
mod repr;
mod strings;

pub(super) use json::JsonStyle;
pub use json::json_string;
pub(super) use repr::to_str;
pub use strings::is_space;
pub(super) use strings::{split, split_lines, strip};
