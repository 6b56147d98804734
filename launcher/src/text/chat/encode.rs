//! From a conversation to its prompt, and the parser of its reply.

use serde_json::json;

use super::tool_format::supports_tool_calls;
use super::{Conversation, Part, ToolChoice, render};
use crate::text::generation::{PreparedJob, SamplingParams, TokenizedPrompt};
use crate::text::llm::{Llm, LoadError, PrepareError};
use crate::text::prompt::{ChatError, TemplateInput, TextTooLong, check_text_length};
use crate::text::reply::ReplyParser;
use crate::text::vision_input::PromptError;

#[derive(Debug, thiserror::Error)]
pub enum ConversationError {
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error("the model has no chat template")]
    NoTemplate,
    #[error("the conversation cannot be rendered: {0}")]
    Template(#[from] ChatError),
    #[error(transparent)]
    TooLong(#[from] TextTooLong),
    #[error(transparent)]
    Prompt(#[from] PromptError),
    #[error("the conversation holds an image, but {0}")]
    NoVision(String),
    #[error("{0}")]
    Tools(String),
    #[error("{0}")]
    ToolChoice(String),
    #[error("{0}")]
    ResponseFormat(String),
}

pub struct ChatPrompt {
    pub prompt: TokenizedPrompt,
    parser: ReplyParser,
}

impl Llm {
    /// A prompt that is far past `max_tokens` is refused before it is tokenised.
    pub fn encode_conversation(
        &self,
        mut conversation: Conversation,
        max_tokens: usize,
    ) -> Result<ChatPrompt, ConversationError> {
        let encoder = self.chat_encoder()?;
        if !encoder.takes_images() {
            conversation.omit_images_from_tools();
        }
        let mut parts = conversation.messages.iter().flat_map(|message| &message.content);
        if parts.any(|part| matches!(part, Part::Image(_))) {
            if let Some(tower) = &self.missing_tower {
                return Err(ConversationError::NoVision(tower.to_string()));
            }
            if !encoder.takes_images() {
                return Err(ConversationError::NoVision("this model reads only text".into()));
            }
        }
        let templates = encoder.templates().ok_or(ConversationError::NoTemplate)?;
        let (messages, images) = render::messages(conversation.messages, encoder);
        let offered = conversation.tools.into_iter();
        let tools: Vec<_> = offered
            .filter(|_| conversation.tool_choice != ToolChoice::None)
            .map(|tool| json!({"type": "function", "function": tool.function}))
            .collect();
        let tool_entries: Vec<_> = tools.iter().cloned().map(render::entries).collect();
        let text = templates.render(&TemplateInput {
            tool_choice: None,
            messages: &messages,
            tools: Some(&tool_entries[..]).filter(|tools| !tools.is_empty()),
            arguments: &conversation.template_arguments,
            now: chrono::Local::now().naive_local(),
        })?;
        if !tools.is_empty() && !supports_tool_calls(templates) {
            let why = "the model's template has neither the Hermes nor the Qwen format";
            return Err(ConversationError::Tools(why.into()));
        }
        check_text_length(text.len(), max_tokens)?;
        let mut parser = ReplyParser::new(&text, &tools);
        parser.is_single_call = conversation.is_single_call;
        Ok(ChatPrompt { prompt: encoder.encode(&text, images, max_tokens)?, parser })
    }

    /// The job, and the parser for a [`crate::text::reply::ReplyDecoder`].
    pub fn prepare_chat(
        &self,
        chat: ChatPrompt,
        params: &SamplingParams,
    ) -> Result<(PreparedJob, ReplyParser), PrepareError> {
        Ok((self.prepare(chat.prompt, params)?, chat.parser))
    }
}
