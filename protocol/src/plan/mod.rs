//! Which rank holds what. The launcher's planner writes a plan, and each rank loads its part of it.

mod memory;
mod numerics;
mod paging;
mod shards;

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::memory::MemoryParts;
pub use self::numerics::{KvCache, Numerics, Transformers};
pub use self::paging::{CacheDType, Paging, PerPool, Pool, SLAB_PAGES};
pub use self::shards::Shard;
use crate::description::{DType, Description, Layer};
use crate::draft::{DrafterKind, DrafterShard, Speculation};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Every rank holds a shard of every layer.
    TensorParallel,
    /// Pipeline parallel: every rank holds whole layers, and sends its activations to the next.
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub mode: Mode,
    pub numerics: Numerics,
    /// Always the default under `invariant`. The fingerprint tells whether it changes results.
    pub transformers: Transformers,
    pub dtype: DType,
    /// Why this mode and world size, in words.
    pub reason: String,
    /// Under `invariant` tensor parallel the list may be cut to its first rank, which then runs
    /// without peers. That times a shard, and computes nothing of use.
    pub ranks: Vec<RankPlan>,
    /// The most tokens in one sequence, prompt included.
    pub context: usize,
    /// The most tokens that the KV cache holds, over all tasks in flight. At least `context`.
    pub token_capacity: usize,
    /// How many rows have memory of their own, over all tasks in flight, if that is a limit.
    pub row_capacity: Option<usize>,
    /// The blocks of the cache, for a decoder under `invariant`.
    pub paging: Option<Paging>,
    /// Always off without `paging`.
    pub speculation: Speculation,
    /// A hash of the choices in the plan that change results. It leaves out the weights, the build
    /// and the libraries: with the same of those, plans with one fingerprint give the same bytes.
    pub fingerprint: String,
}

/// One rank's part of the model. Under a device map every range but `layers` is whole.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankPlan {
    /// The index of the rank's device among those that the planner was given.
    pub slot: usize,
    pub layers: Range<usize>,
    /// The rank's shard of each of the model's layers, of which it holds those in `layers`.
    pub layer_shards: Vec<LayerShard>,
    /// The outputs of attention and of the MLP that the rank computes. Under `reference` it
    /// computes a partial sum of each.
    pub hidden: Range<usize>,
    /// The logits that the rank computes, if it holds the head. Under `reference` these are also
    /// its rows of an embedding that is tied to the head.
    pub vocab: Range<usize>,
    /// Under `reference` tensor parallel, the rank's block of the inputs of every row-parallel
    /// matmul, and of the outputs of those that transformers cuts with no regard to heads and then
    /// gathers: the fused ones, and all of linear attention's. The heads and the intermediate range
    /// that follow a gathered matmul are whole.
    pub block: Block,
    /// Whether the rank turns tokens and images into embeddings.
    pub embeds: bool,
    /// Whether the rank holds the final norm and the head, and samples.
    pub samples: bool,
    pub drafter: Option<Box<DrafterShard>>,
    /// All the memory that the planner expects the rank to take, its drafter's share included.
    pub memory_bytes: u64,
    /// What that is the sum of.
    pub memory_parts: MemoryParts,
    /// The pinned host memory that its [`LayerShard::host_experts`] take, which is no part of that.
    pub host_bytes: u64,
}

/// A rank's part of a layer. A range is empty where the layer has no such thing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerShard {
    /// Query heads, or the value heads of linear attention.
    pub heads: Range<usize>,
    /// The KV heads or key heads that those need.
    pub kv_heads: Range<usize>,
    /// The intermediate range of the dense MLP or the shared expert.
    pub intermediate: Range<usize>,
    /// The intermediate range of each expert. Every rank holds a shard of all experts.
    pub expert_intermediate: Range<usize>,
    /// How many experts have the rank's shard in host memory. At least one is on the card.
    pub host_experts: usize,
}

impl LayerShard {
    pub fn whole(layer: &Layer) -> Self {
        let [heads, kv_heads] = layer.mixer.heads();
        Self {
            heads: 0..heads,
            kv_heads: 0..kv_heads,
            intermediate: 0..layer.mlp().map_or(0, |mlp| mlp.intermediate),
            expert_intermediate: 0..layer.experts().map_or(0, |it| it.mlp.intermediate),
            host_experts: 0,
        }
    }
}

/// Part `index` of `count` equal parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    pub index: usize,
    pub count: usize,
}

impl Default for Block {
    fn default() -> Self {
        Self::WHOLE
    }
}

impl Block {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    pub fn of(self, size: usize) -> Range<usize> {
        size / self.count * self.index..size / self.count * (self.index + 1)
    }
}

impl Plan {
    pub fn world_size(&self) -> usize {
        self.ranks.len()
    }

    /// See [`Numerics::all_reduces`].
    pub fn all_reduces(&self) -> bool {
        self.numerics.all_reduces(self.mode)
    }

    /// Whether a step passes from rank to rank, so that tokens return through the launcher.
    pub fn is_pipelined(&self) -> bool {
        self.mode == Mode::DeviceMap && self.world_size() > 1
    }

    /// Whether every rank holds a whole image pipeline, and generates images of its own.
    pub fn is_data_parallel(&self) -> bool {
        self.mode == Mode::DeviceMap && self.ranks.iter().all(|rank| rank.embeds && rank.samples)
    }

    /// Those on the rank's device, with its drafter's.
    pub fn weight_bytes(&self, model: &Description, rank: usize) -> u64 {
        let rank = &self.ranks[rank];
        let own = rank.shards(model, self.numerics).into_iter();
        let drafter = rank.drafter.iter().map(|drafter| drafter.plan.memory_parts.weights);
        own.map(|shard| shard.bytes(model, self.dtype)).chain(drafter).sum::<u64>()
            - rank.host_bytes
    }
}

impl RankPlan {
    pub fn has_prediction_head(&self) -> bool {
        self.drafter.as_ref().is_some_and(|drafter| drafter.kind == DrafterKind::PredictionHead)
    }

    /// The plan of a rank that runs the model alone.
    pub fn whole(model: &Description) -> Self {
        Self {
            slot: 0,
            layers: 0..model.layers.len(),
            layer_shards: model.layers.iter().map(LayerShard::whole).collect(),
            hidden: 0..model.hidden,
            vocab: 0..model.vocab,
            block: Block::WHOLE,
            embeds: true,
            samples: true,
            drafter: None,
            memory_bytes: 0,
            memory_parts: MemoryParts::default(),
            host_bytes: 0,
        }
    }
}
