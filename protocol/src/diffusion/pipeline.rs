//! A diffusion pipeline as a sequence of units, of which each rank holds a consecutive range.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{SafetyChecker, TextEncoder, Unet, UnetBlock, Vae};
use crate::description::DType;
use crate::plan::Plan;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pipeline {
    /// The family's name. It is for messages: no arithmetic depends on it.
    pub family: String,
    pub encoders: Vec<TextEncoder>,
    pub unet: Unet,
    pub vae: Vae,
    pub checker: Option<SafetyChecker>,
    /// A LoRA, by the network and module that each part changes, as in `unet.conv_in`.
    pub adapters: BTreeMap<String, Adapter>,
}

/// One module's LoRA. A rank merges it into the weight as it loads it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adapter {
    pub rank: usize,
    pub scale: f64,
}

/// The part of a pipeline that one unit holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Component {
    Encoder(usize),
    Unet(UnetBlock),
    Vae,
    SafetyChecker,
}

impl Component {
    /// Its network's name, which is also that of its folder.
    pub fn network(self) -> &'static str {
        match self {
            Self::Encoder(0) => "text_encoder",
            Self::Encoder(_) => "text_encoder_2",
            Self::Unet(_) => "unet",
            Self::Vae => "vae",
            Self::SafetyChecker => "safety_checker",
        }
    }
}

impl Pipeline {
    pub fn is_xl(&self) -> bool {
        self.unet.addition.is_some()
    }

    pub fn has_checker(&self) -> bool {
        self.checker.is_some()
    }

    /// The VAE's scale factor, along one edge.
    pub fn pixels_per_latent(&self) -> usize {
        1 << (self.vae.widths.len() - 1)
    }

    /// Whether the UNet is told the guidance scale, and so needs no negative prompt.
    pub fn takes_guidance_embedding(&self) -> bool {
        self.unet.guidance_width.is_some()
    }

    /// Each unit's component, in the order in which they run.
    pub fn components(&self) -> Vec<Component> {
        let encoders = (0..self.encoders.len()).map(Component::Encoder);
        let checker = self.checker.as_ref().map(|_| Component::SafetyChecker);
        let blocks = self.unet.blocks().map(Component::Unet);
        encoders.chain(blocks).chain([Component::Vae]).chain(checker).collect()
    }

    /// Where the UNet is among the units.
    pub fn unet_units(&self) -> Range<usize> {
        self.encoders.len()..self.encoders.len() + self.unet.blocks().count()
    }

    /// The dtype that a component computes in, when the pipeline is asked for `dtype`.
    pub fn dtype_of(&self, component: Component, dtype: DType) -> DType {
        match (component, dtype) {
            (Component::Vae, DType::Float16) if self.vae.upcasts => DType::Float32,
            _ => dtype,
        }
    }

    /// In a pipeline's plan, a rank's `layers` are its units, and the context is in pixels.
    pub fn weight_bytes(&self, plan: &Plan, rank: usize) -> u64 {
        let units = self.units(plan.dtype, 0);
        units[plan.ranks[rank].layers.clone()].iter().map(|unit| unit.weight_bytes).sum()
    }
}
