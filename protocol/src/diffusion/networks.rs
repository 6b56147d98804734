//! The shapes of a pipeline's networks.

use serde::{Deserialize, Serialize};

/// CLIP's stack of layers, for text or for images.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Clip {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub intermediate: usize,
    pub epsilon: f64,
    /// Whether the activation is QuickGELU, `x × sigmoid(1.702 x)`, and not the exact GELU.
    pub is_quick: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TextEncoder {
    pub clip: Clip,
    pub vocabulary: usize,
    pub positions: usize,
    /// The width of the pooled embedding, if the UNet takes one from this encoder.
    pub pooled: Option<usize>,
    /// The hidden state at the first such token is pooled. `None` means the highest token id.
    pub end_token: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unet {
    /// Each level has half the height and width of the one before, rounded up.
    pub levels: Vec<Level>,
    /// Residual layers in a block on the way down. On the way up there is one more.
    pub layers: usize,
    pub latent_channels: usize,
    pub context_width: usize,
    pub time_width: usize,
    pub groups: usize,
    pub epsilon: f64,
    /// The sinusoidal embeddings' `flip_sin_to_cos`; `frequency_shift` is their `freq_shift`.
    pub cosines_first: bool,
    pub frequency_shift: f64,
    /// Whether a transformer's `proj_in` and `proj_out` are linear layers, and not 1×1
    /// convolutions.
    pub stores_matrices: bool,
    /// The width of the guidance scale's embedding, in a guidance-distilled model.
    pub guidance_width: Option<usize>,
    pub addition: Option<AddedConditioning>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Level {
    pub width: usize,
    pub heads: usize,
    /// Layers in each of its transformers.
    pub depth: usize,
    pub attends_down: bool,
    pub attends_up: bool,
}

/// SDXL adds the pooled prompt and six numbers about the image's size to the time embedding.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AddedConditioning {
    pub pooled_width: usize,
    pub number_width: usize,
}

impl AddedConditioning {
    pub fn width(self) -> usize {
        self.pooled_width + 6 * self.number_width
    }
}

/// A block of the UNet, by its level. The first and the last include the UNet's two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnetBlock {
    Down(usize),
    Middle,
    Up(usize),
}

/// The shape of an activation of the UNet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FeatureMap {
    pub level: usize,
    pub channels: usize,
}

impl Unet {
    pub fn deepest(&self) -> usize {
        self.levels.len() - 1
    }

    pub fn blocks(&self) -> impl Iterator<Item = UnetBlock> {
        let levels = 0..self.levels.len();
        let down = levels.clone().map(UnetBlock::Down);
        down.chain([UnetBlock::Middle]).chain(levels.rev().map(UnetBlock::Up))
    }

    /// The block's name in a checkpoint.
    pub fn name(&self, block: UnetBlock) -> String {
        match block {
            UnetBlock::Down(level) => format!("down_blocks.{level}"),
            UnetBlock::Middle => "mid_block".into(),
            UnetBlock::Up(level) => format!("up_blocks.{}", self.deepest() - level),
        }
    }

    pub fn input(&self, block: UnetBlock) -> FeatureMap {
        let map = |level, from: usize| FeatureMap { level, channels: self.levels[from].width };
        match block {
            UnetBlock::Down(0) => FeatureMap { level: 0, channels: self.latent_channels },
            UnetBlock::Down(level) => map(level, level - 1),
            UnetBlock::Middle => map(self.deepest(), self.deepest()),
            UnetBlock::Up(level) => map(level, self.deepest().min(level + 1)),
        }
    }

    /// The skip connections that are stored when the block starts, oldest first.
    pub fn skips(&self, block: UnetBlock) -> Vec<FeatureMap> {
        let each = self.layers + 1;
        let count = match block {
            UnetBlock::Down(0) => 0,
            UnetBlock::Down(level) => level * each + 1,
            UnetBlock::Middle => self.levels.len() * each,
            UnetBlock::Up(level) => (level + 1) * each,
        };
        // A level's first skip is its input, which has the width of the level before.
        let skip = |index: usize| FeatureMap {
            level: index / each,
            channels: self.levels[index.saturating_sub(1) / each].width,
        };
        (0..count).map(skip).collect()
    }
}

/// The VAE's decoder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vae {
    /// The blocks' widths, in the order in which they run. Between two, the height and width
    /// double.
    pub widths: Vec<usize>,
    /// Residual layers at each width.
    pub layers: usize,
    pub groups: usize,
    /// What each channel of the latents is multiplied by, and what is then added.
    pub unscaling: Vec<[f64; 2]>,
    /// Whether it runs in float32 in a float16 pipeline.
    pub upcasts: bool,
}

/// The safety checker, which compares an image's CLIP embedding with those of some concepts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SafetyChecker {
    pub clip: Clip,
    /// An image's shorter edge is first resized to this.
    pub shorter_edge: usize,
    /// The side of the centre crop.
    pub edge: usize,
    pub patch: usize,
    pub embedding: usize,
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
}

impl SafetyChecker {
    /// The patches and the class token.
    pub fn positions(&self) -> usize {
        (self.edge / self.patch).pow(2) + 1
    }
}
