//! A rank's weights under `invariant`.

use crynux_protocol::description::{Description, Experts, Part, TensorId};
use crynux_protocol::message::LoadRequest;
use crynux_protocol::plan::{LayerShard, Mode, Paging, Pool, RankPlan};
use crynux_quant::Tiles;
use tch::{Kind, Tensor};

use super::attention::AttentionShard;
use super::common_blocks::CommonBlocks;
use super::layer::{Layer, Linear, Params};
use super::linear_attention::LinearAttentionShard;
use super::mixer::LinearAttentionWeights;
use super::rope::RopeTable;
use crate::device::{Device, kind_of};
use crate::error::{Error, Result};
use crate::weights::{Loader, Matrix, Rows, Segment};

/// The layers that a rank holds. Layer indices count from the first of the stage.
pub struct Stage {
    pub device: Device,
    pub kind: Kind,
    pub model: Description,
    pub common: CommonBlocks,
    pub shard: RankPlan,
    pub paging: Paging,
    /// The shards of the ranks that hold these layers, this one's included, by rank.
    pub peer_shards: Vec<RankPlan>,
    pub embedding: Option<Matrix>,
    pub position_embedding: Option<Tensor>,
    /// One for each of [`Description::ropes`].
    pub rope_tables: Vec<RopeTable>,
    pub layers: Vec<Layer>,
    pub head: Option<Head>,
    /// Only a prediction head has it.
    pub input_projection: Option<InputProjection>,
    /// Whether it drafts for another stage, which draws the tokens from its logits.
    pub is_drafter: bool,
}

/// See [`Description::is_prediction_head`].
pub struct InputProjection {
    pub embedding_norm: Params,
    pub hidden_norm: Params,
    pub projection: Linear,
}

pub struct Head {
    pub norm: Params,
    pub projection: Linear,
}

impl Stage {
    pub fn load(device: Device, request: &LoadRequest, loader: &mut Loader) -> Result<Self> {
        Self::load_for(None, device, request, loader)
    }

    /// `request` is from [`LoadRequest::of_drafter`].
    pub fn load_drafter(&self, request: &LoadRequest, loader: &mut Loader) -> Result<Self> {
        Self::load_for(Some(self), self.device, request, loader)
    }

    fn load_for(
        target: Option<&Self>,
        device: Device,
        request: &LoadRequest,
        loader: &mut Loader,
    ) -> Result<Self> {
        let LoadRequest { description: model, plan, rank, .. } = request;
        let (shard, common) = (plan.ranks[*rank].clone(), CommonBlocks::of(model)?);
        let [table, head] =
            [Part::Embedding, Part::Head].map(|part| Rows::all(TensorId::weight(None, part)));
        let owner = target.filter(|_| model.is_prediction_head);
        let view = |matrix: &Matrix| matrix.slice(&(0..matrix.rows()));
        let embedding = match owner {
            Some(owner) => owner.embedding.as_ref().map(view),
            None => loader.has(table.id).then(|| loader.matrix(&[table], false)),
        };
        let embedding = embedding.transpose()?;
        let input_projection = owner.map(|_| InputProjection::load(loader)).transpose()?;
        let position_embedding = loader.take(TensorId::weight(None, Part::PositionEmbedding))?;
        let load_layer =
            |layer: usize| Layer::load(model, &shard.layer_shards[layer], layer, loader);
        let layers = shard.layers.clone().map(load_layer).collect::<Result<_>>()?;
        let head = shard.samples.then(|| -> Result<_> {
            let shared = owner.and_then(|owner| owner.head.as_ref());
            let projection = match (shared, embedding.as_ref().filter(|_| model.tied_head)) {
                (Some(head), _) => Linear { weight: view(&head.projection.weight)?, bias: None },
                (None, Some(all)) => Linear { weight: all.slice(&shard.vocab)?, bias: None },
                (None, None) => Linear::load(&[head], false, loader)?,
            };
            Ok(Head { norm: Params::load(None, Part::FinalNorm, loader)?, projection })
        });
        let rope_tables = model.ropes.iter().map(|rope| RopeTable::new(rope, device.torch()));
        Ok(Self {
            device,
            kind: kind_of(plan.dtype),
            model: model.clone(),
            common,
            paging: plan.paging.ok_or_else(|| Error::fault("the plan has no paged cache"))?,
            peer_shards: match plan.mode {
                Mode::TensorParallel => plan.ranks.clone(),
                Mode::DeviceMap => vec![shard.clone()],
            },
            head: head.transpose()?,
            shard,
            embedding,
            position_embedding,
            rope_tables: rope_tables.collect::<Result<_>>()?,
            layers,
            input_projection,
            is_drafter: target.is_some(),
        })
    }

