//! Reads the rows of a tensor, whatever its file's format.

use crynux_protocol::description::Format;
use crynux_protocol::weights::{Encoding, Strided};

use crate::row::Row;
use crate::{gguf, quantized, strided};

/// The whole of each of a checkpoint's files.
pub type Files<'a> = &'a [&'a [u8]];

/// A tensor's contents contradict its checkpoint's settings. The message names the tensor.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Rows are a matrix's outputs, in the description's order. A vector has rows of one column.
pub enum Reader<'a> {
    Floats(Box<dyn FloatRows + 'a>),
    Quantized(Box<dyn QuantizedRows + 'a>),
}

pub trait FloatRows: Sync {
    fn read(&self, row: usize, values: &mut [f32]);

    /// Reads neighbouring rows, which is much faster where a file has them transposed.
    fn read_many(&self, first_row: usize, depth: usize, values: &mut [f32]) {
        (first_row..).zip(values.chunks_mut(depth)).for_each(|(row, into)| self.read(row, into));
    }
}

pub trait QuantizedRows: Sync {
    fn format(&self) -> Format;
    /// The input that each stored column multiplies, if the format is permuted.
    fn column_order(&self) -> Option<&[u32]>;
    /// `into` has this format, and the matrix's depth.
    fn read(&self, row: usize, into: &mut Row);

    /// Reads neighbouring rows, which is much faster where a file interleaves them.
    fn read_many(&self, first_row: usize, rows: &mut [Row]) {
        (first_row..).zip(rows).for_each(|(row, into)| self.read(row, into));
    }
}

impl<'a> Reader<'a> {
    /// `depth` is the length of a row.
    pub fn open(encoding: &'a Encoding, depth: usize, files: Files<'a>) -> Result<Self, Invalid> {
        match encoding {
            Encoding::Gguf(tensor) => gguf::open(tensor, depth, files),
            Encoding::Quantized(tensor) => quantized::open(tensor, depth, files),
            Encoding::Strided(floats) => Ok(Self::of_floats(*floats, files)),
        }
    }

    pub fn of_floats(floats: Strided, files: Files<'a>) -> Self {
        strided::open(floats, files)
    }

    /// Fills `values` with rows from `first_row` on, dequantised and in the input's order.
    pub fn read_values(&self, first_row: usize, depth: usize, values: &mut [f32]) {
        let count = values.len() / depth;
        let reader = match self {
            Self::Floats(reader) => return reader.read_many(first_row, depth, values),
            Self::Quantized(reader) => reader,
        };
        let mut all = vec![Row::new(reader.format(), depth); count];
        reader.read_many(first_row, &mut all);
        let mut stored = vec![0.0; depth];
        for (values, codes) in values.chunks_mut(depth).zip(all) {
            let Some(order) = reader.column_order() else {
                codes.dequantize(values);
                continue;
            };
            codes.dequantize(&mut stored);
            order.iter().zip(&stored).for_each(|(&input, &value)| values[input as usize] = value);
        }
    }
}
