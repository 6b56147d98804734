//! How a quantised matrix is kept on a device. Every file format is repacked into one of these.
//!
//! A weight is `code × scale + minimum`. The scale is its group's, adjusted by its row's factor.

use serde::{Deserialize, Serialize};

use super::DType;

/// Rows are stored this many at a time, side by side.
pub const TILE_ROWS: usize = 16;
/// A packed matrix's depth is a multiple of this, which is what two tensor-core steps take.
pub const CHUNK_COLUMNS: usize = 32;
/// On a card, a prompt's chunk of more tokens multiplies dequantised slices of a matrix.
pub const MAX_FUSED_TOKENS: usize = 256;
/// The most weights in such a slice.
pub const MAX_DEQUANTIZED_WEIGHTS: usize = 64 << 20;
/// The most memory that a decode matmul on a card takes for its partial sums.
pub const MAX_PARTIAL_SUM_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Format {
    pub codes: Codes,
    pub groups: Option<Groups>,
    /// Whether each row has a float32 factor, and how it applies to the scales.
    pub row_factor: Option<RowFactor>,
    /// Whether the columns are stored in another order than the input's, which makes the members of
    /// each group neighbours.
    pub is_permuted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Codes {
    /// Unsigned, of 2, 3, 4, 5, 6 or 8 bits. [`Offset`] says which one stands for zero.
    Integer { bits: u8 },
    /// FP8.
    E4m3,
    /// FP4.
    E2m1,
    /// Four bits that pick one of the values of GGUF's IQ4 types.
    Iq4,
}

/// Neighbouring weights of a row that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Groups {
    /// 16, 32, 64 or 128. A file's larger group is cut up, and its scale is repeated.
    pub columns: usize,
    pub scale: Scale,
    pub offset: Offset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Scale {
    Float(DType),
    /// A power of two, stored as its exponent plus 127.
    E8m0,
    E4m3,
    /// A signed byte, times a float16 that a whole block of the row shares.
    Nested,
    /// The same with four unsigned bits, which share their byte with the minimum's.
    NestedNibble,
}

/// Only integer codes have any but the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Offset {
    /// An integer code counts from the middle of its range.
    None,
    /// It counts from a byte that each group has.
    ZeroPoint,
    /// It counts from 0, and each group adds a minimum, which is stored like its scale.
    Minimum,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum RowFactor {
    Multiplies,
    /// Multiplying by the reciprocal would round otherwise.
    Divides,
}

/// Where the parts of a block lie, in bytes. A block is `columns` columns of [`TILE_ROWS`] rows, and
/// starts with its codes. A tile is its blocks in order, of which the last may be padded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockLayout {
    pub columns: usize,
    /// `[groups, TILE_ROWS]`
    pub scales: usize,
    /// `[groups, TILE_ROWS]` zero points or minimums.
    pub offsets: usize,
    /// `[TILE_ROWS]` float16 multipliers of nested scales, and then those of any minimums.
    pub multipliers: usize,
    pub bytes: usize,
}

impl Codes {
    pub fn bits(self) -> usize {
        match self {
            Self::Integer { bits } => bits.into(),
            Self::E4m3 => 8,
            Self::E2m1 | Self::Iq4 => 4,
        }
    }

    /// How many of a code's low bits are in its first plane, and how many others in its second.
    /// Each is a power of two, so no code straddles a word.
    pub fn planes(self) -> [usize; 2] {
        let low = 1 << self.bits().ilog2();
        [low, self.bits() - low]
    }
}

impl Scale {
    pub fn bytes(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.bytes(),
            Self::E8m0 | Self::E4m3 | Self::Nested | Self::NestedNibble => 1,
        }
    }

    pub fn is_nested(self) -> bool {
        matches!(self, Self::Nested | Self::NestedNibble)
    }
}

impl Format {
    pub const MXFP4: Self = Self::grouped(Codes::E2m1, 32, Scale::E8m0, Offset::None);

    /// A format with groups, and nothing else.
    pub const fn grouped(codes: Codes, columns: usize, scale: Scale, offset: Offset) -> Self {
        let groups = Some(Groups { columns, scale, offset });
        Self { codes, groups, row_factor: None, is_permuted: false }
    }

    /// A format with one scale for each row.
    pub const fn per_row(codes: Codes) -> Self {
        Self { codes, groups: None, row_factor: Some(RowFactor::Multiplies), is_permuted: false }
    }

    pub fn offset(&self) -> Offset {
        self.groups.map_or(Offset::None, |groups| groups.offset)
    }

    pub fn is_nested(&self) -> bool {
        self.groups.is_some_and(|groups| groups.scale.is_nested())
    }

    pub fn layout(&self, depth: usize) -> BlockLayout {
        // A word of a one-bit plane holds a quarter of 128 columns.
        let needs_128 =
            self.codes.planes()[1] == 1 || self.groups.is_some_and(|groups| groups.columns == 128);
        let columns = match depth {
            _ if self.is_nested() && depth.is_multiple_of(256) => 256,
            _ if needs_128 || depth.is_multiple_of(128) => 128,
            _ => 64,
        };
        let (groups, scale_bytes) =
            self.groups.map_or((0, 0), |groups| (columns / groups.columns, groups.scale.bytes()));
        let has_minimum = self.offset() == Offset::Minimum;
        let offset_bytes = match self.groups {
            None | Some(Groups { offset: Offset::None, .. }) => 0,
            Some(Groups { scale: Scale::NestedNibble, .. }) => 0,
            Some(Groups { offset: Offset::ZeroPoint, .. }) => 1,
            Some(_) => scale_bytes,
        };
        let multiplier_bytes = if self.is_nested() { 2 + 2 * usize::from(has_minimum) } else { 0 };
        let scales = TILE_ROWS * columns * self.codes.bits() / 8;
        let offsets = scales + TILE_ROWS * groups * scale_bytes;
        let multipliers = offsets + TILE_ROWS * groups * offset_bytes;
        let bytes = multipliers + TILE_ROWS * multiplier_bytes;
        BlockLayout { columns, scales, offsets, multipliers, bytes }
    }

    /// The bytes of [`TILE_ROWS`] rows, without their factors.
    pub fn tile_bytes(&self, depth: usize) -> usize {
        let layout = self.layout(depth);
        depth.div_ceil(layout.columns) * layout.bytes
    }

    /// All that a matrix takes on its device.
    pub fn bytes(&self, rows: usize, depth: usize) -> u64 {
        let factors = if self.row_factor.is_some() { TILE_ROWS * size_of::<f32>() } else { 0 };
        let order = if self.is_permuted { depth * size_of::<i64>() } else { 0 };
        rows.div_ceil(TILE_ROWS) as u64 * (self.tile_bytes(depth) + factors) as u64 + order as u64
    }
}
