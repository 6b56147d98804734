//! A [`Matrix`] as slices, and the kernel that each of its segments takes.

use std::ops::Range;

use crynux_protocol::description::TILE_ROWS;
use crynux_quant::cpu::{Inputs, Kernel, TILE_TOKENS};
use crynux_quant::{Row, Tiles};

use super::element::{AlignedFloats, Element, elements, narrow, widen};
use super::simd::Simd;
use super::thread_pool::ThreadPool;
use crate::sys::host_memory::{bytes, f32_values};
use crate::weights::{Matrix, Packed, Segment};

/// A segment of a matrix. Each slice has an equal part for every expert.
#[derive(Clone, Copy)]
pub enum Weights<'a, E> {
    /// `[outputs, length]`
    Dense(&'a [E]),
    Packed(PackedWeights<'a>),
}

/// See [`Packed`]. What its format lacks is empty.
#[derive(Clone, Copy)]
pub struct PackedWeights<'a> {
    tiles: Tiles,
    halves: usize,
    half_rows: usize,
    bytes: &'a [u8],
    factors: &'a [f32],
    column_order: &'a [[u8; size_of::<i64>()]],
}

impl<'a, E: Element> Weights<'a, E> {
    pub fn of(matrix: &'a Matrix) -> Vec<Self> {
        let view = |segment: &'a Segment| match segment {
            Segment::Dense(dense) => Self::Dense(elements(dense)),
            Segment::Packed(packed) => Self::Packed(PackedWeights::of(packed)),
        };
        matrix.segments.iter().map(view).collect()
    }

    pub fn expert(self, index: usize, count: usize) -> Self {
        match self {
            Self::Dense(all) => Self::Dense(nth_part(all, index, count)),
            Self::Packed(all) => Self::Packed(PackedWeights {
                bytes: nth_part(all.bytes, index, count),
                factors: nth_part(all.factors, index, count),
                column_order: nth_part(all.column_order, index, count),
                ..all
            }),
        }
    }

    /// How many runs of rows it has, and the rows of each. A kernel takes one run at a time.
    pub fn halves(&self, length: usize) -> (usize, usize) {
        match self {
            Self::Dense(dense) => (1, dense.len() / length),
            Self::Packed(packed) => (packed.halves, packed.half_rows),
        }
    }

    pub fn byte_size(&self) -> usize {
        match self {
            Self::Dense(dense) => size_of_val(*dense),
            Self::Packed(packed) => packed.bytes.len(),
        }
    }

    /// Copies one row, in the model's dtype.
    #[inline(always)]
    pub fn read_row<S: Simd>(&self, simd: S, index: usize, row: &mut [E]) {
        match self {
            Self::Dense(dense) => row.copy_from_slice(&dense[index * row.len()..][..row.len()]),
            Self::Packed(packed) => narrow(simd, &packed.dequantized(index), row),
        }
    }
}

impl<'a> PackedWeights<'a> {
    fn of(packed: &'a Packed) -> Self {
        Self {
            tiles: packed.tiles,
            halves: packed.halves,
            half_rows: packed.half_rows,
            bytes: bytes(&packed.bytes),
            factors: packed.factors.as_ref().map_or(&[], f32_values),
            column_order: packed.column_order.as_ref().map_or(&[], |it| bytes(it).as_chunks().0),
        }
    }

    /// The input that each stored column multiplies, if they are permuted.
    fn inputs_of_columns(&self) -> impl Iterator<Item = usize> {
        self.column_order.iter().map(|&input| i64::from_ne_bytes(input) as usize)
    }

    fn dequantized(&self, index: usize) -> Vec<f32> {
        let (Tiles { format, depth, .. }, size) = (self.tiles, self.tiles.tile_bytes());
        let (mut row, mut stored) = (Row::new(format, depth), vec![0.0; depth]);
        let tile = &self.bytes[index / TILE_ROWS * size..][..size];
        self.tiles.unpack(tile, index % TILE_ROWS, &mut row);
        row.factor = self.factors.get(index).copied().unwrap_or(1.0);
        row.dequantize(&mut stored);
        let mut values = stored.clone();
        self.inputs_of_columns().zip(stored).for_each(|(input, value)| values[input] = value);
        values
    }

    /// Rounds `input`, which is `[tokens, depth]`, [`TILE_TOKENS`] tokens at a time.
    pub fn prepare<S: Simd, E: Element>(
        &self,
        simd: S,
        threads: &ThreadPool,
        input: &[E],
    ) -> Vec<Inputs> {
        let (kernel, depth) = (Kernel::new(self.tiles, S::IS_AVX2), self.tiles.depth);
        let mut all = Vec::from_iter(input.chunks(TILE_TOKENS * depth).map(|own| (own, None)));
        threads.for_each_mut(&mut all, |(own, prepared)| {
            let mut wide = AlignedFloats::zeros(own.len());
            simd.vectorize(
                #[inline(always)]
                || widen(simd, own, &mut wide),
            );
            if self.column_order.is_empty() {
                return *prepared = Some(kernel.inputs(&wide));
            }
            let tokens = wide.chunks(depth);
            let permuted = tokens.flat_map(|wide| self.inputs_of_columns().map(|it| wide[it]));
            *prepared = Some(kernel.inputs(&Vec::from_iter(permuted)));
        });
        all.into_iter().filter_map(|(_, prepared)| prepared).collect()
    }

    /// Adds the products with some whole `tiles` of a half to `sums`, which has a row for each token.
    pub fn multiply<S: Simd>(
        &self,
        half: usize,
        tiles: Range<usize>,
        inputs: &[Inputs],
        sums: &mut [f32],
    ) {
        let first = half * self.half_rows.div_ceil(TILE_ROWS) + tiles.start;
        let size = self.tiles.tile_bytes();
        let bytes = &self.bytes[first * size..][..tiles.len() * size];
        let factors = self.factors.get(first * TILE_ROWS..).unwrap_or_default();
        let kernel = Kernel::new(self.tiles, S::IS_AVX2);
        kernel.multiply(bytes, factors, inputs, sums, tiles.len() * TILE_ROWS);
    }
}

pub fn nth_part<T>(all: &[T], index: usize, count: usize) -> &[T] {
    &all[all.len() / count * index..][..all.len() / count]
}
