//! Where a tensor of a GGUF file lies, and how the conversion to GGUF changed it.

use serde::{Deserialize, Serialize};

use crate::description::{Codes, DType, Format, Offset, Scale};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GgufTensor {
    /// An index into [`super::Checkpoint::files`].
    pub file: usize,
    /// Bytes from the start of the file to the first row.
    pub offset: u64,
    pub block_type: BlockType,
    pub row_order: Option<AxisSwap>,
    pub column_order: Option<AxisSwap>,
    /// Only floats have one.
    pub transform: Option<Transform>,
}

/// The ggml types that we run, by their names and numbers there.
#[allow(non_camel_case_types, clippy::upper_case_acronyms)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BlockType {
    F32 = 0,
    F16 = 1,
    BF16 = 30,
    Q8_0 = 8,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    MXFP4 = 39,
}

/// Indices that count through `[.., outer, inner, run]` are stored as `[.., inner, outer, run]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AxisSwap {
    pub outer: usize,
    pub inner: usize,
    pub run: usize,
}

/// What the file holds in place of a value `x`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transform {
    /// `x + 1`
    PlusOne,
    /// `-exp(x)`
    NegativeExp,
}

impl GgufTensor {
    /// Whether the reader puts the columns back in order, which it can if that cuts no block.
    pub fn restores_column_order(&self) -> bool {
        self.column_order.is_none_or(|swap| swap.run.is_multiple_of(self.block_type.columns()))
    }

    /// `None` for floats.
    pub fn format(&self) -> Option<Format> {
        Some(Format { is_permuted: !self.restores_column_order(), ..self.block_type.format()? })
    }
}

impl BlockType {
    pub const ALL: [Self; 16] = {
        use BlockType::*;
        [
            F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL,
            IQ4_XS, MXFP4,
        ]
    };

    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&block_type| block_type as u32 == id)
    }

    /// How many weights a block holds.
    pub const fn columns(self) -> usize {
        use BlockType::*;
        match self {
            F32 | F16 | BF16 => 1,
            Q8_0 | Q4_0 | Q4_1 | Q5_0 | Q5_1 | IQ4_NL | MXFP4 => 32,
            Q2_K | Q3_K | Q4_K | Q5_K | Q6_K | IQ4_XS => 256,
        }
    }

    /// The size of a block.
    pub const fn bytes(self) -> usize {
        use BlockType::*;
        match self {
            F32 => 4,
            F16 | BF16 => 2,
            Q8_0 => 34,
            MXFP4 => 17,
            Q4_0 | IQ4_NL => 18,
            Q4_1 => 20,
            Q5_0 => 22,
            Q5_1 => 24,
            Q2_K => 84,
            Q3_K => 110,
            Q4_K => 144,
            Q5_K => 176,
            Q6_K => 210,
            IQ4_XS => 136,
        }
    }

    pub fn row_bytes(self, depth: usize) -> usize {
        depth / self.columns() * self.bytes()
    }

    /// `None` for a quantised type.
    pub fn dtype(self) -> Option<DType> {
        match self {
            Self::F32 => Some(DType::Float32),
            Self::F16 => Some(DType::Float16),
            Self::BF16 => Some(DType::BFloat16),
            _ => None,
        }
    }

    fn format(self) -> Option<Format> {
        use BlockType::*;
        let (integer, half) = (|bits| Codes::Integer { bits }, Scale::Float(DType::Float16));
        let (codes, columns, scale, offset) = match self {
            F32 | F16 | BF16 => return None,
            MXFP4 => return Some(Format::MXFP4),
            Q8_0 => (integer(8), 32, half, Offset::None),
            Q4_0 => (integer(4), 32, half, Offset::None),
            Q4_1 => (integer(4), 32, half, Offset::Minimum),
            Q5_0 => (integer(5), 32, half, Offset::None),
            Q5_1 => (integer(5), 32, half, Offset::Minimum),
            Q2_K => (integer(2), 16, Scale::NestedNibble, Offset::Minimum),
            Q3_K => (integer(3), 16, Scale::Nested, Offset::None),
            Q4_K => (integer(4), 32, Scale::Nested, Offset::Minimum),
            Q5_K => (integer(5), 32, Scale::Nested, Offset::Minimum),
            Q6_K => (integer(6), 16, Scale::Nested, Offset::None),
            IQ4_NL => (Codes::Iq4, 32, half, Offset::None),
            IQ4_XS => (Codes::Iq4, 32, Scale::Nested, Offset::None),
        };
        Some(Format::grouped(codes, columns, scale, offset))
    }
}

impl AxisSwap {
    /// Where the file has what belongs at `index`.
    pub fn stored(self, index: usize) -> usize {
        let Self { outer, inner, run } = self;
        let (runs, period) = (index / run, outer * inner);
        let (first, within) = (runs - runs % period, runs % period);
        (first + within % inner * outer + within / inner) * run + index % run
    }
}