    pub fn draws_tokens(&self) -> bool {
        self.shard.samples && !self.is_drafter
    }

    /// Whether a prediction head takes its hidden states. That head's own are its next input.
    pub fn gives_hidden_states(&self) -> bool {
        self.shard.has_prediction_head() || self.model.is_prediction_head
    }

    /// An uninitialised matrix in the model's dtype.
    pub fn matrix(&self, rows: usize, columns: usize) -> Result<Tensor> {
        Ok(Tensor::f_empty([rows as i64, columns as i64], (self.kind, self.device.torch()))?)
    }

    /// The layout of each packed matrix, with repeats.
    pub fn packed_layouts(&self) -> impl Iterator<Item = Tiles> {
        let head = self.head.iter().map(|head| &head.projection.weight);
        let input = self.input_projection.iter().map(|input| &input.projection.weight);
        let layers = self.layers.iter().flat_map(Layer::matrices);
        let all = layers.chain(&self.embedding).chain(head).chain(input);
        all.flat_map(|matrix| &matrix.segments).filter_map(|segment| match segment {
            Segment::Dense(_) => None,
            Segment::Packed(packed) => Some(packed.tiles),
        })
    }

    pub fn settings(&self, layer: usize) -> crynux_protocol::description::Layer {
        self.model.layers[self.shard.layers.start + layer]
    }

    /// The part of a layer that one of `peer_shards` has.
    pub fn layer_shard<'a>(&self, rank: &'a RankPlan, layer: usize) -> &'a LayerShard {
        &rank.layer_shards[self.shard.layers.start + layer]
    }

    pub fn attention(&self, layer: usize) -> Result<AttentionShard> {
        let (settings, shard) = (self.settings(layer), self.layer_shard(&self.shard, layer));
        let attention = settings.attention().map(|&it| AttentionShard::new(it, shard));
        attention.ok_or_else(|| Error::fault("the layer has no attention over a cache"))
    }

    pub fn rope_table(&self, attention: &AttentionShard) -> Option<&RopeTable> {
        attention.model.rope.map(|index| &self.rope_tables[index])
    }

    pub fn linear(&self) -> Option<LinearAttentionShard> {
        let layer = self.model.layers.iter().position(|it| it.linear_attention().is_some())?;
        Some(LinearAttentionShard::new(self.common.linear?, &self.shard.layer_shards[layer]))
    }

    pub fn linear_attention(
        &self,
        layer: usize,
    ) -> Result<(LinearAttentionShard, &LinearAttentionWeights)> {
        let both = self.linear().zip(self.layers[layer].mixer.linear_attention.as_ref());
        both.ok_or_else(|| Error::fault("the layer has no linear attention"))
    }

    pub fn experts(&self) -> Result<Experts> {
        self.common.experts.ok_or_else(|| Error::fault("the model has no experts"))
    }

    pub fn pool_of(&self, layer: usize) -> Pool {
        self.paging.pool_of(&self.settings(layer))
    }

    /// A layer's index in a block of its pool.
    pub fn slot(&self, layer: usize) -> usize {
        (0..layer).filter(|&earlier| self.pool_of(earlier) == self.pool_of(layer)).count()
    }

    /// What the layers before `end` take of a page in `pool`, which is where that one starts.
    pub fn page_elements(&self, pool: Pool, end: usize) -> usize {
        let layers = (0..end).filter(|&layer| self.pool_of(layer) == pool);
        let shards = layers.flat_map(|layer| self.attention(layer));
        shards.map(|shard| shard.page_elements(self.paging.dtype)).sum()
    }

    pub fn layers_in(&self, pool: Pool) -> usize {
        (0..self.layers.len()).filter(|&layer| self.pool_of(layer) == pool).count()
    }
}

impl InputProjection {
    fn load(loader: &mut Loader) -> Result<Self> {
        let rows = Rows::all(TensorId::weight(None, Part::InputProjection));
        Ok(Self {
            embedding_norm: Params::load(None, Part::EmbeddingNorm, loader)?,
            hidden_norm: Params::load(None, Part::HiddenNorm, loader)?,
            projection: Linear::load(&[rows], false, loader)?,
        })
    }
}
