//! Reads GgufTensor.

use crynux_protocol::weights::gguf::GgufTensor;

use crate::reader::{Files, Invalid, Reader};

pub fn open<'a>(_: &'a GgufTensor, _: usize, _: Files<'a>) -> Result<Reader<'a>, Invalid> {
    Err(Invalid("this format is not supported".into()))
}
