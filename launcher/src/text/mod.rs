//! Language and vision-language models: from a conversation to a job, and from tokens to a reply.

pub mod chat;
pub mod generation;
pub mod grammar;
mod json_type;
pub mod llm;
pub mod prompt;
pub mod reply;
pub mod vision_input;
