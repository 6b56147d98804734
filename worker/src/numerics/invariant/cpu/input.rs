//! What a pass takes in.

use std::ops::Range;
use std::rc::Rc;

use crynux_protocol::job::{Job, Token};
use tch::Tensor;

use super::super::backend::Row;
use super::super::images::Images;
use super::super::pages::Page;
use super::super::rope::Rotation;
use super::element::elements;

pub struct Input<'a> {
    pub is_prompt: bool,
    pub tokens: &'a [Token],
    /// The rows that the tokens belong to, in order.
    pub spans: &'a [Span<'a>],
    pub images: Option<Images<'a>>,
}

pub struct Span<'a> {
    pub positions: Range<usize>,
    pub job: &'a Job,
    pub pages: &'a [Rc<Page>],
    pub memory: Option<&'a Tensor>,
}

impl<'a> Span<'a> {
    pub fn of<State>(row: &'a Row<State>, positions: Range<usize>) -> Self {
        Self { positions, job: &row.job, pages: &row.pages, memory: row.memory.as_ref() }
    }
}

impl Input<'_> {
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(|span| span.positions.clone())
    }

    /// Each token's cosines and then its sines. An angle is rounded to float32, as it was when the
    /// model was trained.
    pub fn turns(&self, rotation: &Rotation) -> Vec<f32> {
        let table = elements::<f32>(&rotation.table);
        let table: Vec<_> = table.chunks(table.len() / 3).collect();
        let mut turns = Vec::new();
        for Span { positions, job, .. } in self.spans {
            for place in positions.clone().map(|position| job.positions_at(position)) {
                for wave in [f64::cos, f64::sin] {
                    let pairs = table[usize::from(job.uses_long_rope)].iter().zip(table[2]);
                    let angles =
                        pairs.map(|(inverse, &axis)| place[axis as usize] as f32 * inverse);
                    turns.extend(
                        angles.map(|angle| (wave(angle.into()) * rotation.amplitude) as f32),
                    );
                }
            }
        }
        turns
    }
}
