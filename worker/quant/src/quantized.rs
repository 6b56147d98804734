//! Reads QuantizedTensor.

use crynux_protocol::weights::quantized::QuantizedTensor;

use crate::reader::{Files, Invalid, Reader};

pub fn open<'a>(_: &'a QuantizedTensor, _: usize, _: Files<'a>) -> Result<Reader<'a>, Invalid> {
    Err(Invalid("this format is not supported".into()))
}
