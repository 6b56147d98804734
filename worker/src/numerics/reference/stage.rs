//! A rank's weights under `reference`.

use crynux_protocol::description::{Description, Part, TensorId};
use crynux_protocol::message::LoadRequest;
use crynux_protocol::plan::{Mode, RankPlan, Transformers};
use tch::{Kind, Tensor};

use super::fused::Fused;
use super::fused_check;
use super::layer::{Layer, LayerLoader, Mixer};
use super::linear_attention::GatedDeltaNet;
use super::rope::RotaryEmbedding;
use super::side_streams::SideStreams;
use crate::device::{Device, kind_of};
use crate::error::{Error, Result};
use crate::nn::{Quantizer, WeightAndBias};
use crate::weights::Loader;

pub struct Stage {
    pub device: Device,
    pub kind: Kind,
    pub transformers: Transformers,
    pub model: Description,
    pub shard: RankPlan,
    /// Whether each layer is spread over the ranks, whose partial results are then summed.
    pub sharded: bool,
    /// If it is tied to a head that is split, it has only the rank's range of the vocabulary.
    pub embedding: Option<Tensor>,
    /// A single number in the model's dtype.
    pub embedding_scale: Option<Tensor>,
    pub position_embedding: Option<Tensor>,
    /// One for each of the model's RoPE settings.
    pub rotaries: Vec<RotaryEmbedding>,
    pub layers: Vec<Layer>,
    pub head: Option<Head>,
    /// These two speed up a card, and do not change the result.
    pub fused: Option<Fused>,
    pub side_streams: Option<SideStreams>,
}

pub struct Head {
    pub norm: WeightAndBias,
    pub projection: WeightAndBias,
}

impl Stage {
    pub fn load(device: Device, request: &LoadRequest, loader: &mut Loader) -> Result<Self> {
        let LoadRequest { description: model, plan, rank, .. } = request;
        let shard = plan.ranks[*rank].clone();
        let quantizer = Quantizer::new(device, model.bitsandbytes)?;
        let embedding = loader.take(TensorId::weight(None, Part::Embedding))?;
        let position_embedding = loader.take(TensorId::weight(None, Part::PositionEmbedding))?;
        let layers = shard.layers.clone().map(|index| {
            let earlier = model.layers[shard.layers.start..index].iter();
            let attends = model.layers[index].attention().is_some();
            let slot = earlier.filter(|layer| layer.attention().is_some() == attends);
            Layer::load(model, index, slot.count(), loader, &quantizer)
        });
        let layers = layers.collect::<Result<_>>()?;
        let head = shard.samples.then(|| Head::load(model, embedding.as_ref(), loader));
        let kind = kind_of(plan.dtype);
        let embedding_scale = model.embedding_scale.map(|scale| {
            Tensor::f_scalar_tensor(scale, (Kind::Float, device.torch()))?.f_to_kind(kind)
        });
        let rotaries = model.ropes.iter().map(|rope| RotaryEmbedding::new(rope, device));
        let mut stage = Self {
            device,
            kind,
            transformers: plan.transformers,
            model: model.clone(),
            sharded: plan.mode == Mode::TensorParallel && plan.world_size() > 1,
            head: head.transpose()?,
            shard,
            embedding,
            position_embedding,
            embedding_scale: embedding_scale.transpose()?,
            rotaries: rotaries.collect::<Result<_>>()?,
            layers,
            fused: None,
            side_streams: None,
        };
        stage.fused = stage.checked_fusions();
        let side_streams =
            stage.device.stream().map(|stream| SideStreams::new(stream, stage.options()));
        stage.side_streams = side_streams.transpose()?;
        Ok(stage)
    }

    /// The fused kernels, if they agree with libtorch. Without them the result is the same but
    /// slower.
    fn checked_fusions(&self) -> Option<Fused> {
        let checked =
            Fused::load(self.device, &self.model, self.kind).and_then(|fused| match fused {
                Some(fused) if !fused_check::agrees(&fused, self)? => {
                    Err(Error::fault("their results differ from this libtorch's"))
                }
                fused => Ok(fused),
            });
        checked
            .inspect_err(|error| tracing::warn!("running without fused kernels: {error}"))
            .ok()?
    }

    pub fn linear_layers(&self) -> impl Iterator<Item = &GatedDeltaNet> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::LinearAttention(linear) => Some(linear),
            Mixer::Attention(_) => None,
        })
    }

    pub fn options(&self) -> (Kind, tch::Device) {
        (self.kind, self.device.torch())
    }
}

impl Head {
    fn load(model: &Description, embedding: Option<&Tensor>, loader: &mut Loader) -> Result<Self> {
        let mut parts = LayerLoader { model, layer: None, loader, quantizer: &Quantizer::None };
        Ok(Self {
            norm: parts.norm(Part::FinalNorm)?,
            projection: match embedding.filter(|_| model.tied_head) {
                Some(embedding) => WeightAndBias { weight: embedding.f_tr()?, bias: None },
                None => parts.matrix(Part::Head)?,
            },
        })
    }
}
