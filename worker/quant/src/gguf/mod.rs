//! Reads the rows of a GGUF tensor, and undoes what the conversion to GGUF did to them.

mod blocks;

use std::borrow::Cow;

use crynux_protocol::description::{DType, Format};
use crynux_protocol::weights::gguf::{GgufTensor, Transform};
use half::{bf16, f16};

use crate::reader::{Files, FloatRows, Invalid, QuantizedRows, Reader};
use crate::row::Row;

/// The launcher has checked the tensor's shape, and that it lies within its file.
pub fn open<'a>(
    tensor: &'a GgufTensor,
    depth: usize,
    files: Files<'a>,
) -> Result<Reader<'a>, Invalid> {
    let bytes = files.get(tensor.file).and_then(|file| file.get(tensor.offset as usize..));
    let bytes = bytes.ok_or_else(|| Invalid("a GGUF tensor starts outside its file".into()))?;
    let stored = StoredRows { tensor, bytes, row_bytes: tensor.block_type.row_bytes(depth) };
    let Some(format) = tensor.format() else { return Ok(Reader::Floats(Box::new(stored))) };
    let column_order = tensor.column_order.filter(|_| format.is_permuted).map(|swap| {
        let mut inputs = vec![0; depth];
        (0..depth).for_each(|input| inputs[swap.stored(input)] = input as u32);
        inputs
    });
    Ok(Reader::Quantized(Box::new(BlockRows { stored, format, column_order })))
}

struct StoredRows<'a> {
    tensor: &'a GgufTensor,
    bytes: &'a [u8],
    row_bytes: usize,
}

struct BlockRows<'a> {
    stored: StoredRows<'a>,
    format: Format,
    column_order: Option<Vec<u32>>,
}

impl StoredRows<'_> {
    fn row(&self, row: usize) -> Cow<'_, [u8]> {
        let GgufTensor { block_type, row_order, column_order, .. } = *self.tensor;
        let row = row_order.map_or(row, |swap| swap.stored(row));
        let bytes = &self.bytes[row * self.row_bytes..][..self.row_bytes];
        let Some(swap) = column_order.filter(|_| self.tensor.restores_column_order()) else {
            return bytes.into();
        };
        let (run_bytes, mut ordered) = (block_type.row_bytes(swap.run), Vec::new());
        for run in 0..self.row_bytes / run_bytes {
            let start = block_type.row_bytes(swap.stored(run * swap.run));
            ordered.extend_from_slice(&bytes[start..][..run_bytes]);
        }
        ordered.into()
    }
}

impl FloatRows for StoredRows<'_> {
    fn read(&self, row: usize, values: &mut [f32]) {
        let bytes = self.row(row);
        match self.tensor.block_type.dtype() {
            Some(DType::Float16) => widen(&bytes, values, |it| f16::from_le_bytes(it).to_f32()),
            Some(DType::BFloat16) => widen(&bytes, values, |it| bf16::from_le_bytes(it).to_f32()),
            _ => widen(&bytes, values, f32::from_le_bytes),
        }
        let Some(transform) = self.tensor.transform else { return };
        for value in values {
            *value = match transform {
                Transform::PlusOne => *value - 1.0,
                // In float64, so that no system's logarithm rounds to another float32.
                Transform::NegativeExp => f64::from(-*value).ln() as f32,
            };
        }
    }
}

impl QuantizedRows for BlockRows<'_> {
    fn format(&self) -> Format {
        self.format
    }

    fn column_order(&self) -> Option<&[u32]> {
        self.column_order.as_deref()
    }

    fn read(&self, row: usize, into: &mut Row) {
        blocks::decode(self.stored.tensor.block_type, &self.stored.row(row), into);
    }
}

fn widen<const BYTES: usize>(bytes: &[u8], values: &mut [f32], read: impl Fn([u8; BYTES]) -> f32) {
    values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &bytes)| *value = read(bytes));
}
