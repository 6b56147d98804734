//! Who holds what. The launcher's planner writes a plan, and each rank loads its share of it.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::description::{DType, Description, Layout, Part, TensorId, TensorSpec};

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
    /// The same bits on any number of ranks, in either mode, alone or in a batch.
    Invariant,
}

impl fmt::Display for Numerics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reference => "reference",
            Self::Invariant => "invariant",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub mode: Mode,
    pub numerics: Numerics,
    pub dtype: DType,
    /// Why this mode and world size, in words.
    pub reason: String,
    /// Under `invariant` tensor parallel these may be cut down to the first, which then runs with
    /// its exchanges left out. That times a shard, and computes nothing of use.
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
    /// The outputs of attention and of the MLP that the rank computes. Under `reference` it
    /// computes a part of the sum of each.
    pub hidden: Range<usize>,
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
        let elements: u64 =
            self.ranks[rank].shards(model, self.numerics).iter().map(Shard::elements).sum();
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
            hidden: 0..model.hidden,
            vocab: 0..model.vocab,
            embeds: true,
            samples: true,
            memory_bytes: 0,
        }
    }

    /// Everything that the rank loads.
    pub fn shards(&self, model: &Description, numerics: Numerics) -> Vec<Shard> {
        let tensors = model.tensors().into_iter();
        let held = tensors.filter(|tensor| self.holds(model, tensor));
        held.map(|tensor| self.shard(model, numerics, tensor)).collect()
    }

    fn holds(&self, model: &Description, tensor: &TensorSpec) -> bool {
        match (tensor.id.layer, tensor.id.part) {
            (Some(layer), _) => self.layers.contains(&layer),
            (None, Part::Embedding) => self.embeds || (self.samples && model.tied_head),
            (None, Part::PositionEmbedding) => self.embeds,
            (None, _) => self.samples,
        }
    }

    fn shard(&self, model: &Description, numerics: Numerics, tensor: TensorSpec) -> Shard {
        let mut rows = 0..tensor.shape[0];
        let mut columns = 0..tensor.shape.get(1).copied().unwrap_or(1);
        let TensorId { layer, part, bias } = tensor.id;
        let (outputs, inputs) = match model.layout {
            Layout::Conv1d if layer.is_some() && !bias => (&mut columns, &mut rows),
            _ => (&mut rows, &mut columns),
        };
        let of_heads =
            |heads: &Range<usize>| heads.start * model.head_dim..heads.end * model.head_dim;
        match part {
            Part::Query => *outputs = of_heads(&self.heads),
            Part::Key | Part::Value => *outputs = of_heads(&self.kv_heads),
            Part::Gate | Part::Up => *outputs = self.intermediate.clone(),
            Part::Head => *outputs = self.vocab.clone(),
            Part::AttentionOutput | Part::Down if numerics == Numerics::Invariant => {
                *outputs = self.hidden.clone();
            }
            // These two sum across ranks, and each rank adds the whole bias afterwards.
            Part::AttentionOutput if !bias => *inputs = of_heads(&self.heads),
            Part::Down if !bias => *inputs = self.intermediate.clone(),
            // A joined query, key and value matrix is no single block, so it is loaded whole.
            _ => {}
        }
        Shard { tensor, rows, columns }
    }
}
