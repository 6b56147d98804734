//! A model's text side: its tokenizer, its generation settings and its image processor.

use std::sync::OnceLock;

use super::{Llm, OpenError};
use crate::crynux::task::{GenerationDefaults, Origin, TaskError};
use crate::text::prompt::{Tokenizer, Trust};
use crate::text::vision_input::Processor;

pub(crate) struct TextSide {
    pub tokenizer: Tokenizer,
    pub defaults: GenerationDefaults,
    processor: OnceLock<Result<Processor, TaskError>>,
}

/// One for each [`Origin`]. Each is read on first use, by when the ranks are already starting.
#[derive(Default)]
pub(super) struct TextSides {
    as_stock: OnceLock<Result<TextSide, TaskError>>,
    as_saved: OnceLock<Result<TextSide, TaskError>>,
}

impl Llm {
    pub fn tokenizer(&self, origin: Origin) -> Result<&Tokenizer, TaskError> {
        Ok(&self.text(origin)?.tokenizer)
    }

    /// `None` for a model that reads only text.
    pub fn processor(&self, origin: Origin) -> Result<Option<&Processor>, TaskError> {
        let description = self.model.description();
        let Some(vision) = self.vision() else { return Ok(None) };
        let TextSide { tokenizer, processor, .. } = self.text(origin)?;
        let load = || Ok(Processor::load(&self.folder, &description.family, vision, tokenizer)?);
        processor.get_or_init(|| self.if_unchanged(load())).as_ref().map(Some).map_err(Clone::clone)
    }

    /// The processor, if a conversation of the user's own should go through it even without images:
    /// a vision model's tokenizer may have no template, or one that drops plain text.
    pub fn chat_processor(&self) -> Option<&Processor> {
        self.processor(Origin::Prompt).ok()?.filter(|it| it.chat_templates().is_some())
    }

    pub(crate) fn text(&self, origin: Origin) -> Result<&TextSide, TaskError> {
        let (side, trust) = match origin {
            Origin::Crynux => (&self.text.as_stock, Trust::Class),
            Origin::Prompt => (&self.text.as_saved, Trust::File),
        };
        let load = || {
            let tokenizer = Tokenizer::load(&self.folder, trust).map_err(|error| {
                TaskError::execution(error).summarised("the model's tokenizer cannot be used")
            })?;
            Ok(TextSide {
                tokenizer: tokenizer.with_context(self.model.plan().context),
                defaults: GenerationDefaults::load(&self.folder)?,
                processor: OnceLock::new(),
            })
        };
        side.get_or_init(|| self.if_unchanged(load())).as_ref().map_err(Clone::clone)
    }

    /// What has just been read may belong to other weights than those that were opened.
    fn if_unchanged<T>(&self, read: Result<T, TaskError>) -> Result<T, TaskError> {
        self.files.check_settings().map_err(OpenError::from)?;
        read
    }
}
