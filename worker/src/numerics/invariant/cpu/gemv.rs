//! The decode matmul: a few inputs, with weight rows that are read once, straight from memory.
//!
//! Term `i` of a sum goes to lane `i % LANES`, in order, and the lanes are totalled at the end.

use std::hint::black_box;

use super::avx512::Avx512;
use super::element::{AlignedFloats, Element, padded};
use super::registers::{OneVector, Registers, unrolled};
use super::simd::{CACHE_LINE, LANES, Simd};
use super::thread_pool::ThreadPool;
use super::views::ZippedRows;

const TILE_ROWS: usize = 4;
/// How far ahead each row is prefetched. The processor's own prefetcher falls behind once there is
/// more arithmetic between the loads.
const PREFETCH_BYTES: usize = 2560;
/// The vectors in a cache line of 16-bit weights.
const LINE_VECTORS: usize = 4;
/// With fewer inputs, memory is slower than the multipliers in any instruction set.
const MIN_PAIRED_INPUTS: usize = 3;

type Vector = [f32; LANES];

/// A matmul's inputs in float32, padded with zeros to whole vectors.
pub struct GemvInputs {
    length: usize,
    /// With this, the vectors of each two inputs alternate, so that one load fills a register.
    avx512: Option<Avx512>,
    values: AlignedFloats,
}

impl GemvInputs {
    /// `input` is `[inputs, length]`.
    pub fn new<S: Simd, E: Element>(
        simd: S,
        threads: &ThreadPool,
        input: &[E],
        length: usize,
    ) -> Self {
        let (count, stride) = (input.len() / length, length.next_multiple_of(LANES));
        let avx512 = simd.avx512().filter(|_| count >= MIN_PAIRED_INPUTS);
        let group = if avx512.is_some() { Avx512::VECTORS } else { 1 };
        let mut values = AlignedFloats::zeros(count.next_multiple_of(group) * stride);
        threads.for_rows(&mut values, group * stride, |groups, values| {
            simd.vectorize(
                #[inline(always)]
                || {
                    let inputs = input[groups.start * group * length..].chunks(length);
                    for (index, input) in inputs.take(groups.len() * group).enumerate() {
                        let own = values[index / group * group * stride..].as_chunks_mut().0;
                        let own = own[index % group..].iter_mut().step_by(group);
                        for (wide, vector) in own.zip(input.chunks(LANES)) {
                            *wide = simd.to_f32(E::load(simd, &padded(vector)));
                        }
                    }
                },
            );
        });
        Self { length, avx512, values }
    }

    /// Multiplies `rows` by an input for each `stride` of `sums`, from the `first`, which is even.
    /// An input's sums are followed by junk up to a whole tile.
    pub fn multiply<S: Simd, E: Element>(
        &self,
        simd: S,
        rows: &[E],
        first: usize,
        sums: &mut [f32],
        stride: usize,
    ) {
        let inputs = self.values[first * self.length.next_multiple_of(LANES)..].as_chunks().0;
        let gemv = Gemv { simd, rows, length: self.length, inputs, stride };
        match self.avx512 {
            Some(avx512) if S::IS_AVX2 => gemv.run(avx512, sums),
            _ => gemv.run(OneVector(simd), sums),
        }
    }
}

struct Gemv<'a, S, E> {
    simd: S,
    rows: &'a [E],
    length: usize,
    inputs: &'a [Vector],
    /// The distance from the sums of one input to those of the next.
    stride: usize,
}

/// Some rows, times some groups of inputs. A group fills a register.
struct Tile {
    first_row: usize,
    /// A tile takes a row from each quarter, since a core reads four long streams almost twice as
    /// fast as it reads one.
    apart: usize,
    first_group: usize,
    /// The offset in each row at which prefetching starts, and its step for each line that is read.
    prefetch: (usize, usize),
}

