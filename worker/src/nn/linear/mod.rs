//! A linear module, as transformers has it with or without bitsandbytes.
//!
//! The quantised ones call that library's C functions. What its Python code does around those is
//! done here with the same operations of libtorch.

mod eight_bit;
mod four_bit;
mod sections;

use crynux_protocol::description::{Bitsandbytes, Threshold};
use tch::Tensor;

use self::eight_bit::EightBitLinear;
use self::four_bit::{FourBitLinear, FourBitQuantizer};
use super::{WeightAndBias, project};
use crate::device::Device;
use crate::error::Result;

pub enum Linear {
    Float(WeightAndBias),
    FourBit(Box<FourBitLinear>),
    EightBit(EightBitLinear),
}

/// Makes a model's linear modules, and quantises them on its device if it asks for that.
pub enum Quantizer {
    None,
    FourBit(FourBitQuantizer),
    EightBit(Device, Threshold),
}

impl Quantizer {
    pub fn new(device: Device, settings: Option<Bitsandbytes>) -> Result<Self> {
        Ok(match settings {
            None => Self::None,
            Some(Bitsandbytes::FourBit(it)) => Self::FourBit(FourBitQuantizer::new(device, it)?),
            Some(Bitsandbytes::EightBit(threshold)) => Self::EightBit(device, threshold),
        })
    }

    pub fn linear(&self, matrix: WeightAndBias) -> Result<Linear> {
        Ok(match *self {
            Self::None => Linear::Float(matrix),
            Self::FourBit(ref quantizer) => Linear::FourBit(quantizer.quantize(matrix)?.into()),
            Self::EightBit(device, threshold) => {
                Linear::EightBit(EightBitLinear::new(device, threshold, matrix)?)
            }
        })
    }
}

impl Linear {
    /// `input` is `[tokens, inputs]`.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        match self {
            Self::Float(matrix) => project(input, matrix),
            Self::FourBit(matrix) => matrix.forward(input),
            Self::EightBit(matrix) => matrix.forward(input),
        }
    }
}
