//! A layer's weights: matrices as `[outputs, inputs]`, with those that share an input stacked.

use crynux_protocol::description::{Description, Part, TensorId};
use crynux_protocol::plan::LayerShard;
use tch::Tensor;

use super::feed_forward::{Experts, Mlp};
use super::mixer::Mixer;
use crate::error::Result;
use crate::weights::{Loader, Matrix, Rows};

pub struct Layer {
    pub attention_norm: Params,
    pub mixer: Mixer,
    pub mlp_norm: Params,
    /// In a layer with experts, this is the shared expert.
    pub mlp: Option<Mlp>,
    pub experts: Option<Experts>,
    /// The norms of the mixer's result and of the feed-forward's.
    pub result_norms: [Option<Params>; 2],
    pub output_scale: Option<Tensor>,
}

pub struct Linear {
    pub weight: Matrix,
    pub bias: Option<Tensor>,
}

/// A norm's scale and bias.
pub struct Params {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

impl Layer {
    pub fn load(
        model: &Description,
        shard: &LayerShard,
        layer: usize,
        loader: &mut Loader,
    ) -> Result<Self> {
        let settings = model.layers[layer];
        let parts = &mut LayerLoader { layer: Some(layer), loader };
        Ok(Self {
            attention_norm: parts.norm(Part::AttentionNorm)?,
            mixer: Mixer::load(settings.mixer, model.layout, shard, parts)?,
            mlp_norm: parts.norm(Part::MlpNorm)?,
            mlp: settings.mlp().map(|mlp| Mlp::load(mlp, parts)).transpose()?,
            experts: settings.experts().map(|it| Experts::load(it, shard, parts)).transpose()?,
            result_norms: [
                parts.optional_norm(Part::AttentionResultNorm)?,
                parts.optional_norm(Part::MlpResultNorm)?,
            ],
            output_scale: parts.optional(Part::OutputScale)?,
        })
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let mlp = self.mlp.iter().flat_map(|mlp| [&mlp.up, &mlp.down]);
        let experts = self.experts.iter().flat_map(|it| [&it.router.matrix, &it.up, &it.down]);
        let all = [&self.mixer.qkv, &self.mixer.output].into_iter().chain(mlp).chain(experts);
        all.map(|it| &it.weight)
    }
}

/// Loads one layer's tensors.
pub struct LayerLoader<'a, 'b> {
    pub layer: Option<usize>,
    pub loader: &'a mut Loader<'b>,
}

impl LayerLoader<'_, '_> {
    pub fn weight(&mut self, part: Part) -> Result<Tensor> {
        self.loader.weight(self.layer, part)
    }

    /// `None` if the layer has no such part.
    pub fn optional(&mut self, part: Part) -> Result<Option<Tensor>> {
        self.loader.take(TensorId::weight(self.layer, part))
    }

    pub fn norm(&mut self, part: Part) -> Result<Params> {
        Params::load(self.layer, part, self.loader)
    }

    pub fn optional_norm(&mut self, part: Part) -> Result<Option<Params>> {
        self.loader.has(TensorId::weight(self.layer, part)).then(|| self.norm(part)).transpose()
    }

    pub fn affine(&mut self, parts: &[Part], is_gated: bool) -> Result<Linear> {
        let parts = Vec::from_iter(parts.iter().map(|&part| self.all_rows(part)));
        Linear::load(&parts, is_gated, self.loader)
    }

    pub fn all_rows(&self, part: Part) -> Rows {
        Rows::all(TensorId::weight(self.layer, part))
    }

    /// `first` counts from the shard's first row.
    pub fn rows(&self, part: Part, first: usize, count: usize) -> Rows {
        Rows { outputs: Some(first..first + count), ..self.all_rows(part) }
    }
}

impl Linear {
    /// Loads each part straight into its place, since a card's allocator would keep the memory of
    /// a temporary. See [`Loader::matrix`].
    pub fn load(parts: &[Rows], is_gated: bool, loader: &mut Loader) -> Result<Self> {
        let bias = Self::load_bias(parts, loader)?;
        Ok(Self { weight: loader.matrix(parts, is_gated)?, bias })
    }

    pub fn load_bias(parts: &[Rows], loader: &mut Loader) -> Result<Option<Tensor>> {
        let bias = |rows: &Rows| Rows { id: TensorId { bias: true, ..rows.id }, ..rows.clone() };
        let biases: Vec<_> = parts.iter().map(bias).collect();
        let is_biased = biases.iter().all(|rows| loader.has(rows.id));
        is_biased.then(|| Ok(loader.stacked_rows(&biases)?.f_view([-1])?)).transpose()
    }
}

impl Params {
    pub fn load(layer: Option<usize>, part: Part, loader: &mut Loader) -> Result<Self> {
        let weight = loader.weight(layer, part)?;
        Ok(Self { weight, bias: loader.take(TensorId::bias(layer, part))? })
    }
}