impl<S: Simd, E: Element> Gemv<'_, S, E> {
    fn run<R: Registers>(&self, registers: R, sums: &mut [f32]) {
        let apart = (self.rows.len() / self.length).div_ceil(TILE_ROWS);
        let groups = (sums.len() / self.stride).div_ceil(R::VECTORS);
        // A tile's sums take half of the registers, of which AVX-512 has twice as many.
        let tiles = groups.div_ceil(2 * R::VECTORS);
        // The tiles of the same rows each prefetch a share of the next, so memory never idles.
        let share = self.length * size_of::<E>() / tiles;
        let step = (LINE_VECTORS * size_of::<[E; LANES]>()).div_ceil(tiles);
        registers.vectorize(
            #[inline(always)]
            || {
                for offset in (0..PREFETCH_BYTES).step_by(CACHE_LINE) {
                    for row in 0..TILE_ROWS {
                        self.prefetch(self.row(row * apart), offset);
                    }
                }
                for first_row in 0..apart {
                    let mut first_group = 0;
                    for index in 0..tiles {
                        let prefetch = (PREFETCH_BYTES + (tiles - 1 + index) * share, step);
                        let tile = Tile { first_row, apart, first_group, prefetch };
                        let count = groups / tiles + usize::from(index < groups % tiles);
                        match count {
                            1 => self.compute::<R, 1>(registers, tile, sums),
                            3 if R::VECTORS > 1 => self.compute::<R, 3>(registers, tile, sums),
                            4 if R::VECTORS > 1 => self.compute::<R, 4>(registers, tile, sums),
                            _ => self.compute::<R, 2>(registers, tile, sums),
                        }
                        first_group += count;
                    }
                }
            },
        );
    }

    /// The last row stands in for those past it.
    #[inline(always)]
    fn row(&self, index: usize) -> &[E] {
        &self.rows[(index * self.length).min(self.rows.len() - self.length)..][..self.length]
    }

    #[inline(always)]
    fn prefetch(&self, row: &[E], offset: usize) {
        self.simd.prefetch(row.as_ptr().cast::<u8>().wrapping_add(offset));
    }

    #[inline(always)]
    fn compute<R: Registers, const GROUPS: usize>(
        &self,
        registers: R,
        Tile { first_row, apart, first_group, prefetch: (mut ahead, step) }: Tile,
        sums: &mut [f32],
    ) {
        let (simd, vectors) = (self.simd, self.length.div_ceil(LANES));
        let row = |row: usize| self.row(first_row + row * apart);
        let rows = [row(0), row(1), row(2), row(3)];
        let inputs = |group: usize| &self.inputs[(first_group + group) * vectors * R::VECTORS..];
        let lines = self.length / LANES / LINE_VECTORS;
        let row_lines = ZippedRows::<[_; LINE_VECTORS], TILE_ROWS>::new(lines, |row| {
            rows[row].as_chunks().0.as_chunks().0
        });
        let input_lines = ZippedRows::<[_; LINE_VECTORS], GROUPS>::new(lines * R::VECTORS, |it| {
            inputs(it).as_chunks().0
        });
        let mut lanes = [[registers.splat(0.0); TILE_ROWS]; GROUPS];
        for line in 0..lines {
            for row in rows {
                self.prefetch(row, ahead);
                if size_of::<E>() == size_of::<f32>() {
                    self.prefetch(row, ahead + step / 2);
                }
            }
            ahead += step;
            unrolled!(vector in LINE_VECTORS => {
                let at = vector * R::VECTORS;
                let (input_line, at) = (line * R::VECTORS + at / LINE_VECTORS, at % LINE_VECTORS);
                unrolled!(row in TILE_ROWS => {
                    let weights = registers.repeat(&row_lines.at(row, line)[vector]);
                    unrolled!(group in GROUPS => {
                        let values = registers.load(&input_lines.at(group, input_line)[at..]);
                        lanes[group][row] = registers.mul_add(weights, values, lanes[group][row]);
                    });
                });
            });
        }
        for vector in lines * LINE_VECTORS..vectors {
            unrolled!(row in TILE_ROWS => {
                let weights = registers.repeat(&padded(&rows[row][vector * LANES..]));
                unrolled!(group in GROUPS => {
                    let values = registers.load(&inputs(group)[vector * R::VECTORS..]);
                    lanes[group][row] = registers.mul_add(weights, values, lanes[group][row]);
                });
            });
        }
        // `totals` can use only 16 of AVX-512's registers, and would confine the loops to those.
        let lanes = if R::VECTORS > 1 { black_box(lanes) } else { lanes };
        // The last group may lack an input.
        let mut sums = sums[first_group * R::VECTORS * self.stride..].chunks_mut(self.stride);
        unrolled!(group in GROUPS => {
            for (index, sums) in (0..R::VECTORS).zip(&mut sums) {
                let mut own = [simd.splat(0.0); TILE_ROWS];
                unrolled!(row in TILE_ROWS => {
                    own[row] = simd.load_f32(&registers.vector(lanes[group][row], index));
                });
                for (row, total) in simd.totals(own).into_iter().enumerate() {
                    sums[first_row + row * apart] = total;
                }
            }
        });
    }
}
