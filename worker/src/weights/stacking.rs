//! Loads matrices that share an input as one [`Matrix`], with a segment for each format.

use std::ops::Range;

use crynux_protocol::description::Format;
use crynux_protocol::weights::Weights;
use crynux_quant::Tiles;

use super::loader::{Loader, Rows};
use super::matrix::{Matrix, Segment};
use super::packer::{Source, pack};
use crate::error::Result;

impl Loader<'_> {
    /// `parts` are stacked in order. If `is_gated`, they are a gate and its `up`.
    pub fn matrix(&mut self, parts: &[Rows], is_gated: bool) -> Result<Matrix> {
        self.stack(&[parts.to_vec()], is_gated)
    }

    /// The same for each of some experts.
    pub fn expert_matrices(&mut self, experts: &[Vec<Rows>], is_gated: bool) -> Result<Matrix> {
        let mut matrix = self.stack(experts, is_gated)?;
        for segment in &mut matrix.segments {
            if let Segment::Dense(all) = segment {
                *all = all.f_unflatten(0, [experts.len() as i64, -1])?;
            }
        }
        Ok(matrix)
    }

    fn stack(&mut self, experts: &[Vec<Rows>], is_gated: bool) -> Result<Matrix> {
        let blocks = experts[0].iter().map(|part| self.block(part)).collect::<Result<Vec<_>>>()?;
        let has_rows = blocks.iter().any(|block| block.elements() > 0);
        let format = |part: &Rows| self.format_of(part.id).filter(|_| has_rows);
        let formats = Vec::from_iter(experts[0].iter().map(format));

        let mut segments = Vec::new();
        for run in runs(formats.len(), |a, b| formats[a] == formats[b]) {
            let own = Vec::from_iter(experts.iter().map(|parts| &parts[run.clone()]));
            match formats[run.start] {
                Some(format) => segments.extend(self.packed(&own, format, is_gated)?),
                None => segments.push(Segment::Dense(self.dense(&own.concat())?)),
            }
        }
        experts.iter().flatten().for_each(|part| drop(self.hand_out(part.id)));
        Ok(Matrix { segments })
    }

    /// Parts of one format still need a segment each if their columns are permuted differently.
    fn packed(&self, experts: &[&[Rows]], format: Format, is_gated: bool) -> Result<Vec<Segment>> {
        let depth = self.orient(&self.block(&experts[0][0])?.tensor).depth;
        self.files()?.read(|files| {
            let open = |part: &Rows| -> Result<Source> {
                let block = self.block(part)?;
                let matrix = self.orient(&block.tensor);
                let reader = match self.weights {
                    Weights::Checkpoint(checkpoint) => matrix.open(checkpoint, files)?,
                    Weights::Random => matrix.at_random(format),
                };
                Ok(Source {
                    reader,
                    rows: if matrix.is_transposed { block.columns } else { block.rows },
                })
            };
            let sources = experts.iter().map(|parts| parts.iter().map(open).collect());
            let sources: Vec<Vec<Source>> = sources.collect::<Result<_>>()?;
            let have_one_order = |a: usize, b: usize| {
                sources.iter().all(|parts| parts[a].column_order() == parts[b].column_order())
            };
            let segment = |run: Range<usize>| {
                let own = Vec::from_iter(sources.iter().map(|parts| &parts[run.clone()]));
                let halves = if is_gated { run.len() } else { 1 };
                pack(&self.target, Tiles::new(format, depth), &own, halves).map(Segment::Packed)
            };
            runs(sources[0].len(), have_one_order).into_iter().map(segment).collect()
        })
    }
}

/// Cuts `0..count` wherever two neighbours are not alike.
fn runs(count: usize, are_alike: impl Fn(usize, usize) -> bool) -> Vec<Range<usize>> {
    let indices = Vec::from_iter(0..count);
    indices.chunk_by(|&a, &b| are_alike(a, b)).map(|run| run[0]..run[0] + run.len()).collect()
}
