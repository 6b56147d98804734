//! Attention over paged keys and values.
//!
//! A query attends to fixed segments of positions one by one, and the results are merged in order.
//! Queries that share a KV head are taken together, so that it is read once. In a page a head's
//! keys are transposed, which makes scores the same kind of sum as values: see [`WeightedSum`].

use std::ops::Range;

use crynux_protocol::draft::MAX_DRAFTS;
use crynux_protocol::step::PAGE_TOKENS;

use super::element::{AlignedFloats, Element, narrow};
use super::fp8::multiply_by_scales;
use super::math;
use super::simd::{LANES, Simd};
use super::thread_pool::ThreadPool;
use super::views::DisjointMut;
use super::weighted_sum::WeightedSum;

const SEGMENT_TOKENS: usize = 4 * PAGE_TOKENS;
/// How many of a row's tokens share one reading of the cache. A span with drafts has no more.
const BLOCK_TOKENS: usize = MAX_DRAFTS + 1;
/// With fewer blocks than this for each thread, the threads divide the segments instead.
const MIN_BLOCKS_PER_THREAD: usize = 4;

pub struct Attention<'a> {
    /// The rank's range of the model's heads.
    pub heads: Range<usize>,
    pub kv_heads: Range<usize>,
    pub heads_per_kv: usize,
    pub head_dim: usize,
    pub window: Option<usize>,
    pub scale: f32,
    /// Each head's sink, or nothing.
    pub sinks: &'a [f32],
    /// The last position that each token sees, where that may not be its own.
    pub last_visible: Option<&'a [usize]>,
    /// A token's query heads start every `stride` values.
    pub queries: &'a [f32],
    pub stride: usize,
}

/// Consecutive tokens of one row, whose keys and values are in the cache already.
pub struct PagedSequence<'a, E> {
    pub positions: Range<usize>,
    /// One layer of each page, as [`store`] fills it. Those behind the window may be empty.
    pub pages: Vec<&'a [E]>,
    /// In FP8, the `[2, kv_heads, PAGE_TOKENS]` exponents of each page's scales.
    pub exponents: Option<Vec<&'a [u8]>>,
}

/// Some tokens' queries for one KV head. Heads count from the rank's first.
struct Block<'a, E> {
    sequence: &'a PagedSequence<'a, E>,
    first_token: usize,
    positions: Range<usize>,
    kv_head: usize,
    heads: Range<usize>,
}

/// A block's attention over some segments, before the softmax's division.
struct Partial {
    /// Each query's largest score, which its weights are relative to, and their sum.
    softmaxes: Vec<(f32, f32)>,
    /// Each query's weighted values, padded to whole vectors.
    sums: AlignedFloats,
}

/// Writes a token's key heads and then its value heads, all in `new_kv`, to one layer of its page.
#[inline(always)]
pub fn store<S: Simd, E: Element>(
    simd: S,
    new_kv: &[f32],
    head_dim: usize,
    position: usize,
    page: &mut [E],
) {
    let (keys, values) = new_kv.split_at(new_kv.len() / 2);
    let (cached_keys, cached_values) = page.split_at_mut(page.len() / 2);
    let (slot, mut rounded) = (position % PAGE_TOKENS, vec![E::default(); keys.len()]);
    narrow(simd, keys, &mut rounded);
    for (key, cached) in rounded.into_iter().zip(cached_keys.chunks_exact_mut(PAGE_TOKENS)) {
        cached[slot] = key;
    }
    for (head, cached) in
        values.chunks(head_dim).zip(cached_values.chunks_mut(PAGE_TOKENS * head_dim))
    {
        narrow(simd, head, &mut cached[slot * head_dim..][..head_dim]);
    }
}

