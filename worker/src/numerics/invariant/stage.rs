//! A rank's weights.

use crynux_protocol::description::{Description, Experts, Layout, Part, Rope, TensorId};
use crynux_protocol::message::LoadRequest;
use crynux_protocol::plan::{Mode, RankPlan};
use tch::{Kind, Tensor};

use super::gather::{Gather, all_gather_columns, repeat_own_columns};
use super::layer::{Affine, Layer, Recurrence};
use super::linear_attention::LinearShare;
use super::rope::Rotation;
use crate::device::{Device, kind_of};
use crate::error::{Error, Result};
use crate::weights::Loader;

/// Layers count from the first of the stage.
pub struct Stage {
    pub device: Device,
    pub kind: Kind,
    pub model: Description,
    pub share: RankPlan,
    /// The shares of the ranks that hold these layers, this one's included, by rank.
    pub partners: Vec<RankPlan>,
    pub gather: Gather,
    pub embedding: Option<Tensor>,
    pub position_embedding: Option<Tensor>,
    /// The model's, and then that of layers with a window, if they have their own.
    pub rotations: Vec<Rotation>,
    pub layers: Vec<Layer>,
    pub head: Option<Head>,
}

pub struct Head {
    pub norm: Affine,
    pub projection: Affine,
}

impl Stage {
    pub fn load(device: Device, assignment: &LoadRequest, loader: &mut Loader) -> Result<Self> {
        let LoadRequest { description: model, plan, rank, .. } = assignment;
        let share = plan.ranks[*rank].clone();
        let embedding = loader.take(TensorId::weight(None, Part::Embedding))?;
        let position_embedding = loader.take(TensorId::weight(None, Part::PositionEmbedding))?;
        let layers = share.layers.clone().map(|layer| Layer::load(model, &share, layer, loader));
        let layers = layers.collect::<Result<_>>()?;
        let head = share.samples.then(|| -> Result<_> {
            let projection = match embedding.as_ref().filter(|_| model.tied_head) {
                Some(all) => {
                    Affine { weight: all.shallow_clone(), bias: None }.rows(&share.vocab)?
                }
                None => Affine::load(Layout::Linear, None, Part::Head, loader)?,
            };
            Ok(Head {
                norm: Affine::load(Layout::Linear, None, Part::FinalNorm, loader)?,
                projection,
            })
        });
        let rotations = ropes(model).map(|rope| Rotation::new(rope, device.torch()));
        Ok(Self {
            device,
            kind: kind_of(plan.dtype),
            model: model.clone(),
            partners: match plan.mode {
                Mode::TensorParallel => plan.ranks.clone(),
                Mode::DeviceMap => vec![share.clone()],
            },
            // A single rank that holds the whole model never gathers.
            gather: if plan.world_size() > 1 { all_gather_columns } else { repeat_own_columns },
            head: head.transpose()?,
            share,
            embedding,
            position_embedding,
            rotations: rotations.collect::<Result<_>>()?,
            layers,
        })
    }

    /// Uninitialised, in the model's dtype.
    pub fn matrix(&self, rows: usize, columns: usize) -> Result<Tensor> {
        Ok(Tensor::f_empty([rows as i64, columns as i64], (self.kind, self.device.torch()))?)
    }

    pub fn settings(&self, layer: usize) -> crynux_protocol::description::Layer {
        self.model.layers[self.share.layers.start + layer]
    }

    /// Which of `rotations` a layer takes, if there are any.
    pub fn rotation_of(&self, layer: usize) -> usize {
        usize::from(self.rotations.len() > 1 && self.settings(layer).window.is_some())
    }

    pub fn linear(&self) -> Option<LinearShare> {
        LinearShare::of(&self.model, &self.share)
    }

    pub fn recurrence(&self, layer: usize) -> Result<(LinearShare, &Recurrence)> {
        let both = self.linear().zip(self.layers[layer].recurrence.as_ref());
        both.ok_or_else(|| Error::fault("the layer has no linear attention"))
    }

    pub fn experts(&self) -> Result<Experts> {
        self.model.experts.ok_or_else(|| Error::fault("the model has no experts"))
    }

    /// A layer's place in a page, or for linear attention in a row's memory.
    pub fn slot(&self, layer: usize) -> usize {
        let is_linear = self.settings(layer).is_linear;
        (0..layer).filter(|&earlier| self.settings(earlier).is_linear == is_linear).count()
    }

    /// How many layers keep keys and values.
    pub fn paged_layers(&self) -> usize {
        self.layers.iter().filter(|layer| layer.recurrence.is_none()).count()
    }

    /// What linear attention keeps of a row that has taken in nothing: `[layers, memory]`.
    pub fn blank_memory(&self) -> Result<Option<Tensor>> {
        let layers = self.layers.len() - self.paged_layers();
        let Some(linear) = self.linear().filter(|_| layers > 0) else { return Ok(None) };
        let shape = [layers as i64, linear.memory() as i64];
        Ok(Some(Tensor::f_zeros(shape, (Kind::Float, self.device.torch()))?))
    }
}

/// In the order of [`Stage::rotations`].
pub fn ropes(model: &Description) -> impl Iterator<Item = &Rope> {
    model.rope().into_iter().chain(&model.window_rope)
}
