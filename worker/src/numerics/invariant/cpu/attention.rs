//! Attention over paged keys and values.
//!
//! A query's scores are [`dots`]. Its values are summed a page at a time, each page in order of
//! position. Queries that share a KV head are taken together, so that it is read once.

use std::array::from_fn;
use std::ops::Range;

use crynux_protocol::step::PAGE_TOKENS;

use super::dots::{PREFETCH_BYTES, TILE_ROWS, dots};
use super::element::{Element, Floats, narrow, padded};
use super::grid::Grid;
use super::math;
use super::simd::{LANES, Simd};
use super::threads::Threads;

/// How many of a prompt's tokens share one reading of the cache.
const BLOCK_TOKENS: usize = 8;
/// A tile's twelve sums and its operands fill the sixteen registers.
const TILE_QUERIES: usize = 3;
const TILE_VECTORS: usize = 4;

pub struct Attention<'a> {
    /// The rank's share of the model's heads.
    pub heads: Range<usize>,
    pub kv_heads: Range<usize>,
    pub heads_per_kv: usize,
    pub head_dim: usize,
    pub window: Option<usize>,
    pub scale: f32,
    /// A token's query heads start every `stride` values.
    pub queries: &'a [f32],
    pub stride: usize,
}

/// Consecutive tokens of one row, whose keys and values are in the cache already.
pub struct Sequence<'a, E> {
    pub positions: Range<usize>,
    /// One layer's `[2, kv_heads, PAGE_TOKENS, head_dim]` of each page.
    pub pages: Vec<&'a [E]>,
}

/// Some tokens' queries for one KV head. Heads count from the rank's first.
struct Block<'a, E> {
    pages: &'a [&'a [E]],
    first_token: usize,
    positions: Range<usize>,
    kv_head: usize,
    heads: Range<usize>,
}

impl Attention<'_> {
    /// Fills `result`, which is `[tokens, width]`. Its padding becomes zero.
    pub fn compute<S: Simd, E: Element>(
        &self,
        simd: S,
        threads: &Threads,
        sequences: &[Sequence<E>],
        result: &mut [E],
    ) {
        let tokens = self.queries.len() / self.stride;
        let width = result.len() / tokens;
        for token in 0..tokens {
            result[token * width..][self.heads.len() * self.head_dim..width].fill(E::default());
        }
        let mut blocks = self.blocks(sequences, self.heads_per_kv);
        if blocks.len() < threads.count() {
            blocks = self.blocks(sequences, 1);
        }
        let result = Grid::new(result, width);
        threads.for_each(blocks.len(), &|block| {
            simd.vectorize(
                #[inline(always)]
                || self.attend(simd, &blocks[block], &result),
            );
        });
    }

    fn blocks<'a, E>(&self, sequences: &'a [Sequence<E>], max_heads: usize) -> Vec<Block<'a, E>> {
        let mut blocks = Vec::new();
        for (kv_head, in_model) in self.kv_heads.clone().enumerate() {
            let own = |head: usize| head.clamp(self.heads.start, self.heads.end) - self.heads.start;
            let group = own(in_model * self.heads_per_kv)..own((in_model + 1) * self.heads_per_kv);
            for heads in runs(group, max_heads) {
                let mut first_token = 0;
                for Sequence { positions, pages } in sequences {
                    for positions in runs(positions.clone(), BLOCK_TOKENS) {
                        let (tokens, heads) = (positions.len(), heads.clone());
                        blocks.push(Block { pages, first_token, positions, kv_head, heads });
                        first_token += tokens;
                    }
                }
            }
        }
        blocks
    }

    fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    #[inline(always)]
    fn attend<S: Simd, E: Element>(&self, simd: S, block: &Block<E>, result: &Grid<E>) {
        let (head_dim, padded_dim) = (self.head_dim, self.head_dim.next_multiple_of(LANES));
        let (heads, count) = (block.heads.len(), block.heads.len() * block.positions.len());
        let place = |query: usize| {
            let column = (block.heads.start + query % heads) * head_dim;
            (block.first_token + query / heads, column..column + head_dim)
        };
        let visible = self.first_visible(block.positions.start)..block.positions.end;
        // Each page's visible keys or values, and where their scores start.
        let cached = |half: usize| {
            let head = (half * self.kv_heads.len() + block.kv_head) * PAGE_TOKENS;
            (visible.start / PAGE_TOKENS..visible.end.div_ceil(PAGE_TOKENS)).map(move |page| {
                let start = visible.start.max(page * PAGE_TOKENS);
                let end = visible.end.min((page + 1) * PAGE_TOKENS);
                let rows = &block.pages[page][(head + start % PAGE_TOKENS) * head_dim..];
                (&rows[..(end - start) * head_dim], start - visible.start)
            })
        };

        let mut queries = Floats::zeros(count * padded_dim);
        for (query, values) in queries.chunks_mut(padded_dim).enumerate() {
            let (token, columns) = place(query);
            values[..head_dim].copy_from_slice(&self.queries[token * self.stride..][columns]);
        }
        let stride = (visible.len() + TILE_ROWS).next_multiple_of(LANES);
        let mut scores = Floats::zeros(count * stride);
        for (keys, first) in cached(0) {
            dots(simd, keys, head_dim, &queries, &mut scores[first..], stride);
        }

        let mut divisors = Vec::with_capacity(count);
        for (query, scores) in scores.chunks_mut(stride).enumerate() {
            let position = block.positions.start + query / heads;
            let own = self.first_visible(position) - visible.start..position + 1 - visible.start;
            scores[..own.start].fill(0.0);
            scores[own.end..].fill(0.0);
            for score in &mut scores[own.clone()] {
                *score *= self.scale;
            }
            divisors.push(math::exponentiate(&mut scores[own]));
        }

        let mut sums = queries;
        sums.fill(0.0);
        for (values, first) in cached(1) {
            add_weighted(simd, values, head_dim, &scores[first..], stride, &mut sums);
        }
        for (query, (sums, divisor)) in sums.chunks_mut(padded_dim).zip(divisors).enumerate() {
            for sum in &mut *sums {
                *sum /= divisor;
            }
            let (token, columns) = place(query);
            // SAFETY: a token's head is in one block.
            narrow(simd, sums, unsafe { result.part(token, columns) });
        }
    }
}

