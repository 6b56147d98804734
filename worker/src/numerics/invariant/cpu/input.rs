//! The input of a pass on the CPU: its tokens, and the rows that they belong to.

use std::ops::Range;

use crynux_protocol::job::{Job, Token};
use crynux_protocol::plan::PerPool;
use tch::Tensor;

use super::super::backend::{PassOptions, Row};
use super::super::blocks::BlockTable;
use super::super::rope::RopeTable;
use super::element::elements;
use super::linear_attention::UnconfirmedInputs;

pub struct Input<'a> {
    pub is_prefill: bool,
    pub tokens: &'a [Token],
    /// The rows that the tokens belong to, in order.
    pub spans: &'a [Span<'a>],
    pub options: PassOptions<'a>,
}

pub struct Span<'a> {
    pub positions: Range<usize>,
    pub job: &'a Job,
    pub blocks: &'a PerPool<BlockTable>,
    pub recurrent_state: Option<&'a Tensor>,
    pub has_drafts: bool,
    /// `None` for a prompt.
    pub unconfirmed: Option<&'a UnconfirmedInputs>,
}

impl<'a> Span<'a> {
    pub fn of<State>(row: &'a Row<State>, positions: Range<usize>) -> Self {
        Self {
            positions,
            job: &row.job,
            blocks: &row.blocks,
            recurrent_state: row.recurrent_state(),
            has_drafts: false,
            unconfirmed: None,
        }
    }
}

impl Input<'_> {
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(|span| span.positions.clone())
    }

    /// Each token's cosines and then its sines. An angle is rounded to float32, as it was when the
    /// model was trained.
    pub fn cos_sin(&self, rope_table: &RopeTable) -> Vec<f32> {
        let table = elements::<f32>(&rope_table.table);
        let table: Vec<_> = table.chunks(table.len() / 3).collect();
        let mut cos_sin = Vec::new();
        for Span { positions, job, .. } in self.spans {
            for mrope_position in positions.clone().map(|position| job.positions_at(position)) {
                for function in [f64::cos, f64::sin] {
                    let pairs = table[usize::from(job.uses_long_rope)].iter().zip(table[2]);
                    let angles = pairs
                        .map(|(inv_freq, &axis)| mrope_position[axis as usize] as f32 * inv_freq);
                    cos_sin.extend(
                        angles.map(|angle| (function(angle.into()) * rope_table.mscale) as f32),
                    );
                }
            }
        }
        cos_sin
    }
}
