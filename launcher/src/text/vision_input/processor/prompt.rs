//! Turns a rendered conversation and its images into tokens and image sizes.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use crynux_protocol::description::{TowerKind, Vision};
use crynux_protocol::images::VisionInput;
use crynux_protocol::job::Token;

use super::config::ProcessorConfig;
use super::layout::{ImageExpansion, ImageLayout};
use super::{PendingImages, grid, tiles};
use crate::text::prompt::{ChatTemplates, Tokenizer, TokenizerError};
use crate::text::vision_input::{ImageError, ImageFile};

/// The most images in a prompt, before any is tiled.
pub const MAX_IMAGES: usize = 64;
/// The limit on a prompt's pixels before resizing, which bounds the time that decoding takes.
pub const MAX_TOTAL_PIXELS: usize = 1 << 28;
/// The limit on a prompt's pixels after resizing, which must fit one frame to the ranks.
pub const MAX_RESIZED_PIXELS: usize = crynux_protocol::images::MAX_JOB_PIXELS;

/// This token would make transformers look for a video.
const VIDEO_TOKEN: &str = "<|video_pad|>";

#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error("the model's image processor cannot be used: {0}")]
    Settings(String),
    #[error(transparent)]
    Tokenizer(#[from] TokenizerError),
    /// The image's number, counted from 1, and its error.
    #[error("image {0} {1}")]
    Image(usize, ImageError),
    #[error("there are {0} images, and the limit is {MAX_IMAGES}")]
    TooManyImages(usize),
    #[error("the images have {0} pixels in all, and the limit is {MAX_TOTAL_PIXELS}")]
    TooManyPixels(usize),
    #[error("the images have {0} pixels once resized, and the limit is {MAX_RESIZED_PIXELS}")]
    TooManyResizedPixels(usize),
    #[error(
        "the prompt's image tokens ({tokens}) do not match its images ({images}); the text must \
         not contain the image token itself"
    )]
    Unmatched { tokens: usize, images: usize },
    #[error("the prompt has a video token, or an image with no text after it")]
    Misplaced,
    #[error("the prompt has the model's {0} token, and {0} input is not supported")]
    UnsupportedMedium(&'static str),
    #[error("with its images the prompt has at least {tokens} tokens, and the limit is {max}")]
    TooLong { tokens: usize, max: usize },
}

/// Refuses a prompt that has the placeholder of either.
pub fn check_no_audio_or_video(vision: &Vision, prompt: &[Token]) -> Result<(), PromptError> {
    let TowerKind::Gemma4(tower) = &vision.design else { return Ok(()) };
    for (token, medium) in [(tower.audio_token, "audio"), (tower.video_token, "video")] {
        if prompt.iter().any(|&used| i64::from(used) == token) {
            return Err(PromptError::UnsupportedMedium(medium));
        }
    }
    Ok(())
}

pub struct Processor {
    config: Arc<ProcessorConfig>,
    tokenizer: Tokenizer,
    templates: Option<ChatTemplates>,
    vision: Vision,
    /// The image token's text.
    image_token: String,
}

/// The tokens, and any pictures' sizes with the files that they come from.
type Prompt = (Vec<Token>, Option<(VisionInput, PendingImages)>);

impl Processor {
    pub fn load(
        folder: &Path,
        vision: &Vision,
        tokenizer: &Tokenizer,
    ) -> Result<Self, PromptError> {
        let config =
            ProcessorConfig::load(folder, vision, tokenizer).map_err(PromptError::Settings)?;
        let lacks = |token| PromptError::Settings(format!("the tokenizer lacks {token}"));
        // transformers would add the token, with an id that the model has never seen.
        if matches!(config.layout, ImageLayout::Tiles(_))
            && tokenizer.encode(tiles::FAKE_IMAGE_TOKEN)?.plain.len() != 1
        {
            return Err(lacks(tiles::FAKE_IMAGE_TOKEN));
        }
        Ok(Self {
            config: config.into(),
            templates: tokenizer.processor_templates(folder)?,
            vision: vision.clone(),
            image_token: tokenizer
                .id_to_token(vision.image_token)
                .ok_or_else(|| lacks("an image token"))?,
            tokenizer: tokenizer.clone(),
        })
    }

    /// The processor's templates take a message's content parts, where the tokenizer's may take
    /// only text.
    pub fn chat_templates(&self) -> Option<&ChatTemplates> {
        self.templates.as_ref()
    }

    /// Whether its templates are known to read a message's content as a string too.
    pub fn takes_plain_text(&self) -> bool {
        !matches!(self.config.layout, ImageLayout::Tiles(_) | ImageLayout::Grid(_))
    }

