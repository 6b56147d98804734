//! From a conversation to its prompt, and the grammar and parser of its reply.

use crynux_protocol::job::Token;

use super::grammar::constrain;
use super::render::{Rendered, render};
use super::template::Template;
use super::{ChatFormat, Conversation, Part, Tool};
use crate::text::generation::{PreparedJob, SamplingParams, TokenizedPrompt};
use crate::text::grammar::Grammar;
use crate::text::llm::{Llm, LoadError, PrepareError};
use crate::text::prompt::{ChatError, TextTooLong, check_text_length};
use crate::text::reply::format::THINK;
use crate::text::reply::{Constraint, ReplyParser, ReplyStart, ReplySyntax, ToolSchema};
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
    grammar: Option<Grammar>,
    turn_ends: Vec<Token>,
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
                return Err(ConversationError::NoVision(self.why_text_only()));
            }
        }
        let template = Template::of(encoder).ok_or(ConversationError::NoTemplate)?;
        let tokenizer = self.tokenizer()?;
        let format = self.chat_format.get_or_init(|| ChatFormat::detect(template, tokenizer));
        let Rendered { text, images, start, may_think } =
            render(&mut conversation, template, format)?;
        check_text_length(text.len(), max_tokens)?;
        let prompt = match images.is_empty() {
            true => encoder.encode_text(&text)?,
            false => encoder.encode(&text, images, max_tokens)?,
        };

        let mut syntax = conversation.reply_syntax(format, start);
        let grammar = conversation.needs_grammar().then(|| {
            let vocabulary =
                self.grammar_vocabulary().map_err(|error| conversation.grammar_error(error))?;
            constrain(&conversation, may_think, &mut syntax, tokenizer, vocabulary)
        });
        let turn_ends = format.calls.turn_ends.iter().filter_map(|end| tokenizer.token_to_id(end));
        let (grammar, parser) = (grammar.transpose()?, ReplyParser::new(syntax));
        Ok(ChatPrompt { prompt, grammar, parser, turn_ends: turn_ends.collect() })
    }

    /// The special tokens that set a reply's reasoning apart, for showing a reply unparsed. There
    /// are none until a conversation has been encoded.
    pub fn reasoning_markers(&self) -> impl Iterator<Item = &'static str> {
        let think = self.chat_format.get().and_then(|it| Some((it.calls, it.think?)));
        think.into_iter().flat_map(|(calls, think)| {
            let headers = calls.separators.iter().copied().filter(|_| !think.answer.is_empty());
            headers.chain([think.open, think.close])
        })
    }

    /// The job, and the parser for a [`crate::text::reply::ReplyDecoder`].
    pub fn prepare_chat(
        &self,
        chat: ChatPrompt,
        params: &SamplingParams,
    ) -> Result<(PreparedJob, ReplyParser), PrepareError> {
        let mut prepared = self.prepare(chat.prompt, params)?;
        prepared.grammar = chat.grammar;
        for token in chat.turn_ends {
            let eos_tokens = &mut prepared.job.eos_tokens;
            eos_tokens.extend(Some(token).filter(|token| !eos_tokens.contains(token)));
        }
        Ok((prepared, chat.parser))
    }
}

impl Conversation {
    pub(super) fn reply_syntax(&self, format: &ChatFormat, start: ReplyStart) -> ReplySyntax {
        ReplySyntax {
            calls: format.calls,
            think: format.think.unwrap_or(&THINK),
            tools: self.offered_tools().iter().map(Tool::schema).collect(),
            start,
            constraint: Constraint::None,
            is_single_call: self.is_single_call,
        }
    }
}

impl Tool {
    pub(super) fn schema(&self) -> ToolSchema {
        let parameters = self.parameters().cloned().unwrap_or_default();
        ToolSchema { name: self.name().into(), parameters, is_enforced: false }
    }
}
