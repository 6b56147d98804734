//! bitsandbytes' 8-bit linear module, LLM.int8.
//!
//! Its library has no functions for this on the CPU, where the package uses libtorch throughout.

use crynux_protocol::description::{Bitsandbytes, Threshold};
use tch::{Kind, Tensor};

use super::{WeightAndBias, sections};
use crate::device::Device;
use crate::error::Result;
use crate::sys::bitsandbytes::{Blocks, CudaLibrary};

const MAX_CODE: f64 = 127.0;
/// The reciprocals of [`MAX_CODE`] and of its square, as bitsandbytes rounds them.
const PER_CODE: f64 = 7.874_015_718_698_502e-3;
const PER_PRODUCT: f64 = 6.200_124e-5;

pub struct EightBitLinear {
    /// `None` on the CPU.
    library: Option<&'static CudaLibrary>,
    threshold: f64,
    /// `[outputs, inputs]`, in which each row is a block.
    matrix: Blocks,
    bias: Option<Tensor>,
}

impl EightBitLinear {
    pub fn new(device: Device, threshold: Threshold, float: WeightAndBias) -> Result<Self> {
        let library = device.stream().map(|_| CudaLibrary::get()).transpose()?;
        let weights = float.weight.f_tr()?.f_to_kind(Kind::Half)?.f_contiguous()?;
        let settings = Bitsandbytes::EightBit(threshold);
        let matrix = sections::fill(device, settings, weights.size2()?, |mut matrix, _| {
            matrix.codes = matrix.codes.f_view_dtype(Kind::Int8)?.f_view_as(&weights)?;
            quantize_rows(library, &weights, 0.0, &mut matrix).map(|()| matrix)
        })?;
        Ok(Self { library, threshold: threshold.get(), matrix, bias: float.bias })
    }

    /// `input` is `[tokens, inputs]`. With a threshold, this waits for the device.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let half = input.f_to_kind(Kind::Half)?.f_contiguous()?;
        let (rows, device) = (half.size2()?.0, half.device());
        let mut quantized = Blocks {
            codes: Tensor::f_empty(half.size(), (Kind::Int8, device))?,
            scales: Tensor::f_empty([rows], (Kind::Float, device))?,
        };
        quantize_rows(self.library, &half, self.threshold, &mut quantized)?;
        let Some(columns) = self.outlier_columns(&half)? else {
            return self.multiply(&quantized, input.kind());
        };
        if rows > 1 {
            let _ = quantized.codes.f_index_fill_(1, &columns, 0)?;
        }
        let outliers = |all: &Tensor| all.f_index(&[None, Some(&columns)])?.f_contiguous();
        let weights = outliers(&self.matrix.codes)?.f_mul(&self.matrix.scales.f_unsqueeze(1)?)?;
        let weights = weights.f_mul_scalar(PER_CODE)?.f_to_kind(input.kind())?.f_tr()?;
        Ok(self.multiply(&quantized, input.kind())?.f_addmm(&outliers(input)?, &weights)?)
    }

    fn outlier_columns(&self, input: &Tensor) -> Result<Option<Tensor>> {
        if self.threshold == 0.0 {
            return Ok(None);
        }
        let reaches = input.f_abs()?.f_ge(self.threshold)?.f_any_dim(0, false)?;
        Ok(Some(reaches.f_nonzero()?.f_view([-1])?).filter(|columns| columns.numel() > 0))
    }

    /// The scaled product of the codes, with the bias.
    fn multiply(&self, input: &Blocks, kind: Kind) -> Result<Tensor> {
        let (matrix, depth) = (&self.matrix, input.codes.size2()?.1);
        let float = |blocks: &Blocks| blocks.codes.f_to_kind(Kind::Float);
        let sums = match self.library {
            // cuBLAS takes no other depth.
            Some(library) if depth % 4 == 0 => {
                library.multiply_codes(&input.codes, &matrix.codes)?
            }
            _ => float(input)?.f_mm(&float(matrix)?.f_tr()?)?.f_to_kind(Kind::Int)?,
        };
        let mut bias = self.bias.as_ref();
        let mut output = match self.library {
            Some(library) => {
                // Its result is float16, and it adds only such a bias itself.
                let own = bias.take_if(|_| kind == Kind::Half);
                library.scale_sums(&sums, &input.scales, &matrix.scales, own)?
            }
            None => {
                let scales = input.scales.f_outer(&matrix.scales)?;
                sums.f_mul(&scales)?.f_mul_scalar(PER_PRODUCT)?
            }
        };
        if let Some(bias) = bias {
            let _ = output.f_add_(bias)?;
        }
        Ok(output.f_to_kind(kind)?)
    }
}

/// A value that reaches a positive `threshold` counts as 0.
fn quantize_rows(
    library: Option<&CudaLibrary>,
    rows: &Tensor,
    threshold: f64,
    into: &mut Blocks,
) -> Result<()> {
    if let Some(library) = library {
        return library.quantize_rows(rows, threshold as f32, into);
    }
    let kept = match threshold > 0.0 {
        true => rows.f_masked_fill(&rows.f_abs()?.f_ge(threshold)?, 0)?,
        false => rows.shallow_clone(),
    };
    into.scales.f_copy_(&kept.f_abs()?.f_amax(1, false)?)?;
    let factors = into.scales.f_unsqueeze(1)?.f_reciprocal()?.f_mul_scalar(MAX_CODE)?;
    Ok(into.codes.f_copy_(&kept.f_mul(&factors)?.f_round()?)?)
}
