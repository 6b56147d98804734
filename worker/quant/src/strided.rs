//! Reads the rows of a matrix of floats, whichever way round it is stored.

use std::ops::Range;

use crynux_protocol::description::DType;
use crynux_protocol::weights::Strided;
use half::{bf16, f16};

use crate::reader::{Files, FloatRows, Reader};

struct StridedRows<'a> {
    /// From the first float on.
    bytes: &'a [u8],
    dtype: DType,
    strides: [usize; 2],
}

pub fn open<'a>(Strided { location, strides }: Strided, files: Files<'a>) -> Reader<'a> {
    let bytes = &files[location.file][location.offset as usize..];
    Reader::Floats(Box::new(StridedRows { bytes, dtype: location.dtype, strides }))
}

impl StridedRows<'_> {
    fn convert<const BYTES: usize>(
        &self,
        first_row: usize,
        depth: usize,
        values: &mut [f32],
        widen: impl Fn([u8; BYTES]) -> f32,
    ) {
        let store = |(value, &bytes): (&mut f32, _)| *value = widen(bytes);
        match self.strides {
            [down, 1] => (first_row..).zip(values.chunks_mut(depth)).for_each(|(row, values)| {
                values.iter_mut().zip(&self.bytes.as_chunks().0[row * down..]).for_each(store);
            }),
            [down, across] => {
                let rows = first_row * down..(first_row + values.len() / depth) * down;
                let all = transposed(self.bytes, across * BYTES, rows, down, depth);
                values.iter_mut().zip(&all).for_each(store);
            }
        }
    }
}

impl FloatRows for StridedRows<'_> {
    fn read(&self, row: usize, values: &mut [f32]) {
        self.read_many(row, values.len(), values);
    }

    fn read_many(&self, first: usize, depth: usize, values: &mut [f32]) {
        match self.dtype {
            DType::Float32 => self.convert(first, depth, values, f32::from_le_bytes),
            DType::Float16 => {
                self.convert(first, depth, values, |it| f16::from_le_bytes(it).to_f32());
            }
            DType::BFloat16 => {
                self.convert(first, depth, values, |it| bf16::from_le_bytes(it).to_f32());
            }
        }
    }
}

/// Every `step`th of some `units` of each line, as `[units, lines]`. Lines lie pages apart, so each
/// is visited once for all of them.
pub fn transposed<const BYTES: usize>(
    bytes: &[u8],
    line_bytes: usize,
    units: Range<usize>,
    step: usize,
    lines: usize,
) -> Vec<[u8; BYTES]> {
    // Without this batching, the units of one line would evict one another from the cache.
    const BATCH: usize = 16;
    let units = units.step_by(step);
    let mut all = vec![[0; BYTES]; units.len() * lines];
    for first in (0..lines).step_by(BATCH) {
        let line = |index| bytes[(lines - 1).min(first + index) * line_bytes..].as_chunks().0;
        let batch: [&[[u8; BYTES]]; BATCH] = std::array::from_fn(line);
        for (unit, own) in units.clone().zip(all.chunks_mut(lines)) {
            own[first..].iter_mut().zip(batch).for_each(|(own, line)| *own = line[unit]);
        }
    }
    all
}
