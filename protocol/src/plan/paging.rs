//! How `invariant` divides a rank's cache into blocks. The launcher decides who has each block, and
//! a rank only holds their memory.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

use crate::description::{DType, Layer};
use crate::step::PAGE_TOKENS;

/// A rank allocates pages this many at a time, when it is first told to use one of them.
pub const SLAB_PAGES: usize = 64;

/// A set of equal blocks. A block spans all of a rank's layers of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Pool {
    /// The keys and values of [`PAGE_TOKENS`] positions, which a row keeps to its end.
    Pages,
    /// The same for sliding-window layers. A row gives a page up once its window has passed it.
    WindowPages,
    /// A row's state in linear attention, or a snapshot of one in the prefix cache.
    States,
}

impl Pool {
    pub const ALL: [Self; 3] = [Self::Pages, Self::WindowPages, Self::States];
}

/// A value for each [`Pool`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PerPool<T>(pub [T; 3]);

impl<T> PerPool<T> {
    pub fn from_fn(value: impl FnMut(Pool) -> T) -> Self {
        Self(Pool::ALL.map(value))
    }
}

impl<T> Index<Pool> for PerPool<T> {
    type Output = T;

    fn index(&self, pool: Pool) -> &T {
        &self.0[pool as usize]
    }
}

impl<T> IndexMut<Pool> for PerPool<T> {
    fn index_mut(&mut self, pool: Pool) -> &mut T {
        &mut self.0[pool as usize]
    }
}

/// What pages hold their keys and values in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CacheDType {
    /// The model's dtype.
    #[default]
    Model,
    /// e4m3, with one more byte for each head of a token: the exponent of its scale.
    Fp8,
}

impl CacheDType {
    /// The bytes of one head's key, or of its value.
    pub fn head_bytes(self, head_dim: usize, model: DType) -> usize {
        match self {
            Self::Model => head_dim * model.bytes(),
            Self::Fp8 => head_dim + 1,
        }
    }
}

/// No field but `dtype` changes any result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Paging {
    pub dtype: CacheDType,
    /// How many blocks each pool has. It is 0 exactly where neither the model nor its drafter has
    /// a layer for the pool.
    pub blocks: PerPool<usize>,
    /// The widest sliding window. `None` puts sliding-window layers in [`Pool::Pages`].
    pub window: Option<usize>,
    /// The most tokens of a prompt in one pass. It is a multiple of [`PAGE_TOKENS`].
    pub chunk_tokens: usize,
    /// Whether tasks reuse what earlier prompts have left in the cache.
    pub prefix_cache: bool,
}

impl Paging {
    pub fn pool_of(&self, layer: &Layer) -> Pool {
        match layer.window().and(self.window) {
            _ if layer.linear_attention().is_some() => Pool::States,
            Some(_) => Pool::WindowPages,
            None => Pool::Pages,
        }
    }

    /// The first of a row's pages in `pool` that the token at `position` reads.
    pub fn first_visible_page(&self, pool: Pool, position: usize) -> usize {
        match (pool, self.window) {
            (Pool::WindowPages, Some(window)) => {
                (position + 1).saturating_sub(window) / PAGE_TOKENS
            }
            _ => 0,
        }
    }

    /// The most window pages that a row holds while it decodes or replays a span.
    pub fn window_pages_per_row(&self) -> usize {
        self.window.map_or(0, |window| window.div_ceil(PAGE_TOKENS) + 2)
    }

    /// The most window pages that a row holds while a chunk of its prompt runs.
    pub fn window_pages_in_prefill(&self) -> usize {
        self.window.map_or(0, |window| (window + self.chunk_tokens).div_ceil(PAGE_TOKENS))
    }
}
