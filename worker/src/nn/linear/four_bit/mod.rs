//! bitsandbytes' 4-bit linear module.

mod dispatch;
mod quantizer;
#[cfg(test)]
mod tests;

use crynux_protocol::description::FourBit;
use tch::{Kind, Tensor};

use self::dispatch::Dispatch;
pub use self::quantizer::FourBitQuantizer;
use super::{WeightAndBias, project};
use crate::device::kind_of;
use crate::error::Result;
use crate::sys::bitsandbytes::{Blocks, CpuLibrary, CudaLibrary, QuantizedScales};

#[derive(Clone, Copy)]
enum Backend {
    Cuda(&'static CudaLibrary, Dispatch),
    Cpu(&'static CpuLibrary),
}

pub struct FourBitLinear {
    backend: Backend,
    settings: FourBit,
    /// Outputs and inputs.
    shape: [i64; 2],
    /// After double quantisation its scales are those of `quantized_scales`.
    matrix: Blocks,
    quantized_scales: Option<QuantizedScales>,
    /// In the compute dtype.
    bias: Option<Tensor>,
}

impl FourBitLinear {
    /// `input` is `[tokens, inputs]`. This only queues work, so a graph may capture it.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let FourBit { quant_type, compute_dtype, .. } = self.settings;
        let cast = input.f_to_kind(kind_of(compute_dtype))?;
        let ((rows, depth), [outputs, inputs]) = (input.size2()?, self.shape);
        assert_eq!(depth, inputs);
        let output = match self.backend {
            Backend::Cuda(library, dispatch)
                if dispatch.is_fused(compute_dtype, rows, self.shape) =>
            {
                let output = Tensor::f_empty([rows, outputs], (cast.kind(), cast.device()))?;
                let matrix = (&self.matrix, self.quantized_scales.as_ref());
                let (input, bias) = (cast.f_contiguous()?, self.bias.as_ref());
                library.gemm(quant_type, matrix, bias, &input, &output)?;
                output
            }
            _ => {
                let bias = self.bias.as_ref().map(Tensor::shallow_clone);
                project(&cast, &WeightAndBias { weight: self.dequantize()?.f_tr()?, bias })?
            }
        };
        Ok(output.f_to_kind(input.kind())?)
    }

    fn dequantize(&self) -> Result<Tensor> {
        let FourBit { quant_type, compute_dtype, .. } = self.settings;
        let from = Blocks { codes: self.matrix.codes.shallow_clone(), scales: self.scales()? };
        let weights = Tensor::f_empty(self.shape, (kind_of(compute_dtype), from.codes.device()))?;
        match self.backend {
            Backend::Cuda(library, _) => library.dequantize(quant_type, &from, &weights)?,
            Backend::Cpu(library) => library.dequantize(quant_type, &from, &weights)?,
        }
        Ok(weights)
    }

    /// A float32 scale for each block.
    fn scales(&self) -> Result<Tensor> {
        let scales = self.matrix.scales.shallow_clone();
        let Some(QuantizedScales { codes, table, offset }) = &self.quantized_scales else {
            return Ok(scales);
        };
        let values = Tensor::f_empty(codes.size(), (Kind::Float, codes.device()))?;
        let from = Blocks { codes: codes.shallow_clone(), scales };
        match self.backend {
            Backend::Cuda(library, _) => library.dequantize_scales(table, &from, &values)?,
            Backend::Cpu(library) => library.dequantize_scales(table, &from, &values),
        }
        Ok(values.f_add(offset)?)
    }
}
