//! The memory of a quantised matrix.

use crynux_protocol::description::Bitsandbytes;
use tch::{Kind, Tensor};

use crate::device::Device;
use crate::error::Result;
use crate::sys::bitsandbytes::Blocks;

/// Of each section, in bytes.
const ALIGNMENT: usize = 256;

/// Gives `quantize` the [`Bitsandbytes::sections`] to fill, as flat tensors. They are one
/// allocation, apart from the memory of the float weights, which the next matrix takes again.
pub fn fill<T>(
    device: Device,
    settings: Bitsandbytes,
    (outputs, inputs): (i64, i64),
    quantize: impl FnOnce(Blocks, Tensor) -> Result<T>,
) -> Result<T> {
    let sizes = settings.sections(outputs as usize, inputs as usize);
    let padded = sizes.map(|size| size.next_multiple_of(ALIGNMENT) as i64);
    let memory = device.allocate_apart(&[padded.iter().sum()], Kind::Uint8)?.f_zero_()?;
    let section = |at: usize| memory.f_narrow(0, padded[..at].iter().sum(), sizes[at] as i64);
    let matrix = Blocks { codes: section(0)?, scales: section(1)?.f_view_dtype(Kind::Float)? };
    let quantized = quantize(matrix, section(2)?)?;
    if tracing::enabled!(tracing::Level::DEBUG) {
        let sum = memory.f_view_dtype(Kind::Int)?.f_sum(Kind::Int64)?.f_int64_value(&[])?;
        tracing::debug!("quantised a matrix of {outputs} x {inputs}, whose checksum is {sum}");
    }
    Ok(quantized)
}
