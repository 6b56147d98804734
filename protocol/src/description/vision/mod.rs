//! A vision tower: what turns pictures into embeddings.
//!
//! Every tower cuts pictures into patches, runs them through blocks of attention and an MLP, and
//! merges each square of patches into one of the decoder's tokens.

mod image_tokens;
mod modules;
mod names;
mod scratch;

use serde::{Deserialize, Serialize};

pub use self::image_tokens::ImageMismatch;
pub use self::modules::{Module, ModuleScope, Role};
use super::{Activation, Description, Norm};
use crate::images::Picture;
use crate::job::Token;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vision {
    /// The placeholder token, whose positions in a prompt take the tower's embeddings.
    pub image_token: Token,
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The side of the square of patches that makes one token.
    pub merge: usize,
    /// How many video frames a patch spans. A picture is repeated to fill them.
    pub frames: usize,
    pub depth: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    /// The scale of the attention scores.
    pub attention_scale: f64,
    pub norm: Norm,
    pub activation: Activation,
    /// The width of an embedding, which is the decoder's hidden size.
    pub output: usize,
    pub design: TowerKind,
}

/// A `side` is that of a square table of learned positions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TowerKind {
    /// Idefics3's and SmolVLM's. Pictures are squares of one size, and a patch takes the nearest
    /// learned position.
    Tiled {
        side: usize,
    },
    /// Qwen2.5-VL's. RoPE is by row and column, and the MLP is gated.
    Windowed {
        /// The side of the squares that attention stays within, in tokens.
        window: usize,
        /// The blocks that attend to a whole picture instead.
        global: Vec<usize>,
    },
    /// Qwen3-VL's and Qwen3.5's. It uses RoPE, and a patch interpolates four learned positions.
    Interpolated {
        side: usize,
        /// DeepStack: the blocks whose outputs also feed the decoder's first layers. Ascending.
        deep: Vec<usize>,
    },
    /// Gemma 3's. A picture has one patch for each learned position, and a token is the mean of its
    /// patches.
    Siglip {
        side: usize,
    },
    Gemma4(Gemma4Tower),
    Pixtral(PixtralTower),
}

/// It has RoPE and a learned position for each axis, and a token is the mean of its patches.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gemma4Tower {
    /// How many rows or columns of patches have a learned position.
    pub positions: usize,
    pub theta: f64,
    /// The most tokens of a picture. transformers pads every picture to that many.
    pub max_tokens: usize,
    /// Whether each token is shifted and scaled by learned vectors before its norm.
    pub standardizes: bool,
    /// The placeholders of what the model could also be shown, and we do not run.
    pub audio_token: i64,
    pub video_token: i64,
}

/// Mistral 3's. It has RoPE, and transformers joins all of a prompt's pictures into one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PixtralTower {
    /// The longer side of the largest picture, in pixels.
    pub image_size: usize,
    pub theta: f64,
    /// The projector's norm has the decoder's epsilon.
    pub projector_epsilon: f64,
    pub projector_activation: Activation,
    pub has_projector_bias: bool,
}

impl Description {
    /// The tokens of the largest picture, if the decoder must have all of a picture's in one pass.
    pub fn whole_picture_tokens(&self) -> Option<usize> {
        let sees_whole = self.attentions().any(|attention| attention.sees_whole_pictures);
        self.vision.as_ref().filter(|_| sees_whole).map(Vision::picture_tokens)
    }
}

impl Vision {
    pub fn head_dim(&self) -> usize {
        self.hidden / self.heads
    }

    /// The rows and columns of a picture's patches. Pixels that fill no patch are left out.
    pub fn grid(&self, picture: &Picture) -> [usize; 2] {
        [picture.height / self.patch, picture.width / self.patch]
    }

    pub fn deep_blocks(&self) -> &[usize] {
        match &self.design {
            TowerKind::Interpolated { deep, .. } => deep,
            _ => &[],
        }
    }

    /// How many of the decoder's first layers have more of the tower's features added after them.
    /// The stage that holds the tower holds these too.
    pub fn deep_layers(&self) -> usize {
        self.deep_blocks().len()
    }
}
