//! One layer's weights, in the layout of the checkpoint.

use crynux_protocol::description::{self, DType, Description, Layout, NormKind, Part, TensorId};
use tch::{Kind, Tensor};

use super::attention::Attention;
use super::experts::Experts;
use super::linear_attention::GatedDeltaNet;
use super::mlp::Mlp;
use crate::error::Result;
use crate::nn::{Linear, Quantizer, WeightAndBias};
use crate::weights::Loader;

pub struct Layer {
    pub attention_norm: WeightAndBias,
    pub mixer: Mixer,
    pub attention_result_norm: Option<WeightAndBias>,
    pub mlp_norm: WeightAndBias,
    pub feed_forward: FeedForward,
    pub mlp_result_norm: Option<WeightAndBias>,
    pub output_scale: Option<Tensor>,
}

pub enum Mixer {
    Attention(Attention),
    LinearAttention(GatedDeltaNet),
}

pub enum FeedForward {
    Dense(Mlp),
    Sparse(Box<Experts>),
}

impl Layer {
    /// `slot` is its index among the stage's layers that attend in the same way.
    pub fn load(
        model: &Description,
        index: usize,
        slot: usize,
        loader: &mut Loader,
        quantizer: &Quantizer,
    ) -> Result<Self> {
        let settings = model.layers[index];
        let parts = &mut LayerLoader { model, layer: Some(index), loader, quantizer };
        Ok(Self {
            attention_norm: parts.norm(Part::AttentionNorm)?,
            mixer: match settings.mixer {
                description::Mixer::Linear(it) => {
                    Mixer::LinearAttention(GatedDeltaNet::load(parts, it, slot)?)
                }
                description::Mixer::Attention(it) => {
                    Mixer::Attention(Attention::load(parts, it, slot)?)
                }
            },
            attention_result_norm: parts
                .norm_if(settings.has_result_norms, Part::AttentionResultNorm)?,
            mlp_norm: parts.norm(Part::MlpNorm)?,
            feed_forward: match settings.feed_forward {
                description::FeedForward::Experts(it) => {
                    FeedForward::Sparse(Experts::load(parts, it)?.into())
                }
                description::FeedForward::Dense(it) => FeedForward::Dense(Mlp::load(parts, it)?),
            },
            mlp_result_norm: parts.norm_if(settings.has_result_norms, Part::MlpResultNorm)?,
            output_scale: parts.weight_if(settings.has_output_scale, Part::OutputScale)?,
        })
    }
}

/// Loads the tensors of one layer, or those that belong to none.
pub struct LayerLoader<'a, 'b> {
    pub model: &'a Description,
    pub layer: Option<usize>,
    pub loader: &'a mut Loader<'b>,
    pub quantizer: &'a Quantizer,
}

impl LayerLoader<'_, '_> {
    pub fn weight(&mut self, part: Part) -> Result<Tensor> {
        self.loader.weight(self.layer, part)
    }

    pub fn weight_if(&mut self, is_present: bool, part: Part) -> Result<Option<Tensor>> {
        is_present.then(|| self.weight(part)).transpose()
    }

    pub fn linear(&mut self, part: Part) -> Result<Linear> {
        self.quantizer.linear(self.matrix(part)?)
    }

    /// A matrix that is never quantised.
    pub fn matrix(&mut self, part: Part) -> Result<WeightAndBias> {
        let stored = self.weight(part)?;
        let is_transposed = self.model.layout == Layout::Conv1d && self.layer.is_some();
        let weight = if is_transposed { stored } else { stored.f_tr()? };
        Ok(WeightAndBias { weight, bias: self.bias(part)? })
    }

    /// Several matrices as one, with their outputs side by side.
    pub fn joined(&mut self, parts: &[Part]) -> Result<Linear> {
        let weight = self.stacked(parts)?.f_tr()?;
        let biases = parts.iter().filter_map(|&part| self.bias(part).transpose());
        let biases = biases.collect::<Result<Vec<_>>>()?;
        let bias = (!biases.is_empty()).then(|| Tensor::f_cat(&biases, 0));
        self.quantizer.linear(WeightAndBias { weight, bias: bias.transpose()? })
    }

    pub fn stacked(&mut self, parts: &[Part]) -> Result<Tensor> {
        self.loader.stacked(parts.iter().map(|&part| TensorId::weight(self.layer, part)))
    }

    /// A norm of the model's kind, with the scale that [`crate::nn::normalize`] multiplies by.
    pub fn norm(&mut self, part: Part) -> Result<WeightAndBias> {
        let is_kept_wide =
            self.model.keeps_norms_from_float16 && self.loader.dtype() == DType::Float16;
        let id = TensorId::weight(self.layer, part);
        let wide = is_kept_wide.then(|| self.loader.take_as(id, DType::Float32)).transpose()?;
        let stored = wide.flatten().map_or_else(|| self.weight(part), Ok)?;
        let weight = match self.model.norm.kind {
            NormKind::RmsFromOne => stored.f_to_kind(Kind::Float)?.f_add_scalar(1.0)?,
            NormKind::RmsWide => stored.f_to_kind(Kind::Float)?,
            NormKind::Rms | NormKind::Layer => stored,
        };
        Ok(WeightAndBias { weight, bias: self.bias(part)? })
    }

    fn norm_if(&mut self, is_present: bool, part: Part) -> Result<Option<WeightAndBias>> {
        is_present.then(|| self.norm(part)).transpose()
    }

    fn bias(&mut self, part: Part) -> Result<Option<Tensor>> {
        self.loader.take(TensorId::bias(self.layer, part))
    }
}
