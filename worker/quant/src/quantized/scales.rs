//! A matrix's scales, one for each of its blocks.

use std::ops::Range;

use crynux_protocol::description::{DType, Scale};
use crynux_protocol::weights::quantized::Scales;

use crate::tiles::load;

pub struct ScaleMatrix<'a> {
    pub layout: Scales,
    /// From the first scale on.
    pub bytes: &'a [u8],
}

impl ScaleMatrix<'_> {
    /// Some `columns` of one row of blocks.
    pub fn read(&self, row: usize, columns: &[usize], scales: &mut [f32]) {
        let Scales { dtype, strides: [down, across], .. } = self.layout;
        for (scale, column) in scales.iter_mut().zip(columns) {
            *scale = load(dtype, self.bytes, row * down + column * across);
        }
    }

    /// Looks at all that lies between the first scale of these rows and their last.
    pub fn are_finite(&self, rows: &Range<usize>, columns: usize) -> bool {
        let Scales { dtype, strides: [down, across], .. } = self.layout;
        let end = (rows.end - 1) * down + (columns - 1) * across + 1;
        let bytes = &self.bytes[rows.start * down * dtype.bytes()..end * dtype.bytes()];
        match dtype {
            Scale::Float(DType::Float32) => none_has_all::<4>(bytes, 0x7f80_0000),
            Scale::Float(DType::Float16) => none_has_all::<2>(bytes, 0x7c00),
            Scale::Float(DType::BFloat16) => none_has_all::<2>(bytes, 0x7f80),
            Scale::E8m0 => none_has_all::<1>(bytes, 0xff),
            _ => none_has_all::<1>(bytes, 0x7f),
        }
    }
}

/// Whether each number lacks one of these `bits`. It never stops early, so it is vectorised.
fn none_has_all<const BYTES: usize>(numbers: &[u8], bits: u32) -> bool {
    numbers.as_chunks::<BYTES>().0.iter().fold(true, |none, number| {
        let mut word = [0; 4];
        word[..BYTES].copy_from_slice(number);
        none & (u32::from_le_bytes(word) & bits != bits)
    })
}
