//! The 8-bit functions of the library for cards. They only queue work, on the current stream.

use std::ptr::null;
use std::sync::OnceLock;

use cudarc::driver::sys::CUstream;
use tch::{Kind, Tensor};

use super::{Blocks, CudaLibrary, Pointer, address, function, int, whole};
use crate::error::{Error, Result};
use crate::sys::library::Library;
use crate::sys::torch::current_stream;

/// The float16 input, the codes, the scales, the threshold, and the rows and columns.
type QuantizeRows = unsafe extern "C" fn(Pointer, Pointer, Pointer, f32, i32, i32, CUstream);
#[rustfmt::skip]
type Multiply = unsafe extern "C" fn(
    usize, i32, i32, i32, // the context, and the inputs, rows and outputs
    Pointer, Pointer, Pointer, Pointer, // the matrix, the input, the sums and unused scales
    i32, i32, i32, CUstream, // the strides of the first three
) -> i32;
/// The sums, the scales of the rows and of the columns, the output, the bias, and the shape.
type Scale = unsafe extern "C" fn(Pointer, Pointer, Pointer, Pointer, Pointer, i32, i32, CUstream);

pub(super) struct Int8Functions {
    quantize_rows: QuantizeRows,
    multiply: Multiply,
    scale: Scale,
    new_context: unsafe extern "C" fn() -> usize,
    /// The address of its cuBLAS handle. A prefill makes it, and so never a graph's capture.
    context: OnceLock<usize>,
}

impl Int8Functions {
    pub fn load(library: &Library) -> Result<Self> {
        // SAFETY: the types are those that the package's Python code gives these functions.
        unsafe {
            Ok(Self {
                quantize_rows: function(library, "cint8_vector_quant")?,
                multiply: function(library, "cigemmlt_32")?,
                scale: function(library, "cdequant_mm_int32_fp16")?,
                new_context: function(library, "get_context")?,
                context: OnceLock::new(),
            })
        }
    }
}

impl CudaLibrary {
    /// `values` are float16, and each of their rows becomes a block.
    pub fn quantize_rows(&self, values: &Tensor, threshold: f32, into: &Blocks) -> Result<()> {
        let ([rows, columns], count) = (shape(values)?, values.numel());
        let (values, codes) = (address(values, 2 * count), address(&into.codes, count));
        let (scales, stream) = (address(&into.scales, 4 * rows as usize), current_stream()?.raw());
        // SAFETY: each tensor has the size that the kernel takes it to have.
        unsafe {
            (self.int8.quantize_rows)(values, codes, scales, threshold, rows, columns, stream)
        };
        Ok(())
    }

    /// `input × matrixᵀ` in int32.
    pub fn multiply_codes(&self, input: &Tensor, matrix: &Tensor) -> Result<Tensor> {
        let ([rows, inputs], [outputs, _]) = (shape(input)?, shape(matrix)?);
        let sums = Tensor::f_empty([rows, outputs].map(i64::from), (Kind::Int, input.device()))?;
        let codes = |codes, rows: i32| address(codes, rows as usize * inputs as usize);
        let stream = current_stream()?.raw();
        // SAFETY: as above, and the context is never freed.
        #[rustfmt::skip]
        let status = unsafe {
            (self.int8.multiply)(
                *self.int8.context.get_or_init(|| (self.int8.new_context)()), inputs, rows, outputs,
                codes(matrix, outputs), codes(input, rows), whole(&sums), null(),
                inputs, inputs, outputs, stream,
            )
        };
        if status != 0 {
            let shapes = format!("{rows} x {inputs} codes by {inputs} x {outputs}");
            return Err(Error::fault(format!("bitsandbytes could not multiply {shapes}")));
        }
        Ok(sums)
    }

    /// Multiplies each sum by its row's and its column's scale. The bias and result are float16.
    pub fn scale_sums(
        &self,
        sums: &Tensor,
        of_rows: &Tensor,
        of_columns: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let [rows, columns] = shape(sums)?;
        let output = Tensor::f_empty(sums.size(), (Kind::Half, sums.device()))?;
        let (sums, of_rows) =
            (address(sums, 4 * sums.numel()), address(of_rows, 4 * rows as usize));
        let of_columns = address(of_columns, 4 * columns as usize);
        let bias = bias.map_or(null(), |bias| address(bias, 2 * columns as usize));
        let (scaled, stream) = (whole(&output), current_stream()?.raw());
        // SAFETY: as above.
        unsafe {
            (self.int8.scale)(sums, of_rows, of_columns, scaled, bias, rows, columns, stream)
        };
        Ok(output)
    }
}

/// The kernels also count a matrix's elements in 32 bits.
fn shape(matrix: &Tensor) -> Result<[i32; 2]> {
    let (rows, columns) = matrix.size2()?;
    int(matrix.numel()).map(|_| [rows as i32, columns as i32])
}
