//! A few tokens' inputs, rounded and laid out for the kernels.

use crynux_protocol::description::CHUNK_COLUMNS;

use super::{Kernel, STEP_COLUMNS};
use crate::tiles::column_of;

/// A tile's twelve sums and its operands fill the sixteen registers.
pub const TILE_TOKENS: usize = 6;
/// A term is 32 bits of input: a pair of int16, or one float32.
pub(super) const RUN_TERMS: usize = 128;
pub(super) const RUN_GROUPS: usize = 2 * RUN_TERMS / STEP_COLUMNS;

/// Rounds a group to little-endian int16, and returns its scale and the integers' sum.
pub(super) trait Round: Fn(&[f32], &mut [[u8; 2]]) -> (f32, i32) + Copy {}

impl<F: Fn(&[f32], &mut [[u8; 2]]) -> (f32, i32) + Copy> Round for F {}

pub struct Inputs {
    tokens: usize,
    /// `[runs, tokens]`
    runs: Vec<Run>,
}

/// Some neighbouring columns of one token.
#[derive(Clone)]
#[repr(C, align(64))]
pub(super) struct Run {
    /// In the order of [`stored_column`].
    pub terms: [[u8; 4]; RUN_TERMS],
    /// What each group's sum of products is multiplied by, beside the weights' scale.
    pub scales: [f32; RUN_GROUPS],
    /// The sum of each group's integers, for zero points.
    pub sums: [i32; RUN_GROUPS],
    /// The same sum with its scale, for minimums.
    pub totals: [f32; RUN_GROUPS],
}

pub(super) const fn run_columns(is_fp8: bool) -> usize {
    if is_fp8 { RUN_TERMS } else { 2 * RUN_TERMS }
}

/// The column that is stored at `index`. Each step of 16 holds four columns of each lane in turn.
#[inline(always)]
pub(super) const fn stored_column(has_groups_of_16: bool, index: usize) -> usize {
    column_of(has_groups_of_16, index % STEP_COLUMNS / 4, index / STEP_COLUMNS * 2) + index % 4
}

impl Inputs {
    #[inline(always)]
    pub(super) fn new(kernel: &Kernel, values: &[f32], round: impl Round) -> Self {
        let (depth, columns) = (kernel.tiles.depth, run_columns(kernel.is_fp8()));
        let tokens = values.len() / depth;
        assert!((1..=TILE_TOKENS).contains(&tokens));
        let mut runs = vec![Run::EMPTY; depth.div_ceil(columns) * tokens];
        for (token, values) in values.chunks(depth).enumerate() {
            for (index, values) in values.chunks(columns).enumerate() {
                runs[index * tokens + token].fill(kernel, values, round);
            }
        }
        Self { tokens, runs }
    }

    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// One for each token.
    #[inline(always)]
    pub(super) fn runs(&self, index: usize) -> &[Run] {
        &self.runs[index * self.tokens..][..self.tokens]
    }
}

impl Run {
    const EMPTY: Self = Self {
        terms: [[0; 4]; RUN_TERMS],
        scales: [0.0; RUN_GROUPS],
        sums: [0; RUN_GROUPS],
        totals: [0.0; RUN_GROUPS],
    };

    #[inline(always)]
    fn fill(&mut self, kernel: &Kernel, values: &[f32], round: impl Round) {
        let mut ordered = [[0f32; CHUNK_COLUMNS]; 2 * RUN_TERMS / CHUNK_COLUMNS];
        for (ordered, chunk) in ordered.iter_mut().zip(values.as_chunks::<CHUNK_COLUMNS>().0) {
            if kernel.tiles.has_groups_of_16() {
                *ordered = *chunk;
                continue;
            }
            for (index, four) in ordered.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                four.copy_from_slice(&chunk[stored_column(false, 4 * index)..][..4]);
            }
        }
        let ordered = &ordered.as_flattened()[..values.len()];
        if kernel.is_fp8() {
            for (term, value) in self.terms.iter_mut().zip(ordered) {
                *term = value.to_le_bytes();
            }
            return self.scales.fill(kernel.unit());
        }
        let integers = self.terms.as_flattened_mut().as_chunks_mut().0;
        let groups =
            ordered.chunks(kernel.group_columns).zip(integers.chunks_mut(kernel.group_columns));
        for (group, (values, integers)) in groups.enumerate() {
            let (scale, sum) = round(values, integers);
            self.scales[group] = scale * kernel.unit();
            self.sums[group] = sum;
            self.totals[group] = scale * sum as f32;
        }
    }
}

/// For a group whose largest magnitude has these bits: its scale, and what its values are multiplied
/// by. A bfloat16 within a factor of 128 of the largest is kept exactly. The scale is NaN if any
/// value is not finite.
#[inline(always)]
pub(super) fn scale_and_inverse(largest: u32) -> (f32, f32) {
    let power = |biased: u32| f32::from_bits(biased << 23);
    match largest >> 23 {
        ..16 => (0.0, 0.0),
        255 => (f32::NAN, 0.0),
        exponent => (power(exponent - 14), power(254 - (exponent - 14))),
    }
}
