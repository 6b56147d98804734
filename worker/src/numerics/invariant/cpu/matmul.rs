//! A matmul and its epilogue, cut into blocks of outputs for the threads.

use std::ops::Range;

use crynux_protocol::description::{self, Activation};
use crynux_quant::cpu::{Inputs, TILE_TOKENS};

use super::element::{AlignedFloats, Element, add_to, narrow, widen};
use super::gemm::{self, PANEL_ROWS};
use super::gemv::GemvInputs;
use super::math;
use super::simd::{LANES, Simd};
use super::thread_pool::ThreadPool;
use super::views::DisjointMut;
use super::weights::{PackedWeights, Weights};

/// The weights in a GEMV block: enough for memory streams to reach full speed, and few enough to
/// balance the threads.
const STREAMED_BYTES: usize = 1 << 20;
/// One run of terms for this many tokens stays in the L2 cache, beside their sums.
const BLOCK_TOKENS: usize = 44 * gemm::TILE_INPUTS;
const PANEL_COLUMNS: usize = 4 * PANEL_ROWS;

// Dense and packed segments share their blocks.
const _: () = assert!(PANEL_ROWS == description::TILE_ROWS && gemm::TILE_INPUTS == TILE_TOKENS);

/// Which kernel runs, and so the order of a dense matmul's sums. A packed one has only one order.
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
    SoftCap(f32),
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
    /// From the first outputs to the last.
    pub weights: &'a [Weights<'a, E>],
    pub length: usize,
    pub bias: Option<&'a [E]>,
    pub epilogue: SliceEpilogue<'a, E>,
}

