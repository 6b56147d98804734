//! Python's string handling and formatting, which both prompts and results depend on.

mod json;
mod repr;
mod strings;

pub(super) use json::JsonStyle;
pub use json::{json_float, json_string};
pub(super) use repr::to_str;
pub use strings::is_space;
pub(super) use strings::{split, split_lines, strip};
