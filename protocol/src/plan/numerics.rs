//! The two kinds of arithmetic, and what each means for caching and splitting.
//!
//! The launcher asks these questions and does not match on [`Numerics`] itself.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Mode;
use crate::description::Description;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Numerics {
    /// Bit-identical to transformers.
    #[default]
    Reference,
    /// Bit-identical on any number of ranks, in either mode, alone or in a batch.
    Invariant,
}

/// The release of transformers whose arithmetic `reference` has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Transformers {
    #[default]
    V5_14,
    V5_19,
}

/// How a rank keeps keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvCache {
    /// A task reserves memory for all that it may generate as soon as it is admitted.
    Contiguous,
    /// A task takes pages as it grows, and its rows share the full pages of their prompt.
    Paged,
}

impl Numerics {
    pub fn kv_cache(self) -> KvCache {
        match self {
            Self::Reference => KvCache::Contiguous,
            Self::Invariant => KvCache::Paged,
        }
    }

    /// Whether it follows transformers in all things: libtorch's kernels, the order of cards, the
    /// tensor-parallel plan and beam search.
    pub fn matches_transformers(self) -> bool {
        self == Self::Reference
    }

    /// Whether results are the same in either mode, on any number of ranks and threads.
    pub fn is_split_invariant(self) -> bool {
        self == Self::Invariant
    }

    /// Whether partial sums are added across ranks, in an order that NCCL chooses. Otherwise an
    /// exchange only carries bytes.
    pub fn all_reduces(self, mode: Mode) -> bool {
        mode == Mode::TensorParallel && !self.is_split_invariant()
    }
}

impl Transformers {
    /// Whether its tensor-parallel plan splits the embedding by vocabulary.
    pub fn splits_embedding(self, model: &Description) -> bool {
        self == Self::V5_19 && model.declares_tied_head
    }
}

impl fmt::Display for Numerics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reference => "reference",
            Self::Invariant => "invariant",
        })
    }
}
