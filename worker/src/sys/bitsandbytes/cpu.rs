//! The library for the CPU, which has no function that quantises to 4 bits.

use crynux_protocol::description::{FourBit, QuantType};
use tch::Tensor;

use super::{Blocks, ByKind, Pointer, Quantize, address, find, function, table_address, whole};
use crate::error::{Error, Result};
use crate::sys::library::{Library, once};

/// The codes, the scales, the output, a block's size, and the matrix's rows and columns.
type DequantizeOnCpu = unsafe extern "C" fn(Pointer, Pointer, Pointer, i64, i64, i64);

/// Every tensor must be in host memory.
pub struct CpuLibrary {
    dequantize: [ByKind<DequantizeOnCpu>; 2],
    quantize_scales: Quantize<i64>,
    dequantize_scales: Quantize<i64>,
}

impl CpuLibrary {
    pub fn get() -> Result<&'static Self> {
        once!(CpuLibrary, {
            let library = &Library::open(&find(false)?)?;
            // SAFETY: the types are those that the package's Python code gives these functions.
            unsafe {
                Ok(Self {
                    dequantize: [
                        ByKind::load(library, "cdequantize_blockwise_cpu_nf4_*")?,
                        ByKind::load(library, "cdequantize_blockwise_cpu_fp4_*")?,
                    ],
                    quantize_scales: function(library, "cquantize_blockwise_cpu_fp32")?,
                    dequantize_scales: function(library, "cdequantize_blockwise_cpu_fp32")?,
                })
            }
        })
    }

    pub fn quantize_scales(&self, table: &Tensor, values: &Tensor, into: &Blocks) {
        let (count, block) = (values.numel(), FourBit::SCALE_BLOCK as i64);
        let (values, [codes, scales]) = (address(values, 4 * count), into.of_scales(count));
        let table = table_address(table);
        // SAFETY: each tensor has the size that the function takes it to have.
        unsafe { (self.quantize_scales)(table, values, scales, codes, block, count as i64) }
    }

    pub fn dequantize(&self, quant_type: QuantType, from: &Blocks, weights: &Tensor) -> Result<()> {
        let (rows, columns) = weights.size2()?;
        if columns % 2 != 0 {
            return Err(Error::configuration("on the CPU, 4-bit matrices need an even width"));
        }
        let dequantize = self.dequantize[quant_type as usize].of(weights);
        let [codes, scales] = from.of_weights(weights.numel());
        // SAFETY: as above.
        unsafe { dequantize(codes, scales, whole(weights), FourBit::BLOCK as i64, rows, columns) };
        Ok(())
    }

    pub fn dequantize_scales(&self, table: &Tensor, from: &Blocks, values: &Tensor) {
        let (count, block) = (values.numel(), FourBit::SCALE_BLOCK as i64);
        let (values, [codes, scales]) = (address(values, 4 * count), from.of_scales(count));
        let table = table_address(table);
        // SAFETY: as above.
        unsafe { (self.dequantize_scales)(table, codes, scales, values, block, count as i64) }
    }
}
