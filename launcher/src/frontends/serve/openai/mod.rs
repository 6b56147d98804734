//! OpenAI's API.

pub mod chat;
pub mod choice;
pub mod completions;
pub mod generation;
pub mod images;
pub mod messages;
pub mod request;
pub mod response;
pub mod tool_format;
