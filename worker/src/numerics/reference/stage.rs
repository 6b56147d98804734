//! A rank's weights, in the layout of the checkpoint.

use crynux_protocol::description::{Description, Layout, Part, TensorId};
use crynux_protocol::message::Assignment;
use crynux_protocol::plan::{Mode, RankPlan};
use tch::{Kind, Tensor};

use super::branches::Branches;
use super::fused::Fused;
use super::fused_check;
use crate::decoder::Frequencies;
use crate::device::{Device, kind_of};
use crate::error::{Error, Result};
use crate::weights::Loader;

pub struct Stage {
    pub device: Device,
    pub kind: Kind,
    pub model: Description,
    pub share: RankPlan,
    /// Whether each layer is spread over the ranks, whose partial results are then summed.
    pub sharded: bool,
    pub embedding: Option<Tensor>,
    pub position_embedding: Option<Tensor>,
    pub frequencies: Option<Frequencies>,
    pub layers: Vec<Layer>,
    pub head: Option<Head>,
    /// These two are for a card, and move no bit.
    pub fused: Option<Fused>,
    pub branches: Option<Branches>,
}

pub struct Layer {
    pub attention_norm: Affine,
    pub qkv: Qkv,
    /// For queries and for keys.
    pub head_norms: Option<[Affine; 2]>,
    pub output: Affine,
    pub mlp_norm: Affine,
    pub gate: Option<Affine>,
    pub up: Affine,
    pub down: Affine,
}

pub enum Qkv {
    Separate([Affine; 3]),
    Joined(Affine),
}

pub struct Head {
    pub norm: Affine,
    pub projection: Affine,
}

/// A norm's scale, or a matrix seen as `[inputs, outputs]`, with its bias.
pub struct Affine {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

impl Stage {
    pub fn load(device: Device, assignment: &Assignment, loader: &mut Loader) -> Result<Self> {
        let Assignment { description: model, plan, rank, .. } = assignment;
        let share = plan.ranks[*rank].clone();
        let embedding = loader.take(TensorId::weight(None, Part::Embedding))?;
        let position_embedding = loader.take(TensorId::weight(None, Part::PositionEmbedding))?;
        let layers = share.layers.clone().map(|layer| Layer::load(model, layer, loader));
        let layers = layers.collect::<Result<_>>()?;
        let head = share.samples.then(|| Head::load(model, embedding.as_ref(), loader));
        let frequencies = model.rope().map(|rope| Frequencies::new(rope, false, device.torch()));
        let frequencies = frequencies.transpose()?;
        let mut stage = Self {
            device,
            kind: kind_of(plan.dtype),
            model: model.clone(),
            sharded: plan.mode == Mode::TensorParallel && plan.world_size() > 1,
            head: head.transpose()?,
            share,
            embedding,
            position_embedding,
            frequencies,
            layers,
            fused: None,
            branches: None,
        };
        stage.fused = stage.checked_fusions();
        let branches = stage.device.stream().map(|stream| Branches::new(stream, stage.options()));
        stage.branches = branches.transpose()?;
        Ok(stage)
    }

    /// Without them the same bits only come more slowly.
    fn checked_fusions(&self) -> Option<Fused> {
        let checked =
            Fused::load(self.device, &self.model, self.kind).and_then(|fused| match fused {
                Some(fused) if !fused_check::agrees(&fused, self)? => {
                    Err(Error::fault("they differ from this libtorch's"))
                }
                fused => Ok(fused),
            });
        checked
            .inspect_err(|error| tracing::warn!("running without fused kernels: {error}"))
            .ok()?
    }

    pub fn options(&self) -> (Kind, tch::Device) {
        (self.kind, self.device.torch())
    }
}

impl Layer {
    fn load(model: &Description, layer: usize, loader: &mut Loader) -> Result<Self> {
        let mut load = |part| Affine::load(model.layout, Some(layer), part, loader);
        Ok(Self {
            attention_norm: load(Part::AttentionNorm)?,
            qkv: match model.layout {
                Layout::Linear | Layout::Joined => {
                    Qkv::Separate([load(Part::Query)?, load(Part::Key)?, load(Part::Value)?])
                }
                Layout::Conv1d => Qkv::Joined(load(Part::QueryKeyValue)?),
            },
            head_norms: match model.qk_norm {
                true => Some([load(Part::QueryNorm)?, load(Part::KeyNorm)?]),
                false => None,
            },
            output: load(Part::AttentionOutput)?,
            mlp_norm: load(Part::MlpNorm)?,
            gate: model.gated_mlp.then(|| load(Part::Gate)).transpose()?,
            up: load(Part::Up)?,
            down: load(Part::Down)?,
        })
    }
}

impl Head {
    fn load(model: &Description, embedding: Option<&Tensor>, loader: &mut Loader) -> Result<Self> {
        Ok(Self {
            norm: Affine::load(Layout::Linear, None, Part::FinalNorm, loader)?,
            projection: match embedding.filter(|_| model.tied_head) {
                Some(embedding) => Affine { weight: embedding.f_tr()?, bias: None },
                None => Affine::load(Layout::Linear, None, Part::Head, loader)?,
            },
        })
    }
}

impl Affine {
    fn load(layout: Layout, layer: Option<usize>, part: Part, loader: &mut Loader) -> Result<Self> {
        let stored = loader.weight(layer, part)?;
        let weight = if layout == Layout::Linear { stored.f_tr()? } else { stored };
        Ok(Self { weight, bias: loader.take(TensorId::bias(layer, part))? })
    }
}