impl Attention<'_> {
    /// Fills `result`, which is `[tokens, width]`. Its padding becomes zero.
    pub fn compute<S: Simd, C: Element, E: Element>(
        &self,
        simd: S,
        threads: &ThreadPool,
        sequences: &[PagedSequence<C>],
        result: &mut [E],
    ) {
        let tokens = self.queries.len() / self.stride;
        let width = result.len() / tokens;
        for token in 0..tokens {
            result[token * width..][self.heads.len() * self.head_dim..width].fill(E::default());
        }
        let (blocks, result) = (self.blocks(sequences), DisjointMut::new(result, width));
        if blocks.len() >= MIN_BLOCKS_PER_THREAD * threads.count() {
            return threads.for_each(blocks.len(), &|block| {
                let block = &blocks[block];
                let partials =
                    self.segments(block).map(|segment| self.attend(simd, block, segment));
                self.finish(simd, block, partials, &result);
            });
        }
        let pieces = blocks
            .iter()
            .flat_map(|block| self.segments(block).map(move |segment| (block, segment, None)));
        let mut pieces: Vec<_> = pieces.collect();
        threads.for_each_mut(&mut pieces, |(block, segment, partial)| {
            *partial = Some(self.attend(simd, block, segment.clone()));
        });
        let mut partials = pieces.into_iter().filter_map(|(_, _, partial)| partial);
        for block in &blocks {
            self.finish(simd, block, partials.by_ref().take(self.segments(block).count()), &result);
        }
    }

    fn blocks<'a, E>(&self, sequences: &'a [PagedSequence<E>]) -> Vec<Block<'a, E>> {
        let mut blocks = Vec::new();
        for (kv_head, in_model) in self.kv_heads.clone().enumerate() {
            let own = |head: usize| head.clamp(self.heads.start, self.heads.end) - self.heads.start;
            let heads = own(in_model * self.heads_per_kv)..own((in_model + 1) * self.heads_per_kv);
            let mut first_token = 0;
            for sequence in sequences {
                for first in sequence.positions.clone().step_by(BLOCK_TOKENS) {
                    let positions = first..sequence.positions.end.min(first + BLOCK_TOKENS);
                    let (tokens, heads) = (positions.len(), heads.clone());
                    blocks.push(Block { sequence, first_token, positions, kv_head, heads });
                    first_token += tokens;
                }
            }
        }
        blocks
    }

    /// The positions that one of the block's tokens sees.
    fn visible<E>(&self, block: &Block<E>, token: usize) -> Range<usize> {
        let position = block.positions.start + token;
        let first = self.window.map_or(0, |window| (position + 1).saturating_sub(window));
        first..self.last_visible.map_or(position, |all| all[block.first_token + token]) + 1
    }

    /// The positions that some query of the block sees.
    fn segments<E>(&self, block: &Block<E>) -> impl Iterator<Item = Range<usize>> {
        let end = self.visible(block, block.positions.len() - 1).end;
        cut_at_multiples(self.visible(block, 0).start..end, SEGMENT_TOKENS)
    }

    /// The token and the columns of one of the block's queries.
    fn locate<E>(&self, block: &Block<E>, query: usize) -> (usize, Range<usize>) {
        let column = (block.heads.start + query % block.heads.len()) * self.head_dim;
        (block.first_token + query / block.heads.len(), column..column + self.head_dim)
    }

    fn attend<S: Simd, E: Element>(
        &self,
        simd: S,
        block: &Block<E>,
        segment: Range<usize>,
    ) -> Partial {
        let (head_dim, count) = (self.head_dim, block.heads.len() * block.positions.len());
        let index = |half: usize| half * self.kv_heads.len() + block.kv_head;
        let head = |half: usize, position: usize| {
            let size = PAGE_TOKENS * head_dim;
            &block.sequence.pages[position / PAGE_TOKENS][index(half) * size..][..size]
        };
        let pages = || cut_at_multiples(segment.clone(), PAGE_TOKENS);
        // A key's scale goes to its scores, and a value's to its weights.
        let apply_scales = |half: usize, scores: &mut [f32]| {
            let Some(exponents) = &block.sequence.exponents else { return };
            for page in pages() {
                let first = index(half) * PAGE_TOKENS + page.start % PAGE_TOKENS;
                let exponents = &exponents[page.start / PAGE_TOKENS][first..][..page.len()];
                let rows = scores[page.start % SEGMENT_TOKENS..].chunks_mut(SEGMENT_TOKENS);
                multiply_by_scales(simd, rows, exponents);
            }
        };
        let keys_then_values =
            (0..2).flat_map(|half| pages().map(move |page| head(half, page.start)));
        let mut upcoming = keys_then_values.skip(1);

        let mut queries = Vec::with_capacity(count * head_dim);
        for (token, columns) in (0..count).map(|query| self.locate(block, query)) {
            queries.extend_from_slice(&self.queries[token * self.stride..][columns]);
        }
        let mut scores = AlignedFloats::zeros(count * SEGMENT_TOKENS);
        for page in pages() {
            let (rows, next) = (head(0, page.start), upcoming.next());
            let first = page.start % SEGMENT_TOKENS / PAGE_TOKENS * PAGE_TOKENS;
            let keys =
                WeightedSum { rows, width: PAGE_TOKENS, weights: &queries, stride: head_dim, next };
            keys.add_to(simd, &mut scores[first..], SEGMENT_TOKENS);
        }
        apply_scales(0, &mut scores);
        let softmaxes = self.softmax_weights(simd, block, &segment, &mut scores);
        apply_scales(1, &mut scores);
        let mut sums = AlignedFloats::zeros(count * head_dim.next_multiple_of(LANES));
        for page in pages() {
            let rows = &head(1, page.start)[page.start % PAGE_TOKENS * head_dim..]
                [..page.len() * head_dim];
            let (weights, next) = (&scores[page.start % SEGMENT_TOKENS..], upcoming.next());
            let values =
                WeightedSum { rows, width: head_dim, weights, stride: SEGMENT_TOKENS, next };
            values.add_to(simd, &mut sums, head_dim.next_multiple_of(LANES));
        }
        Partial { softmaxes, sums }
    }

    /// Turns scores into weights, which are zero where a query is masked.
    fn softmax_weights<S: Simd, E>(
        &self,
        simd: S,
        block: &Block<E>,
        segment: &Range<usize>,
        scores: &mut [f32],
    ) -> Vec<(f32, f32)> {
        let origin = segment.start - segment.start % SEGMENT_TOKENS;
        let within = |position: usize| position.clamp(segment.start, segment.end) - origin;
        let softmaxes = scores.chunks_mut(SEGMENT_TOKENS).enumerate().map(|(query, scores)| {
            let visible = self.visible(block, query / block.heads.len());
            let seen = within(visible.start)..within(visible.end);
            let scores = &mut scores[..within(segment.end).next_multiple_of(LANES)];
            simd.vectorize(
                #[inline(always)]
                || {
                    for score in &mut *scores {
                        *score *= self.scale;
                    }
                    scores[..seen.start].fill(f32::NEG_INFINITY);
                    scores[seen.end..].fill(f32::NEG_INFINITY);
                    math::unnormalized_softmax(simd, scores)
                },
            )
        });
        softmaxes.collect()
    }

    fn finish<S: Simd, C, E: Element>(
        &self,
        simd: S,
        block: &Block<C>,
        mut partials: impl Iterator<Item = Partial>,
        result: &DisjointMut<E>,
    ) {
        let Some(mut all) = partials.next() else { return };
        let padded_dim = self.head_dim.next_multiple_of(LANES);
        simd.vectorize(
            #[inline(always)]
            || {
                for partial in partials {
                    all.merge(&partial, padded_dim);
                }
                for (query, sums) in all.sums.chunks_mut(padded_dim).enumerate() {
                    let ((token, columns), (largest, mut total)) =
                        (self.locate(block, query), all.softmaxes[query]);
                    if let Some(sink) = self.sinks.get(columns.start / self.head_dim) {
                        total += math::exp(sink - largest);
                    }
                    for sum in &mut *sums {
                        *sum /= total;
                    }
                    // SAFETY: a token's head is in one block.
                    narrow(simd, sums, unsafe { result.part(token, columns) });
                }
            },
        );
    }
}

impl Partial {
    #[inline(always)]
    fn merge(&mut self, later: &Self, width: usize) {
        for (query, (largest, total)) in self.softmaxes.iter_mut().enumerate() {
            let (later_largest, later_total) = later.softmaxes[query];
            let overall = largest.max(later_largest);
            let (own, other) = (math::exp(*largest - overall), math::exp(later_largest - overall));
            (*largest, *total) = (overall, *total * own + later_total * other);
            let sums = self.sums[query * width..][..width].iter_mut();
            for (sum, later) in sums.zip(&later.sums[query * width..]) {
                *sum = *sum * own + later * other;
            }
        }
    }
}

fn cut_at_multiples(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let pieces = range.start / size..range.end.div_ceil(size);
    pieces.map(move |piece| range.start.max(piece * size)..range.end.min((piece + 1) * size))
}
