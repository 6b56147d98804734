//! Turns a rendered conversation and its images into tokens and image sizes.

use std::path::Path;
use std::sync::Arc;

use crynux_protocol::description::Vision;
use crynux_protocol::images::{Picture, VisionInput};
use crynux_protocol::job::Token;

use super::config::{ImageLayout, ProcessorConfig};
use super::{PendingImages, grid, tiles};
use crate::text::prompt::{ChatTemplates, Tokenizer, TokenizerError};
use crate::text::vision_input::{ImageError, ImageFile, Size};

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
    #[error("with its images the prompt has at least {tokens} tokens, and the limit is {max}")]
    TooLong { tokens: usize, max: usize },
}

pub struct Processor {
    config: Arc<ProcessorConfig>,
    tokenizer: Tokenizer,
    templates: Option<ChatTemplates>,
    image_token: Token,
    /// The image token's text.
    placeholder: String,
}

/// The tokens, and any pictures' sizes with the files that they come from.
type Prompt = (Vec<Token>, Option<(VisionInput, PendingImages)>);

/// The tokens and pixels that an image expands to, which depend only on its size.
struct ImageExpansion {
    tokens: usize,
    pixels: usize,
    /// The grid's rows and columns, or for tiles the image's own size.
    shape: Size,
}

impl Processor {
    pub fn load(
        folder: &Path,
        family: &str,
        vision: &Vision,
        tokenizer: &Tokenizer,
    ) -> Result<Self, PromptError> {
        let config =
            ProcessorConfig::load(folder, family, vision).map_err(PromptError::Settings)?;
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
            image_token: vision.image_token,
            placeholder: tokenizer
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

    /// `text` has one image token for each file. No file is decoded, so the pictures have only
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
        let image_tokens = expansions.iter().map(|expansion| expansion.tokens).sum();
        check_length(image_tokens)?;
        let prompt = self.tokenizer.encode_once(&self.expand(text, &expansions)?)?;
        let tokens = prompt.iter().filter(|&&token| token == self.image_token).count();
        if tokens != image_tokens {
            return Err(PromptError::Unmatched { tokens, images: files.len() });
        }
        if files.is_empty() {
            return Ok((prompt, None));
        }
        check_length(prompt.len())?;
        let positions = match self.config.layout {
            ImageLayout::Tiles(_) => None,
            ImageLayout::Grid(_) => {
                let grids: Vec<_> = expansions.iter().map(|expansion| expansion.shape).collect();
                let positions = grid::mrope_positions(&prompt, self.image_token, &grids);
                Some(
                    positions
                        .filter(|_| !text.contains(VIDEO_TOKEN))
                        .ok_or(PromptError::Misplaced)?,
                )
            }
        };
        let pictures = expansions.iter().flat_map(|expansion| self.pictures(expansion)).collect();
        let images = VisionInput { pictures, levels: self.config.levels.clone(), positions };
        let resized_pixels = expansions.iter().map(|expansion| expansion.pixels).sum();
        let pending = PendingImages { files, config: self.config.clone(), resized_pixels };
        Ok((prompt, Some((images, pending))))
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
            self.expansion(file.size()).map_err(|error| PromptError::Image(number, error))
        };
        let expansions = (1..).zip(files).map(expansion).collect::<Result<Vec<_>, _>>()?;
        match expansions.iter().map(|expansion| expansion.pixels).fold(0, usize::saturating_add) {
            pixels if pixels > MAX_RESIZED_PIXELS => Err(PromptError::TooManyResizedPixels(pixels)),
            _ => Ok(expansions),
        }
    }

    fn expansion(&self, image: Size) -> Result<ImageExpansion, ImageError> {
        Ok(match &self.config.layout {
            ImageLayout::Tiles(tiles) => {
                let count = tiles.count(image);
                ImageExpansion {
                    tokens: count * tiles.tokens,
                    pixels: count * tiles.side.pow(2),
                    shape: image,
                }
            }
            ImageLayout::Grid(grid) => {
                let cells = grid.cells(image)?;
                ImageExpansion {
                    tokens: cells.pixels(),
                    pixels: grid.resized(cells).pixels(),
                    shape: cells,
                }
            }
        })
    }

    /// Expands each image token. This comes before tokenising, since the newlines between tiles can
    /// merge with the text.
    fn expand(&self, text: &str, expansions: &[ImageExpansion]) -> Result<String, PromptError> {
        let tokens = text.matches(&self.placeholder).count();
        if tokens != expansions.len() {
            return Err(PromptError::Unmatched { tokens, images: expansions.len() });
        }
        let mut images = expansions.iter().map(|expansion| match &self.config.layout {
            ImageLayout::Tiles(tiles) => tiles.text(expansion.shape, &self.placeholder),
            ImageLayout::Grid(_) => self.placeholder.repeat(expansion.tokens),
        });
        let with_image = |piece: &str| piece.to_owned() + &images.next().unwrap_or_default();
        Ok(text.split(&self.placeholder).map(with_image).collect())
    }

    /// An image's pictures, with their sizes but no pixels.
    fn pictures(&self, expansion: &ImageExpansion) -> Vec<Picture> {
        let (Size { height, width }, count) = match &self.config.layout {
            ImageLayout::Tiles(tiles) => (tiles.tile(), tiles.count(expansion.shape)),
            ImageLayout::Grid(grid) => (grid.resized(expansion.shape), 1),
        };
        vec![Picture::size_only(height, width); count]
    }
}
