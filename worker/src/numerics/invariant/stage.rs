//! A rank's weights under `invariant`.

use crynux_protocol::description::{Description, Experts, Part, Rope, TensorId};
use crynux_protocol::message::LoadRequest;
use crynux_protocol::plan::{Mode, Paging, Pool, RankPlan};
use crynux_quant::Tiles;
use tch::{Kind, Tensor};

use super::layer::{Layer, Linear, LinearAttentionWeights, Params};
use super::linear_attention::LinearAttentionShard;
use super::rope::RopeTable;
use crate::device::{Device, kind_of};
use crate::error::{Error, Result};
use crate::weights::{Loader, Matrix, Rows, Segment};

/// The layers that a rank holds. Layer indices count from the first of the stage.
pub struct Stage {
    pub device: Device,
    pub kind: Kind,
    pub model: Description,
    pub shard: RankPlan,
    pub paging: Paging,
    /// The shards of the ranks that hold these layers, this one's included, by rank.
    pub peer_shards: Vec<RankPlan>,
    pub embedding: Option<Matrix>,
    pub position_embedding: Option<Tensor>,
    /// The model's table, and then that of sliding-window layers, if they have their own.
    pub rope_tables: Vec<RopeTable>,
    pub layers: Vec<Layer>,
    pub head: Option<Head>,
}

pub struct Head {
    pub norm: Params,
    pub projection: Linear,
}

impl Stage {
    pub fn load(device: Device, request: &LoadRequest, loader: &mut Loader) -> Result<Self> {
        let LoadRequest { description: model, plan, rank, .. } = request;
        let shard = plan.ranks[*rank].clone();
        let [table, head] =
            [Part::Embedding, Part::Head].map(|part| Rows::all(TensorId::weight(None, part)));
        let embedding = loader.has(table.id).then(|| loader.matrix(&[table], false)).transpose()?;
        let position_embedding = loader.take(TensorId::weight(None, Part::PositionEmbedding))?;
        let layers = shard.layers.clone().map(|layer| Layer::load(model, &shard, layer, loader));
        let layers = layers.collect::<Result<_>>()?;
        let head = shard.samples.then(|| -> Result<_> {
            let projection = match embedding.as_ref().filter(|_| model.tied_head) {
                Some(all) => Linear { weight: all.slice(&shard.vocab)?, bias: None },
                None => Linear::load(&[head], false, loader)?,
            };
            Ok(Head { norm: Params::load(None, Part::FinalNorm, loader)?, projection })
        });
        let rope_tables = ropes(model).map(|rope| RopeTable::new(rope, device.torch()));
        Ok(Self {
            device,
            kind: kind_of(plan.dtype),
            model: model.clone(),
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
        })
    }

    /// An uninitialised matrix in the model's dtype.
    pub fn matrix(&self, rows: usize, columns: usize) -> Result<Tensor> {
        Ok(Tensor::f_empty([rows as i64, columns as i64], (self.kind, self.device.torch()))?)
    }

    /// The layout of each packed matrix, with repeats.
    pub fn packed_layouts(&self) -> impl Iterator<Item = Tiles> {
        let head = self.head.iter().map(|head| &head.projection.weight);
        let all = self.layers.iter().flat_map(Layer::matrices).chain(&self.embedding).chain(head);
        all.flat_map(|matrix| &matrix.segments).filter_map(|segment| match segment {
            Segment::Dense(_) => None,
            Segment::Packed(packed) => Some(packed.tiles),
        })
    }

    pub fn settings(&self, layer: usize) -> crynux_protocol::description::Layer {
        self.model.layers[self.shard.layers.start + layer]
    }

    /// Which of `rope_tables` a layer takes, if there are any.
    pub fn rope_table_index(&self, layer: usize) -> usize {
        usize::from(self.rope_tables.len() > 1 && self.settings(layer).window.is_some())
    }

    pub fn linear(&self) -> Option<LinearAttentionShard> {
        LinearAttentionShard::of(&self.model, &self.shard)
    }

    pub fn linear_attention(
        &self,
        layer: usize,
    ) -> Result<(LinearAttentionShard, &LinearAttentionWeights)> {
        let both = self.linear().zip(self.layers[layer].linear_attention.as_ref());
        both.ok_or_else(|| Error::fault("the layer has no linear attention"))
    }

    pub fn experts(&self) -> Result<Experts> {
        self.model.experts.ok_or_else(|| Error::fault("the model has no experts"))
    }

    pub fn pool_of(&self, layer: usize) -> Pool {
        self.paging.pool_of(&self.settings(layer))
    }

    /// A layer's index in a block of its pool.
    pub fn slot(&self, layer: usize) -> usize {
        (0..layer).filter(|&earlier| self.pool_of(earlier) == self.pool_of(layer)).count()
    }

    pub fn layers_in(&self, pool: Pool) -> usize {
        (0..self.layers.len()).filter(|&layer| self.pool_of(layer) == pool).count()
    }
}

/// The model's RoPE settings, in the order of [`Stage::rope_tables`].
pub fn ropes(model: &Description) -> impl Iterator<Item = &Rope> {
    model.rope().into_iter().chain(&model.window_rope)
}
