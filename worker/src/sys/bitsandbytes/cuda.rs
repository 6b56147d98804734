//! The library for cards.

use std::path::Path;
use std::ptr::null;

use crynux_protocol::description::{FourBit, QuantType};
use cudarc::driver::result;
use cudarc::driver::sys::CUstream;
use tch::Tensor;

use super::cuda_int8::Int8Functions;
use super::{
    Blocks, ByKind, Pointer, Quantize, QuantizedScales, address, find, function, int,
    table_address, whole,
};
use crate::error::Result;
use crate::sys::library::{Library, once};
use crate::sys::torch::current_stream;

/// The arguments of [`Quantize`], and a stream.
type Dequantize = unsafe extern "C" fn(Pointer, Pointer, Pointer, Pointer, i32, i32, CUstream);
#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(
    Pointer, Pointer, Pointer, // the input, the codes and the float32 scales
    Pointer, Pointer, Pointer, // the quantised scales, their table and their offset
    Pointer, Pointer, // the output and the bias
    i32, i32, i32, // rows, outputs and inputs
    i32, i32, CUstream, // a block's size and the type of the codes
);

/// Every tensor must be on the card.
pub struct CudaLibrary {
    /// In the order of [`QuantType`].
    quantize: [ByKind<Quantize<i32>>; 2],
    dequantize: [ByKind<Dequantize>; 2],
    quantize_scales: Quantize<i32>,
    dequantize_scales: Dequantize,
    gemm: ByKind<Gemm>,
    pub(super) int8: Int8Functions,
}

impl CudaLibrary {
    pub fn get() -> Result<&'static Self> {
        once!(CudaLibrary, { Self::open(&find(true)?) })
    }

    /// It links to the CUDA runtime and the cuBLAS that libtorch has loaded.
    pub fn open(path: &Path) -> Result<Self> {
        let library = &Library::open(path)?;
        // SAFETY: the types are those that the package's Python code gives these functions.
        unsafe {
            Ok(Self {
                quantize: [
                    ByKind::load(library, "cquantize_blockwise_*_nf4")?,
                    ByKind::load(library, "cquantize_blockwise_*_fp4")?,
                ],
                dequantize: [
                    ByKind::load(library, "cdequantize_blockwise_*_nf4")?,
                    ByKind::load(library, "cdequantize_blockwise_*_fp4")?,
                ],
                quantize_scales: function(library, "cquantize_blockwise_fp32")?,
                dequantize_scales: function(library, "cdequantize_blockwise_fp32")?,
                gemm: ByKind::load(library, "cgemm_4bit_*")?,
                int8: Int8Functions::load(library)?,
            })
        }
    }

    pub fn quantize(&self, quant_type: QuantType, weights: &Tensor, into: &Blocks) -> Result<()> {
        let (quantize, count) = (self.quantize[quant_type as usize].of(weights), weights.numel());
        let ([codes, scales], count) = (into.of_weights(count), int(count)?);
        // SAFETY: each tensor has the size that the kernel takes it to have.
        on_default_stream(|| unsafe {
            quantize(null(), whole(weights), scales, codes, FourBit::BLOCK as i32, count);
        })
    }

    pub fn quantize_scales(&self, table: &Tensor, values: &Tensor, into: &Blocks) -> Result<()> {
        let (count, block) = (values.numel(), FourBit::SCALE_BLOCK as i32);
        let (values, [codes, scales]) = (address(values, 4 * count), into.of_scales(count));
        let count = int(count)?;
        // SAFETY: as above.
        on_default_stream(|| unsafe {
            (self.quantize_scales)(table_address(table), values, scales, codes, block, count);
        })
    }

    pub fn dequantize(&self, quant_type: QuantType, from: &Blocks, weights: &Tensor) -> Result<()> {
        let (dequantize, count) =
            (self.dequantize[quant_type as usize].of(weights), weights.numel());
        let ([codes, scales], block) = (from.of_weights(count), FourBit::BLOCK as i32);
        let (count, stream) = (int(count)?, current_stream()?.raw());
        // SAFETY: as above, and libtorch frees memory in the order of this stream.
        unsafe { dequantize(null(), codes, scales, whole(weights), block, count, stream) };
        Ok(())
    }

    pub fn dequantize_scales(&self, table: &Tensor, from: &Blocks, values: &Tensor) -> Result<()> {
        let (count, block) = (values.numel(), FourBit::SCALE_BLOCK as i32);
        let (values, [codes, scales]) = (address(values, 4 * count), from.of_scales(count));
        let (table, count, stream) = (table_address(table), int(count)?, current_stream()?.raw());
        // SAFETY: as above.
        unsafe { (self.dequantize_scales)(table, codes, scales, values, block, count, stream) };
        Ok(())
    }

    /// `output = input × matrixᵀ + bias`. With `quantized`, the matrix's own scales are theirs.
    pub fn gemm(
        &self,
        quant_type: QuantType,
        (matrix, quantized): (&Blocks, Option<&QuantizedScales>),
        bias: Option<&Tensor>,
        input: &Tensor,
        output: &Tensor,
    ) -> Result<()> {
        let ((rows, inputs), outputs) = (input.size2()?, output.size2()?.1);
        let [rows, inputs, outputs] = [rows, inputs, outputs].map(|size| size as usize);
        let (count, element) = (outputs * inputs, input.kind().elt_size_in_bytes());
        // The kernels load 16 bytes at a time, and no block may span two rows.
        assert!(inputs.is_multiple_of(FourBit::BLOCK) && whole(input).addr().is_multiple_of(16));
        let ([codes, scales], [scale_codes, table, offset]) = match quantized {
            None => (matrix.of_weights(count), [null(); 3]),
            Some(QuantizedScales { codes, table, offset }) => {
                let blocks = count / FourBit::BLOCK;
                let scales = address(&matrix.scales, 4 * blocks.div_ceil(FourBit::SCALE_BLOCK));
                let own = [address(codes, blocks), table_address(table), address(offset, 4)];
                ([address(&matrix.codes, count / 2), scales], own)
            }
        };
        let bias = bias.map_or(null(), |bias| address(bias, outputs * element));
        let (gemm, output) = (self.gemm.of(input), address(output, rows * outputs * element));
        let (input, block, stream) = (whole(input), FourBit::BLOCK as i32, current_stream()?.raw());
        let (m, n, k) = (int(rows)?, int(outputs)?, int(inputs)?);
        let number = if quant_type == QuantType::Fp4 { 1 } else { 2 };
        // SAFETY: as above.
        unsafe {
            #[rustfmt::skip]
            gemm(
                input, codes, scales, scale_codes, table, offset, output, bias,
                m, n, k, block, number, stream,
            );
        }
        Ok(())
    }
}

/// The functions that quantise take no stream, and ours do not wait for the default one.
fn on_default_stream(launch: impl FnOnce()) -> Result<()> {
    current_stream()?.synchronize()?;
    launch();
    // SAFETY: the default stream always exists.
    Ok(unsafe { result::stream::synchronize(result::stream::null()) }?)
}
