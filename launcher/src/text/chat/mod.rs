//! A conversation, whichever API or command it came from, and the prompt that it makes.

mod conversation;
mod encode;
mod render;
mod tool_format;

pub use conversation::{
    Conversation, Message, Part, ReasoningEffort, ResponseFormat, Role, Tool, ToolCall, ToolChoice,
};
pub use encode::{ChatPrompt, ConversationError};