fn runs(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// Adds the rows of `values` to each query's sums, with the weights from `weights[query * stride]`.
fn add_weighted<S: Simd, E: Element>(
    simd: S,
    values: &[E],
    head_dim: usize,
    weights: &[f32],
    stride: usize,
    sums: &mut [f32],
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let padded_dim = head_dim.next_multiple_of(LANES);
            for (index, sums) in sums.chunks_mut(TILE_QUERIES * padded_dim).enumerate() {
                let weights = &weights[index * TILE_QUERIES * stride..];
                let page = Weighted { values, head_dim, weights, stride };
                match sums.len() / padded_dim {
                    1 => page.add_to::<S, 1>(simd, sums),
                    2 => page.add_to::<S, 2>(simd, sums),
                    _ => page.add_to::<S, TILE_QUERIES>(simd, sums),
                }
            }
        },
    );
}

struct Weighted<'a, E> {
    values: &'a [E],
    head_dim: usize,
    weights: &'a [f32],
    stride: usize,
}

impl<E: Element> Weighted<'_, E> {
    #[inline(always)]
    fn add_to<S: Simd, const QUERIES: usize>(&self, simd: S, sums: &mut [f32]) {
        let tiled = self.head_dim - self.head_dim % (TILE_VECTORS * LANES);
        for column in (0..tiled).step_by(TILE_VECTORS * LANES) {
            self.tile::<S, QUERIES, TILE_VECTORS>(simd, column, sums);
        }
        for column in (tiled..self.head_dim).step_by(LANES) {
            self.tile::<S, QUERIES, 1>(simd, column, sums);
        }
    }

    /// Only a tile of one vector may reach past the end of a row.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices name registers")]
    fn tile<S: Simd, const QUERIES: usize, const VECTORS: usize>(
        &self,
        simd: S,
        column: usize,
        sums: &mut [f32],
    ) {
        let count = self.values.len() / self.head_dim;
        let weights: [_; QUERIES] = from_fn(|query| &self.weights[query * self.stride..][..count]);
        let mut page = [[simd.splat(0.0); VECTORS]; QUERIES];
        for (position, row) in (0..count).zip(self.values.chunks_exact(self.head_dim)) {
            let row = &row[column..];
            simd.prefetch(row.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
            let row = if VECTORS == 1 { &padded(row) } else { &row[..VECTORS * LANES] };
            for vector in 0..VECTORS {
                let values = E::load(simd, &row.as_chunks().0[vector]);
                for query in 0..QUERIES {
                    let weight = simd.splat(weights[query][position]);
                    page[query][vector] = simd.mul_add(values, weight, page[query][vector]);
                }
            }
        }
        let padded_dim = self.head_dim.next_multiple_of(LANES);
        for query in 0..QUERIES {
            let sums = sums[query * padded_dim + column..][..VECTORS * LANES].as_chunks_mut().0;
            for vector in 0..VECTORS {
                let sum = simd.add(simd.load_f32(&sums[vector]), page[query][vector]);
                sums[vector] = simd.to_f32(sum);
            }
        }
    }
}
