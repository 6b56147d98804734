//! From a conversation to prompt tokens, through the tokenizer or a vision model's processor.

use crynux_protocol::job::Token;
use serde_json::{Value, json};

use super::{Llm, LoadError, PrepareError};
use crate::text::chat::{Conversation, Message, Part, Role};
use crate::text::generation::TokenizedPrompt;
use crate::text::prompt::{ChatTemplates, Encoded, Tokenizer};
use crate::text::vision_input::{ImageFile, Processor, PromptError, check_no_audio_or_video};

/// A part of a message's content.
pub enum ContentPart {
    Text(String),
    /// Stands for the conversation's next image file.
    Image,
}

/// A caller writes its messages with [`Self::content`], renders them with [`Self::templates`], and
/// gives the text to [`Self::encode`].
#[derive(Clone, Copy)]
pub struct ChatEncoder<'a> {
    tokenizer: &'a Tokenizer,
    processor: Option<&'a Processor>,
}

impl<'a> ChatEncoder<'a> {
    #[cfg(test)]
    pub fn of(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, processor: None }
    }

    pub fn takes_images(self) -> bool {
        self.processor.is_some()
    }

    /// Whether even a message without images is given as a list of parts.
    pub fn needs_parts(self) -> bool {
        self.processor.is_some_and(|processor| !processor.takes_plain_text())
    }

    pub fn templates(self) -> Option<&'a ChatTemplates> {
        self.processor.map_or(self.tokenizer.chat_templates(), Processor::chat_templates)
    }

    /// A message's content: a list of parts for a processor's template, where that may read
    /// nothing else or there is an image, and otherwise one string.
    pub fn content(self, parts: Vec<ContentPart>) -> Value {
        let has_image = parts.iter().any(|part| matches!(part, ContentPart::Image));
        let parts = parts.into_iter();
        if self.needs_parts() || (has_image && self.takes_images()) {
            let block = |part| match part {
                ContentPart::Text(text) => json!({"type": "text", "text": text}),
                ContentPart::Image => json!({"type": "image"}),
            };
            return parts.map(block).collect();
        }
        let text = |part| match part {
            ContentPart::Text(text) => Some(text),
            ContentPart::Image => None,
        };
        parts.filter_map(text).collect::<String>().into()
    }

    /// Tokenises a rendered conversation. Images that would take it past `max_tokens` are refused
    /// before any is decoded.
    pub fn encode(
        self,
        rendered: &str,
        images: Vec<ImageFile>,
        max_tokens: usize,
    ) -> Result<TokenizedPrompt, PromptError> {
        let Some(processor) = self.processor else {
            // The template has written the special tokens.
            return Ok(self.tokenizer.encode(rendered)?.plain.into());
        };
        let (tokens, images) = processor.prompt(rendered, images, max_tokens)?;
        Ok(TokenizedPrompt { tokens, images })
    }

    /// The same for a conversation that has no images, whatever its text spells.
    pub fn encode_text(self, rendered: &str) -> Result<TokenizedPrompt, PromptError> {
        match self.processor {
            Some(processor) => Ok(processor.text_prompt(rendered)?.into()),
            None => self.encode(rendered, Vec::new(), usize::MAX),
        }
    }
}

impl Llm {
    /// It uses a vision model's processor even for a conversation without images, since that
    /// model's tokenizer may have no template, or one that drops plain text.
    pub fn chat_encoder(&self) -> Result<ChatEncoder<'_>, LoadError> {
        let tokenizer = self.tokenizer()?;
        let processor = self.preprocessor.image_processor(self).ok().flatten();
        Ok(ChatEncoder {
            tokenizer,
            processor: processor.filter(|it| it.chat_templates().is_some()),
        })
    }

    /// Why [`Self::chat_encoder`] takes no images.
    pub fn why_text_only(&self) -> String {
        let error = self.preprocessor.image_processor(self).err();
        error.map_or("this model reads only text".into(), |error| error.to_string())
    }

    /// Refuses images for a model whose checkpoint lacks the vision tower of its configuration.
    pub fn check_has_tower(&self) -> Result<(), PrepareError> {
        self.missing_tower.clone().map_or(Ok(()), |tower| Err(Box::new(tower).into()))
    }

    /// Refuses a prompt without images whose text spells the model's image, audio or video token.
    pub fn check_no_image_tokens(&self, prompt: &[Token]) -> Result<(), PromptError> {
        let Some(vision) = self.vision() else { return Ok(()) };
        check_no_audio_or_video(vision, prompt)?;
        match prompt.iter().filter(|&&token| token == vision.image_token).count() {
            0 => Ok(()),
            tokens => Err(PromptError::Unmatched { tokens, images: 0 }),
        }
    }

    /// A model with no chat template gets the text as it is, and can have no message before it.
    pub(super) fn encode_message(
        &self,
        mut opening: Conversation,
        text: &str,
        images: Vec<ImageFile>,
    ) -> Result<TokenizedPrompt, PrepareError> {
        if !images.is_empty() {
            self.check_has_tower()?;
            let processor = self.preprocessor.image_processor(self)?;
            let templates = processor.ok_or(PrepareError::TextOnly)?.chat_templates();
            templates.ok_or(PrepareError::NoProcessorTemplate)?;
        }
        let encoder = self.chat_encoder()?;
        let prompt = if encoder.templates().is_some() || !opening.messages.is_empty() {
            let parts = images.into_iter().map(Part::Image).chain([Part::Text(text.into())]);
            opening.messages.push(Message::new(Role::User, parts));
            self.encode_conversation(opening, self.model.plan().context)?.prompt
        } else {
            let Encoded { plain, with_special } = encoder.tokenizer.encode(text)?;
            TokenizedPrompt::from(if plain.is_empty() { plain } else { with_special })
        };
        if prompt.tokens.is_empty() {
            return Err(PrepareError::EmptyPrompt);
        }
        if prompt.images.is_none() {
            self.check_no_image_tokens(&prompt.tokens)?;
        }
        Ok(prompt)
    }
}
