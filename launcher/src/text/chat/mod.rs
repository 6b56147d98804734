//! A conversation, whichever API or command it came from, and the prompt that it makes.
//!
//! - `detect` finds a model's format once, and `abilities` what its template takes, both from the
//!   conversations of `probe`.
//! - `render` writes the prompt. `repair` first rewrites what the template would refuse or drop,
//!   with `tool_text` for a template that knows no tools, and `thinking` starts the reply.
//! - `grammar` constrains the reply, if the conversation asks for that.

mod abilities;
mod conversation;
mod detect;
mod encode;
mod grammar;
mod probe;
mod render;
mod repair;
mod template;
#[cfg(test)]
mod tests;
mod thinking;
mod tool_text;

pub use conversation::{
    Conversation, Message, Part, ReasoningEffort, ResponseFormat, Role, Tool, ToolCall, ToolChoice,
};
pub(super) use detect::ChatFormat;
pub use encode::{ChatPrompt, ConversationError};
#[cfg(test)]
pub(super) use tool_text::calls as written_calls;
