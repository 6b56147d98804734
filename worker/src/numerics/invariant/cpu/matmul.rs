//! A matmul and its epilogue, cut into blocks of outputs for the threads.

use std::ops::Range;

use crynux_protocol::description::Activation;

use super::element::{AlignedFloats, Element, add_to, narrow, widen};
use super::gemm::{self, PANEL_ROWS};
use super::gemv::{TILE_ROWS, gemv};
use super::math;
use super::simd::{LANES, Simd};
use super::thread_pool::ThreadPool;
use super::views::DisjointMut;

/// The weights in a GEMV block: enough for memory streams to reach full speed, and few enough to
/// balance the threads.
const STREAMED_BYTES: usize = 1 << 20;
/// One run of terms for this many tokens stays in the L2 cache, beside their sums.
const BLOCK_TOKENS: usize = 44 * gemm::TILE_INPUTS;
const PANEL_COLUMNS: usize = 4 * PANEL_ROWS;

/// Which kernel runs, and so the order of a matmul's sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SumOrder {
    Gemv,
    Gemm,
}

impl SumOrder {
    fn padded_tokens(self, tokens: usize) -> usize {
        match self {
            Self::Gemv => tokens,
            Self::Gemm => tokens.next_multiple_of(gemm::TILE_INPUTS),
        }
    }
}

#[derive(Clone, Copy)]
pub enum SliceEpilogue<'a, E> {
    Identity,
    Activate(Activation),
    /// The activation of the first half of the outputs, times the second half.
    Gate(Activation),
    /// Adds rows that lie `stride` apart.
    Add {
        residual: &'a [E],
        stride: usize,
    },
}

pub struct Matmul<'a, E> {
    pub order: SumOrder,
    /// `[tokens, length]`
    pub input: &'a [E],
    /// `[outputs, length]`
    pub weights: &'a [E],
    pub length: usize,
    pub bias: Option<&'a [E]>,
    pub epilogue: SliceEpilogue<'a, E>,
}

impl<E: Element> Matmul<'_, E> {
    /// Fills `result`, which is `[tokens, width]`. Its padding becomes zero.
    pub fn compute<S: Simd, R: Element>(&self, simd: S, threads: &ThreadPool, result: &mut [R]) {
        let tokens = self.input.len() / self.length;
        let (width, columns) = (result.len() / tokens, self.columns());
        for token in 0..tokens {
            result[token * width..][columns..width].fill(R::default());
        }
        let (wide, result) = (self.widen_input(simd, threads), DisjointMut::new(result, width));
        let block_columns = self.block_columns(threads.count());
        let across = columns.div_ceil(block_columns);
        threads.for_each(tokens.div_ceil(BLOCK_TOKENS) * across, &|block| {
            let tokens = nth_run(block / across, BLOCK_TOKENS, tokens);
            let columns = nth_run(block % across, block_columns, columns);
            simd.vectorize(
                #[inline(always)]
                || {
                    let sums = self.block(simd, &wide, &tokens, &columns);
                    for (token, sums) in tokens.zip(sums.chunks(stride_of(&columns))) {
                        // SAFETY: blocks do not overlap.
                        narrow(simd, sums, unsafe { result.part(token, columns.clone()) });
                    }
                },
            );
        });
    }

    fn columns(&self) -> usize {
        let outputs = self.weights.len() / self.length;
        if matches!(self.epilogue, SliceEpilogue::Gate(_)) { outputs / 2 } else { outputs }
    }

    fn block_columns(&self, threads: usize) -> usize {
        let blocks = (self.columns() * self.length * size_of::<E>()).div_ceil(STREAMED_BYTES);
        let even = self.columns().div_ceil(blocks.max(1).next_multiple_of(threads)).max(1);
        match self.order {
            SumOrder::Gemv => even.next_multiple_of(TILE_ROWS),
            SumOrder::Gemm => even.next_multiple_of(PANEL_ROWS).min(PANEL_COLUMNS),
        }
    }

    fn widen_input<S: Simd>(&self, simd: S, threads: &ThreadPool) -> AlignedFloats {
        let (tokens, stride) =
            (self.input.len() / self.length, self.length.next_multiple_of(LANES));
        let mut wide = AlignedFloats::zeros(self.order.padded_tokens(tokens) * stride);
        threads.for_rows(&mut wide[..tokens * stride], stride, |tokens, wide| {
            simd.vectorize(
                #[inline(always)]
                || {
                    for (token, wide) in tokens.zip(wide.chunks_mut(stride)) {
                        widen(simd, &self.input[token * self.length..][..self.length], wide);
                    }
                },
            );
        });
        wide
    }

    #[inline(always)]
    fn block<S: Simd>(
        &self,
        simd: S,
        wide: &[f32],
        tokens: &Range<usize>,
        columns: &Range<usize>,
    ) -> AlignedFloats {
        let mut sums = self.sums(simd, wide, tokens, columns);
        match self.epilogue {
            SliceEpilogue::Identity => {}
            SliceEpilogue::Activate(activation) => math::activate(activation, &mut sums),
            SliceEpilogue::Gate(activation) => {
                math::activate(activation, &mut sums);
                let second_half = columns.start + self.columns()..columns.end + self.columns();
                let factors = self.sums(simd, wide, tokens, &second_half);
                for (sum, factor) in sums.iter_mut().zip(factors.iter()) {
                    *sum *= factor;
                }
            }
            SliceEpilogue::Add { residual, stride } => {
                for (token, sums) in tokens.clone().zip(sums.chunks_mut(stride_of(columns))) {
                    add_to(simd, &residual[token * stride..][columns.clone()], sums);
                }
            }
        }
        sums
    }

    /// The sums plus the bias, in rows that lie [`stride_of`] apart.
    #[inline(always)]
    fn sums<S: Simd>(
        &self,
        simd: S,
        wide: &[f32],
        tokens: &Range<usize>,
        outputs: &Range<usize>,
    ) -> AlignedFloats {
        let Self { order, length, .. } = *self;
        let (count, stride) = (order.padded_tokens(tokens.len()), stride_of(outputs));
        let input_stride = length.next_multiple_of(LANES);
        let inputs = &wide[tokens.start * input_stride..][..count * input_stride];
        let rows = &self.weights[outputs.start * length..outputs.end * length];
        let mut sums = AlignedFloats::zeros(count * stride);
        match order {
            SumOrder::Gemv => gemv(simd, rows, length, inputs, &mut sums, stride),
            SumOrder::Gemm => gemm::gemm(simd, rows, length, inputs, &mut sums, stride),
        }
        if let Some(bias) = self.bias {
            for sums in sums.chunks_mut(stride) {
                add_to(simd, &bias[outputs.clone()], sums);
            }
        }
        sums
    }
}

/// Leaves room for the junk that either order writes after a row of sums.
fn stride_of(columns: &Range<usize>) -> usize {
    columns.len().next_multiple_of(PANEL_ROWS)
}

fn nth_run(index: usize, size: usize, total: usize) -> Range<usize> {
    index * size..total.min((index + 1) * size)
}