    /// `text` has one placeholder for each file. No file is decoded, so the pictures have only
    /// their sizes.
    pub fn prompt(
        &self,
        text: &str,
        files: Vec<ImageFile>,
        max_tokens: usize,
    ) -> Result<Prompt, PromptError> {
        let check_length = |tokens: usize| match tokens > max_tokens {
            true => Err(PromptError::TooLong { tokens, max: max_tokens }),
            false => Ok(()),
        };
        let expansions = self.expansions(&files)?;
        let image_tokens = expansions.iter().map(ImageExpansion::tokens).sum();
        check_length(image_tokens)?;
        let prompt = self.tokenizer.encode_once(&self.expand(text, &expansions)?)?;
        check_no_audio_or_video(&self.vision, &prompt)?;
        let tokens = prompt.iter().filter(|&&token| token == self.vision.image_token).count();
        if tokens != image_tokens {
            return Err(PromptError::Unmatched { tokens, images: files.len() });
        }
        if files.is_empty() {
            return Ok((prompt, None));
        }
        check_length(prompt.len())?;
        let positions = match self.config.layout {
            ImageLayout::Grid(_) => {
                let grids: Vec<_> = expansions.iter().map(|expansion| expansion.cells).collect();
                let positions = grid::mrope_positions(&prompt, self.vision.image_token, &grids);
                Some(
                    positions
                        .filter(|_| !text.contains(VIDEO_TOKEN))
                        .ok_or(PromptError::Misplaced)?,
                )
            }
            _ => None,
        };
        let pictures = expansions.iter().flat_map(ImageExpansion::pictures).collect();
        let images = VisionInput { pictures, levels: self.config.levels.clone(), positions };
        let resized_pixels = expansions.iter().map(ImageExpansion::pixels).sum();
        let pending = PendingImages { files, config: self.config.clone(), resized_pixels };
        Ok((prompt, Some((images, pending))))
    }

    /// For a prompt without images, in which a placeholder is only text, as Mistral's `[IMG]` often
    /// is. The text is cut after each one's first character, so that no piece spells it.
    pub fn text_prompt(&self, text: &str) -> Result<Vec<Token>, PromptError> {
        let words = [self.config.layout.placeholder(&self.image_token), &self.image_token];
        let starts = words.into_iter().flat_map(|word| text.match_indices(word));
        let cuts = BTreeSet::from_iter(starts.map(|(start, _)| text.ceil_char_boundary(start + 1)));
        let (mut prompt, mut start) = (Vec::new(), 0);
        for end in cuts.into_iter().chain([text.len()]) {
            prompt.extend(match start {
                0 => self.tokenizer.encode_once(&text[..end])?,
                _ => self.tokenizer.encode(&text[start..end])?.plain,
            });
            start = end;
        }
        check_no_audio_or_video(&self.vision, &prompt)?;
        Ok(prompt)
    }

    fn expansions(&self, files: &[ImageFile]) -> Result<Vec<ImageExpansion>, PromptError> {
        if files.len() > MAX_IMAGES {
            return Err(PromptError::TooManyImages(files.len()));
        }
        let pixels = files.iter().map(|file| file.size().pixels()).sum();
        if pixels > MAX_TOTAL_PIXELS {
            return Err(PromptError::TooManyPixels(pixels));
        }
        let expansion = |(number, file): (usize, &ImageFile)| {
            self.config
                .layout
                .expansion(file.size())
                .map_err(|error| PromptError::Image(number, error))
        };
        let expansions = (1..).zip(files).map(expansion).collect::<Result<Vec<_>, _>>()?;
        match expansions.iter().map(ImageExpansion::pixels).fold(0, usize::saturating_add) {
            pixels if pixels > MAX_RESIZED_PIXELS => Err(PromptError::TooManyResizedPixels(pixels)),
            _ => Ok(expansions),
        }
    }

    /// Expands each placeholder. This comes before tokenising, since the newlines around pictures
    /// can merge with the text.
    fn expand(&self, text: &str, expansions: &[ImageExpansion]) -> Result<String, PromptError> {
        let layout = &self.config.layout;
        let placeholder = layout.placeholder(&self.image_token);
        let tokens = text.matches(placeholder).count();
        if tokens != expansions.len() {
            return Err(PromptError::Unmatched { tokens, images: expansions.len() });
        }
        let mut images = expansions.iter().map(|it| layout.text(it, &self.image_token));
        let with_image = |piece: &str| piece.to_owned() + &images.next().unwrap_or_default();
        Ok(text.split(placeholder).map(with_image).collect())
    }
}
