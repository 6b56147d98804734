//! From a rendered conversation and its images to tokens and pictures.

use std::path::Path;
use std::sync::Arc;

use crynux_protocol::description::Vision;
use crynux_protocol::images::{Picture, VisionInput};
use crynux_protocol::job::Token;

use super::config::{Layout, Settings};
use super::{PendingImages, grid, tiles};
use crate::text::prompt::{ChatTemplates, Tokenizer, TokenizerError};
use crate::text::vision_input::{ImageError, ImageFile, Size};

pub const MAX_IMAGES: usize = 64;
/// Of a prompt's images as they are stored. It bounds the time that decoding takes.
pub const MAX_PIXELS_IN_ALL: usize = 1 << 28;
/// Of its pictures as the ranks get them, which must fit one frame.
pub const MAX_RESIZED_PIXELS: usize = crynux_protocol::images::MAX_JOB_PIXELS;

/// It would make transformers look for a video.
const VIDEO_TOKEN: &str = "<|video_pad|>";

#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error("the model's image processor cannot be used: {0}")]
    Settings(String),
    #[error(transparent)]
    Tokenizer(#[from] TokenizerError),
    /// Counted from 1.
    #[error("image {0} {1}")]
    Image(usize, ImageError),
    #[error("there are {0} images, and the limit is {MAX_IMAGES}")]
    TooManyImages(usize),
    #[error("the images have {0} pixels in all, and the limit is {MAX_PIXELS_IN_ALL}")]
    TooManyPixels(usize),
    #[error("the images have {0} pixels once resized, and the limit is {MAX_RESIZED_PIXELS}")]
    TooManyResizedPixels(usize),
    #[error(
        "the prompt's image tokens ({tokens}) do not match its images ({images}); the text must \
         not spell the token itself"
    )]
    Unmatched { tokens: usize, images: usize },
    #[error("the prompt has a video token, or an image with no text after it")]
    Misplaced,
    #[error("with its images the prompt has at least {tokens} tokens, and the limit is {most}")]
    TooLong { tokens: usize, most: usize },
}

pub struct Processor {
    settings: Arc<Settings>,
    tokenizer: Tokenizer,
    templates: Option<ChatTemplates>,
    image_token: Token,
    /// How a template spells it.
    placeholder: String,
}

/// The tokens, and any pictures' sizes with the files that they come from.
type Prompt = (Vec<Token>, Option<(VisionInput, PendingImages)>);

/// What an image becomes, as far as its size alone tells.
struct Share {
    tokens: usize,
    pixels: usize,
    /// Its cells, or for tiles its own size.
    shape: Size,
}

impl Processor {
    pub fn load(
        folder: &Path,
        family: &str,
        vision: &Vision,
        tokenizer: &Tokenizer,
    ) -> Result<Self, PromptError> {
        let settings = Settings::load(folder, family, vision).map_err(PromptError::Settings)?;
        let lacks = |token| PromptError::Settings(format!("the tokenizer lacks {token}"));
        // transformers would add it, with an id that the model has never seen.
        if matches!(settings.layout, Layout::Tiles(_))
            && tokenizer.encode(tiles::FENCE)?.plain.len() != 1
        {
            return Err(lacks(tiles::FENCE));
        }
        Ok(Self {
            settings: settings.into(),
            templates: tokenizer.processor_templates(folder)?,
            image_token: vision.image_token,
            placeholder: tokenizer
                .entry(vision.image_token)
                .ok_or_else(|| lacks("an image token"))?,
            tokenizer: tokenizer.clone(),
        })
    }

    /// These take a message's blocks, where the tokenizer's may take only text.
    pub fn chat_templates(&self) -> Option<&ChatTemplates> {
        self.templates.as_ref()
    }