/// A segment, and the input as its kernel takes it.
enum Operands<'a, E> {
    Gemv(&'a [E], GemvInputs),
    Gemm(&'a [E], AlignedFloats),
    Packed(&'a PackedWeights<'a>, Vec<Inputs>),
}

impl<E: Element> Matmul<'_, E> {
    /// Fills `result`, which is `[tokens, width]`. Its padding becomes zero.
    pub fn compute<S: Simd, R: Element>(&self, simd: S, threads: &ThreadPool, result: &mut [R]) {
        let tokens = self.input.len() / self.length;
        let (width, columns) = (result.len() / tokens, self.columns());
        for token in 0..tokens {
            result[token * width..][columns..width].fill(R::default());
        }
        let operands = Vec::from_iter(self.weights.iter().map(|weights| match weights {
            Weights::Dense(dense) if self.order == SumOrder::Gemv => {
                Operands::Gemv(dense, GemvInputs::new(simd, threads, self.input, self.length))
            }
            Weights::Dense(dense) => Operands::Gemm(dense, self.widen_input(simd, threads)),
            Weights::Packed(it) => Operands::Packed(it, it.prepare(simd, threads, self.input)),
        }));
        let result = DisjointMut::new(result, width);
        let block_columns = self.block_columns(threads.count());
        let across = columns.div_ceil(block_columns);
        threads.for_each(tokens.div_ceil(BLOCK_TOKENS) * across, &|block| {
            let tokens = nth_run(block / across, BLOCK_TOKENS, tokens);
            let columns = nth_run(block % across, block_columns, columns);
            simd.vectorize(
                #[inline(always)]
                || {
                    let sums = self.block(simd, &operands, &tokens, &columns);
                    for (token, sums) in tokens.zip(sums.chunks(stride_of(&columns))) {
                        // SAFETY: blocks do not overlap.
                        narrow(simd, sums, unsafe { result.part(token, columns.clone()) });
                    }
                },
            );
        });
    }

    fn columns(&self) -> usize {
        let segments = self.weights.iter().map(|weights| weights.halves(self.length));
        let outputs: usize = segments.map(|(halves, rows)| halves * rows).sum();
        if matches!(self.epilogue, SliceEpilogue::Gate(_)) { outputs / 2 } else { outputs }
    }

    fn block_columns(&self, threads: usize) -> usize {
        let bytes: usize = self.weights.iter().map(Weights::byte_size).sum();
        let halves = if matches!(self.epilogue, SliceEpilogue::Gate(_)) { 2 } else { 1 };
        let blocks = bytes.div_ceil(halves * STREAMED_BYTES);
        let even = self.columns().div_ceil(blocks.max(1).next_multiple_of(threads)).max(1);
        match self.order {
            SumOrder::Gemv => even.next_multiple_of(PANEL_ROWS),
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
        operands: &[Operands<E>],
        tokens: &Range<usize>,
        columns: &Range<usize>,
    ) -> AlignedFloats {
        let mut sums = self.sums(simd, operands, tokens, columns);
        match self.epilogue {
            SliceEpilogue::Identity => {}
            SliceEpilogue::Activate(activation) => math::activate(activation, &mut sums),
            SliceEpilogue::SoftCap(cap) => math::soft_cap(cap, &mut sums),
            SliceEpilogue::Gate(activation) => {
                let second_half = columns.start + self.columns()..columns.end + self.columns();
                let mut ups = self.sums(simd, operands, tokens, &second_half);
                math::gate(activation, &mut sums, &mut ups);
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
        operands: &[Operands<E>],
        tokens: &Range<usize>,
        outputs: &Range<usize>,
    ) -> AlignedFloats {
        let (count, stride) = (self.order.padded_tokens(tokens.len()), stride_of(outputs));
        let (mut sums, mut first) = (None, 0);
        for (weights, operands) in self.weights.iter().zip(operands) {
            let (halves, rows) = weights.halves(self.length);
            for half in 0..halves {
                let own = outputs.start.max(first)..outputs.end.min(first + rows);
                if !own.is_empty() {
                    let local = own.start - first..own.end - first;
                    let (part, skipped) = self.half_sums(simd, operands, half, tokens, &local);
                    if own == *outputs && skipped == 0 {
                        sums = Some(part);
                    } else {
                        let all = sums.get_or_insert_with(|| AlignedFloats::zeros(count * stride));
                        for (all, part) in
                            all.chunks_mut(stride).zip(part.chunks(part.len() / count))
                        {
                            all[own.start - outputs.start..][..own.len()]
                                .copy_from_slice(&part[skipped..][..own.len()]);
                        }
                    }
                }
                first += rows;
            }
        }
        let mut sums = sums.expect("a block has outputs");
        if let Some(bias) = self.bias {
            for sums in sums.chunks_mut(stride) {
                add_to(simd, &bias[outputs.clone()], sums);
            }
        }
        sums
    }

    /// The sums of some `rows` of a segment's half, and how many others precede them in each token's
    /// row, since a packed kernel takes whole tiles.
    fn half_sums<S: Simd>(
        &self,
        simd: S,
        operands: &Operands<E>,
        half: usize,
        tokens: &Range<usize>,
        rows: &Range<usize>,
    ) -> (AlignedFloats, usize) {
        let (length, count) = (self.length, self.order.padded_tokens(tokens.len()));
        match operands {
            Operands::Gemv(weights, inputs) => {
                let (own, stride) = (rows.start * length..rows.end * length, stride_of(rows));
                let mut sums = AlignedFloats::zeros(count * stride);
                inputs.multiply(simd, &weights[own], tokens.start, &mut sums, stride);
                (sums, 0)
            }
            Operands::Gemm(weights, wide) => {
                let (stride, input_stride) = (stride_of(rows), length.next_multiple_of(LANES));
                let inputs = &wide[tokens.start * input_stride..][..count * input_stride];
                let rows = &weights[rows.start * length..rows.end * length];
                let mut sums = AlignedFloats::zeros(count * stride);
                gemm::gemm(simd, rows, length, inputs, &mut sums, stride);
                (sums, 0)
            }
            Operands::Packed(weights, inputs) => {
                let tiles = rows.start / PANEL_ROWS..rows.end.div_ceil(PANEL_ROWS);
                let inputs = &inputs[tokens.start / TILE_TOKENS..tokens.end.div_ceil(TILE_TOKENS)];
                let mut sums = AlignedFloats::zeros(count * tiles.len() * PANEL_ROWS);
                weights.multiply::<S>(half, tiles, inputs, &mut sums);
                (sums, rows.start % PANEL_ROWS)
            }
        }
    }
}

/// Leaves room for the junk that either order writes after a row of sums.
fn stride_of(columns: &Range<usize>) -> usize {
    columns.len().next_multiple_of(PANEL_ROWS)
}

fn nth_run(index: usize, size: usize, total: usize) -> Range<usize> {
    index * size..total.min((index + 1) * size)
}
