//! A model's tokenizer, generation config and image processor.

use std::sync::{Arc, OnceLock};

use super::Llm;
use crate::models::gguf::Vocabulary;
use crate::text::generation::{GenerationDefaults, GenerationError};
use crate::text::prompt::{Tokenizer, TokenizerError, TokenizerMode};
use crate::text::vision_input::{Processor, PromptError};
use crate::util::digests::UnreadableFile;

/// It can be cloned, since every later request gets the same error.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Tokenizer(Arc<TokenizerError>),
    #[error(transparent)]
    GenerationConfig(#[from] GenerationError),
    #[error(transparent)]
    ImageProcessor(Arc<PromptError>),
    #[error(transparent)]
    FilesChanged(Arc<UnreadableFile>),
}

/// Each part is read on first use, by when the ranks are already starting. Every call must pass
/// the same [`Llm`].
pub struct Preprocessor {
    source: TextSource,
    text: OnceLock<Result<(Tokenizer, GenerationDefaults), LoadError>>,
    image_processor: OnceLock<Result<Processor, LoadError>>,
}

enum TextSource {
    /// The files in the model's folder.
    Folder(TokenizerMode),
    Gguf(Box<Vocabulary>),
}

impl Preprocessor {
    pub fn new(mode: TokenizerMode) -> Self {
        Self::from_source(TextSource::Folder(mode))
    }

    pub(super) fn of_gguf(vocabulary: Vocabulary) -> Self {
        Self::from_source(TextSource::Gguf(vocabulary.into()))
    }

    fn from_source(source: TextSource) -> Self {
        Self { source, text: OnceLock::new(), image_processor: OnceLock::new() }
    }

    pub(super) fn is_of_gguf(&self) -> bool {
        matches!(self.source, TextSource::Gguf(_))
    }

    #[cfg(test)]
    pub(super) fn of(tokenizer: Tokenizer, defaults: GenerationDefaults) -> Self {
        Self { text: Ok((tokenizer, defaults)).into(), ..Self::new(TokenizerMode::TokenizerJson) }
    }

    pub fn tokenizer(&self, llm: &Llm) -> Result<&Tokenizer, LoadError> {
        Ok(&self.text(llm)?.0)
    }

    pub fn generation_defaults(&self, llm: &Llm) -> Result<&GenerationDefaults, LoadError> {
        Ok(&self.text(llm)?.1)
    }

    /// `None` for a model that reads only text.
    pub fn image_processor(&self, llm: &Llm) -> Result<Option<&Processor>, LoadError> {
        let Some(vision) = llm.vision() else { return Ok(None) };
        let tokenizer = self.tokenizer(llm)?;
        let load = || {
            Processor::load(&llm.folder, vision, tokenizer)
                .map_err(|error| LoadError::ImageProcessor(error.into()))
        };
        load_once(&self.image_processor, llm, load).map(Some)
    }

    fn text(&self, llm: &Llm) -> Result<&(Tokenizer, GenerationDefaults), LoadError> {
        load_once(&self.text, llm, || {
            let (tokenizer, defaults) = match &self.source {
                TextSource::Folder(mode) => {
                    (Tokenizer::load(&llm.folder, *mode), GenerationDefaults::load(&llm.folder))
                }
                TextSource::Gguf(vocabulary) => (
                    Tokenizer::of_gguf(vocabulary, &llm.folder),
                    Ok(GenerationDefaults::of_gguf(vocabulary.generation_config.clone())),
                ),
            };
            let tokenizer = tokenizer.map_err(|error| LoadError::Tokenizer(error.into()))?;
            Ok((tokenizer.with_context(llm.model.plan().context), defaults?))
        })
    }
}

fn load_once<'a, T>(
    cell: &'a OnceLock<Result<T, LoadError>>,
    llm: &Llm,
    load: impl FnOnce() -> Result<T, LoadError>,
) -> Result<&'a T, LoadError> {
    let checked_load = || {
        let loaded = load();
        // What has just been read may belong to other weights than those that were opened.
        llm.files.check_settings().map_err(|error| LoadError::FilesChanged(error.into()))?;
        loaded
    };
    cell.get_or_init(checked_load).as_ref().map_err(Clone::clone)
}
