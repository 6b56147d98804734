//! bitsandbytes' quantisation, which transformers applies to a model as it loads it.
//!
//! Only `reference` runs it. It has nothing to do with [`super::Formats`].

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{DType, Description, Part, TensorSpec};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Bitsandbytes {
    FourBit(FourBit),
    /// LLM.int8: weights and inputs have a byte each, and a scale for each row.
    EightBit(Threshold),
}

/// An input column that reaches this magnitude is multiplied apart, in the model's dtype. With 0
/// none is. It holds a float's bits, so that it can be part of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Threshold(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FourBit {
    pub quant_type: QuantType,
    /// Whether the blocks' scales are quantised too, to a byte each.
    pub double_quant: bool,
    /// What a matmul's input is cast to. Its result is cast back.
    pub compute_dtype: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum QuantType {
    Nf4,
    Fp4,
}

impl FourBit {
    /// How many weights share a scale. A block may run on from one row into the next.
    pub const BLOCK: usize = 64;
    /// How many quantised scales share a scale of their own.
    pub const SCALE_BLOCK: usize = 256;
}

impl Threshold {
    pub const DEFAULT: Self = Self(6f64.to_bits());

    pub fn new(value: f64) -> Option<Self> {
        (value.is_finite() && value.is_sign_positive()).then_some(Self(value.to_bits()))
    }

    pub fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

impl Bitsandbytes {
    /// The bytes of a matrix's codes, float32 scales and quantised scales.
    pub fn sections(self, outputs: usize, inputs: usize) -> [usize; 3] {
        let elements = outputs * inputs;
        let blocks = elements.div_ceil(FourBit::BLOCK);
        let (codes, floats, bytes) = match self {
            Self::EightBit(_) => (elements, outputs, 0),
            Self::FourBit(FourBit { double_quant: false, .. }) => (elements.div_ceil(2), blocks, 0),
            Self::FourBit(_) => {
                (elements.div_ceil(2), blocks.div_ceil(FourBit::SCALE_BLOCK), blocks)
            }
        };
        [codes, floats * size_of::<f32>(), bytes]
    }

    /// Whether a matmul's shapes depend on its input's values, so that no graph can hold it.
    pub fn separates_outliers(self) -> bool {
        matches!(self, Self::EightBit(threshold) if threshold.get() > 0.0)
    }
}

impl QuantType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nf4 => "nf4",
            Self::Fp4 => "fp4",
        }
    }
}

impl fmt::Display for Bitsandbytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::FourBit(FourBit { quant_type, double_quant, compute_dtype }) => {
                let double = if double_quant { "doubly quantised " } else { "" };
                write!(f, "{double}{} computed in {compute_dtype}", quant_type.name())
            }
            Self::EightBit(threshold) => write!(f, "int8 with threshold {:?}", threshold.get()),
        }
    }
}

impl Part {
    /// Whether transformers makes this part of a layer a linear module, and so quantises it.
    /// Experts and most routers are plain parameters there.
    fn is_linear_module(self) -> bool {
        self.is_projection() || self == Self::SharedGate
    }
}

impl Description {
    /// How a tensor is quantised: every linear module but the head is, a vision tower's too.
    pub fn bitsandbytes_of(&self, TensorSpec { id, shape }: &TensorSpec) -> Option<Bitsandbytes> {
        self.bitsandbytes.filter(|_| match (&self.vision, id.part) {
            (Some(vision), Part::Vision) => shape.len() == 2 && vision.is_linear_weight(id.item),
            (_, Part::Router) => {
                let experts = id.layer.and_then(|layer| self.layers[layer].experts());
                experts.is_some_and(|it| it.router.is_linear_module()) && !id.bias
            }
            (_, part) => part.is_linear_module() && !id.bias,
        })
    }
}
