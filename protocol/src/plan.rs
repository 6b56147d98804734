//! Who holds what. The launcher's planner writes a plan, and each rank loads its share of it.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::description::{DType, Description, Part, TensorSpec};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Every rank holds a slice of every layer.
    TensorParallel,
    /// Every rank holds whole layers, and hands its activations to the next.
    DeviceMap,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TensorParallel => "tensor parallel",
            Self::DeviceMap => "device map",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Numerics {
    /// The same bits as transformers.
    Reference,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub mode: Mode,
    pub numerics: Numerics,
    pub dtype: DType,
    /// Why this mode and world size, in words.
    pub reason: String,
    pub ranks: Vec<RankPlan>,
    /// The most tokens in one sequence, prompt included.
    pub context: usize,
    /// The most tokens that the KV cache holds, over all tasks in flight. At least `context`.
    pub token_capacity: usize,
    /// A hash of everything that moves bits. Plans with one fingerprint give the same bytes.
    pub fingerprint: String,
}

/// One rank's share. Under a device map every range but `layers` is whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankPlan {
    /// The index of the rank's device among those that the planner was given.
    pub slot: usize,
    pub layers: Range<usize>,
    pub heads: Range<usize>,
    pub kv_heads: Range<usize>,
    pub intermediate: Range<usize>,
    /// The logits that the rank computes, if it holds the head.
    pub vocab: Range<usize>,
    /// Whether the rank turns tokens into embeddings.
    pub embeds: bool,
    /// Whether the rank holds the final norm and the head, and samples.
    pub samples: bool,
    /// All the memory that the planner expects the rank to take, weights included.
    pub memory_bytes: u64,
}

/// The block of a tensor that one rank holds. A vector is a matrix of one column.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    pub tensor: TensorSpec,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Shard {
    pub fn elements(&self) -> u64 {
        self.rows.len() as u64 * self.columns.len() as u64
    }
}

impl Plan {
    pub fn world_size(&self) -> usize {
        self.ranks.len()
    }

    /// Whether a step passes from rank to rank, so that tokens return through the launcher.
    pub fn is_pipelined(&self) -> bool {
        self.mode == Mode::DeviceMap && self.world_size() > 1
    }

    pub fn weight_bytes(&self, model: &Description, rank: usize) -> u64 {
        let elements: u64 = self.ranks[rank].shards(model).iter().map(Shard::elements).sum();
        elements * self.dtype.bytes() as u64
    }
}

impl RankPlan {
    /// The share of a rank that runs the model alone.
    pub fn whole(model: &Description) -> Self {
        Self {
            slot: 0,
            layers: 0..model.layers.len(),
            heads: 0..model.heads,
            kv_heads: 0..model.kv_heads,
            intermediate: 0..model.intermediate,
            vocab: 0..model.vocab,
            embeds: true,
            samples: true,
            memory_bytes: 0,
        }
    }

    /// Everything that the rank loads.
    pub fn shards(&self, model: &Description) -> Vec<Shard> {
        let tensors = model.tensors().into_iter();
        let held = tensors.filter(|tensor| self.holds(model, tensor));
        held.map(|tensor| self.shard(model, tensor)).collect()
    }

    fn holds(&self, model: &Description, tensor: &TensorSpec) -> bool {
        match (tensor.id.layer, tensor.id.part) {
            (Some(layer), _) => self.layers.contains(&layer),
            (None, Part::Embedding) => self.embeds || (self.samples && model.tied_head),
            (None, Part::PositionEmbedding) => self.embeds,
            (None, _) => self.samples,
        }
    }

    fn shard(&self, model: &Description, tensor: TensorSpec) -> Shard {
        let mut rows = 0..tensor.shape[0];
        let mut columns = 0..tensor.shape.get(1).copied().unwrap_or(1);
        let of_heads =
            |heads: &Range<usize>| heads.start * model.head_dim..heads.end * model.head_dim;
        match tensor.id.part {
            _ if !model.has_tp_plan => {}
            Part::Query => rows = of_heads(&self.heads),
            Part::Key | Part::Value => rows = of_heads(&self.kv_heads),
            Part::Gate | Part::Up => rows = self.intermediate.clone(),
            Part::Head => rows = self.vocab.clone(),
            // These two sum across ranks, and each rank adds the whole bias afterwards.
            Part::AttentionOutput if !tensor.id.bias => columns = of_heads(&self.heads),
            Part::Down if !tensor.id.bias => columns = self.intermediate.clone(),
            _ => {}
        }
        Shard { tensor, rows, columns }
    }
}
