//! Where the memory of a rank's budget goes.

use std::ops::Add;

use serde::{Deserialize, Serialize};

/// The parts of [`super::RankPlan::memory_bytes`], in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryParts {
    pub weights: u64,
    /// Keys and values, and the states of linear attention.
    pub cache: u64,
    pub activations: u64,
    /// Image features, and what the vision tower takes beyond the activations' memory.
    pub vision: u64,
    /// Logits, and the sampler's scratch space.
    pub sampling: u64,
    /// The CUDA context, the libraries, and what the allocator adds to the weights.
    pub reserve: u64,
}

impl Add for MemoryParts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            weights: self.weights + other.weights,
            cache: self.cache + other.cache,
            activations: self.activations + other.activations,
            vision: self.vision + other.vision,
            sampling: self.sampling + other.sampling,
            reserve: self.reserve + other.reserve,
        }
    }
}

impl MemoryParts {
    /// Each part with its name.
    pub fn named(&self) -> [(&'static str, u64); 6] {
        let Self { weights, cache, activations, vision, sampling, reserve } = *self;
        [
            ("weights", weights),
            ("cache", cache),
            ("activations", activations),
            ("vision", vision),
            ("sampling", sampling),
            ("reserve", reserve),
        ]
    }

    pub fn total(&self) -> u64 {
        self.named().iter().map(|(_, bytes)| bytes).sum()
    }
}
