//! The memory model: how many bytes a rank takes. Each query is arithmetic on a few precomputed
//! sums.

mod allocator;
mod bitsandbytes;
mod drafter;
mod invariant;
mod layers;
mod memory_model;
mod packed;
mod reference;
mod weights;

pub use layers::LayerSpan;
pub use memory_model::{
    CacheSize, INVARIANT_ROWS, MemoryModel, REFERENCE_ROWS, RankShard, Role, Workload, reserve,
};

const FLOAT32: u64 = 4;
