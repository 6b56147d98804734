//! Attention over paged keys and values.
//!
//! A query's scores are [`Dots`]. Its values are summed a page at a time, each page in order of
//! position. Queries that share a KV head are taken together, so that it is read once.

use std::ops::Range;

use crynux_protocol::step::PAGE_TOKENS;

use super::dots::{Dots, Reading};
use super::element::{Element, Floats, narrow};
use super::grid::Grid;
use super::math;
use super::simd::{LANES, Simd};
use super::threads::Threads;
use super::weighted::Weighted;

/// How many of a prompt's tokens share one reading of the cache.
const BLOCK_TOKENS: usize = 8;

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

    /// Each page's `visible` keys (half 0) or values (half 1), and where their scores start.
    fn cached<'a, E>(
        &self,
        block: &Block<'a, E>,
        half: usize,
        visible: &Range<usize>,
    ) -> impl Iterator<Item = (&'a [E], usize)> {
        let head = (half * self.kv_heads.len() + block.kv_head) * PAGE_TOKENS;
        (visible.start / PAGE_TOKENS..visible.end.div_ceil(PAGE_TOKENS)).map(move |page| {
            let start = visible.start.max(page * PAGE_TOKENS);
            let end = visible.end.min((page + 1) * PAGE_TOKENS);
            let rows = &block.pages[page][(head + start % PAGE_TOKENS) * self.head_dim..];
            (&rows[..(end - start) * self.head_dim], start - visible.start)
        })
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
        let parts: Vec<_> =
            self.cached(block, 0, &visible).chain(self.cached(block, 1, &visible)).collect();
        let (keys, values) = parts.split_at(parts.len() / 2);
        let mut upcoming = parts[1..].iter().map(|&(rows, _)| rows);

        let mut queries = Floats::zeros(count * padded_dim);
        for (query, values) in queries.chunks_mut(padded_dim).enumerate() {
            let (token, columns) = place(query);
            values[..head_dim].copy_from_slice(&self.queries[token * self.stride..][columns]);
        }
        // With room for the junk after a tile, and for padding to whole vectors.
        let stride = (visible.len() + LANES).next_multiple_of(LANES);
        let mut scores = Floats::zeros(count * stride);
        for &(rows, first) in keys {
            let reading = Reading::Page { next: upcoming.next().unwrap_or_default() };
            let dots = Dots { rows, length: head_dim, reading, inputs: &queries };
            dots.compute(simd, &mut scores[first..], stride);
        }

        let mut divisors = Vec::with_capacity(count);
        for (query, scores) in scores.chunks_mut(stride).enumerate() {
            let position = block.positions.start + query / heads;
            let own = self.first_visible(position) - visible.start..position + 1 - visible.start;
            for score in &mut scores[own.clone()] {
                *score *= self.scale;
            }
            let whole_vectors = own.start..own.start + own.len().next_multiple_of(LANES);
            scores[..own.start].fill(0.0);
            scores[own.end..whole_vectors.end].fill(f32::NEG_INFINITY);
            scores[whole_vectors.end..].fill(0.0);
            divisors.push(math::exponentiate(simd, &mut scores[whole_vectors]));
        }

        let mut sums = queries;
        sums.fill(0.0);
        for &(values, first) in values {
            let (weights, next) = (&scores[first..], upcoming.next().unwrap_or_default());
            Weighted { values, head_dim, weights, stride, next }.add_to(simd, &mut sums);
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