    /// `text` has one image token for each file. No file is decoded, so the pictures have only
    /// their sizes.
    pub fn prompt(
        &self,
        text: &str,
        files: Vec<ImageFile>,
        most_tokens: usize,
    ) -> Result<Prompt, PromptError> {
        let within = |tokens: usize| match tokens > most_tokens {
            true => Err(PromptError::TooLong { tokens, most: most_tokens }),
            false => Ok(()),
        };
        let shares = self.shares(&files)?;
        let image_tokens = shares.iter().map(|share| share.tokens).sum();
        within(image_tokens)?;
        let prompt = self.tokenizer.encode_once(&self.expand(text, &shares)?)?;
        let tokens = prompt.iter().filter(|&&token| token == self.image_token).count();
        if tokens != image_tokens {
            return Err(PromptError::Unmatched { tokens, images: files.len() });
        }
        if files.is_empty() {
            return Ok((prompt, None));
        }
        within(prompt.len())?;
        let positions = match self.settings.layout {
            Layout::Tiles(_) => None,
            Layout::Grid(_) => {
                let grids: Vec<_> = shares.iter().map(|share| share.shape).collect();
                let placed = grid::place(&prompt, self.image_token, &grids);
                Some(placed.filter(|_| !text.contains(VIDEO_TOKEN)).ok_or(PromptError::Misplaced)?)
            }
        };
        let pictures = shares.iter().flat_map(|share| self.pictures(share)).collect();
        let images = VisionInput { pictures, levels: self.settings.levels.clone(), positions };
        let resized_pixels = shares.iter().map(|share| share.pixels).sum();
        let pending = PendingImages { files, settings: self.settings.clone(), resized_pixels };
        Ok((prompt, Some((images, pending))))
    }

    fn shares(&self, files: &[ImageFile]) -> Result<Vec<Share>, PromptError> {
        if files.len() > MAX_IMAGES {
            return Err(PromptError::TooManyImages(files.len()));
        }
        let pixels = files.iter().map(|file| file.size().pixels()).sum();
        if pixels > MAX_PIXELS_IN_ALL {
            return Err(PromptError::TooManyPixels(pixels));
        }
        let share = |(number, file): (usize, &ImageFile)| {
            self.share(file.size()).map_err(|error| PromptError::Image(number, error))
        };
        let shares = (1..).zip(files).map(share).collect::<Result<Vec<_>, _>>()?;
        match shares.iter().map(|share| share.pixels).fold(0, usize::saturating_add) {
            pixels if pixels > MAX_RESIZED_PIXELS => Err(PromptError::TooManyResizedPixels(pixels)),
            _ => Ok(shares),
        }
    }

    fn share(&self, image: Size) -> Result<Share, ImageError> {
        Ok(match &self.settings.layout {
            Layout::Tiles(tiles) => {
                let count = tiles.count(image);
                Share {
                    tokens: count * tiles.tokens,
                    pixels: count * tiles.side.pow(2),
                    shape: image,
                }
            }
            Layout::Grid(grid) => {
                let cells = grid.cells(image)?;
                Share { tokens: cells.pixels(), pixels: grid.resized(cells).pixels(), shape: cells }
            }
        })
    }

    /// Tiles are set apart by newlines, which can merge with the text, so this precedes tokenising.
    fn expand(&self, text: &str, shares: &[Share]) -> Result<String, PromptError> {
        let tokens = text.matches(&self.placeholder).count();
        if tokens != shares.len() {
            return Err(PromptError::Unmatched { tokens, images: shares.len() });
        }
        let mut images = shares.iter().map(|share| match &self.settings.layout {
            Layout::Tiles(tiles) => tiles.text(share.shape, &self.placeholder),
            Layout::Grid(_) => self.placeholder.repeat(share.tokens),
        });
        let with_image = |piece: &str| piece.to_owned() + &images.next().unwrap_or_default();
        Ok(text.split(&self.placeholder).map(with_image).collect())
    }

    /// With only their sizes.
    fn pictures(&self, share: &Share) -> Vec<Picture> {
        let (Size { height, width }, count) = match &self.settings.layout {
            Layout::Tiles(tiles) => (tiles.tile(), tiles.count(share.shape)),
            Layout::Grid(grid) => (grid.resized(share.shape), 1),
        };
        vec![Picture::blank(height, width); count]
    }
}
