//! One way of storing a quantised matrix, and the format that keeps it without loss.

use crynux_protocol::description::{Codes, DType, Format, Offset, RowFactor, Scale};

use super::ADVICE;
use crate::models::fields::{Fields, MAX_INTERMEDIATE, Unsupported};

/// How many weights share a scale in MXFP4.
pub const MX_GROUP: usize = 32;
const NARROWEST_GROUP: usize = 16;
const WIDEST_GROUP: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scheme {
    pub container: Container,
    pub codes: Codes,
    /// How many rows and columns share a scale. `None` is each row, or else the whole matrix.
    pub block: Option<[usize; 2]>,
    /// The scales' type. `None` is the dtype of the model that was quantised.
    pub scale: Option<Scale>,
    pub has_zero_points: bool,
    /// Whether a tensor says which group each column is in.
    pub is_permuted: bool,
}

/// Which tensors a module has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    /// `weight` with a byte for each code, or for two of FP4, and its `weight_scale`.
    Bytes,
    /// compressed-tensors' `weight_packed` and `weight_scale`.
    Packed,
    /// gpt-oss's `_blocks`, with an axis for the groups, and `_scales`.
    Blocks,
    /// `qweight`, `qzeros`, `scales` and `g_idx`.
    Gptq { is_version_1: bool },
    /// `qweight`, `qzeros` and `scales`.
    Awq,
}

impl Scheme {
    /// A symmetric scheme whose scales have the model's dtype.
    pub(super) fn new(container: Container, codes: Codes, block: Option<[usize; 2]>) -> Self {
        Self { container, codes, block, scale: None, has_zero_points: false, is_permuted: false }
    }

    pub(super) fn fp8(block: Option<[usize; 2]>) -> Self {
        let scale = Some(Scale::Float(DType::Float32));
        Self { scale, ..Self::new(Container::Bytes, Codes::E4m3, block) }
    }

    pub(super) fn nvfp4(container: Container) -> Self {
        Self { scale: Some(Scale::E4m3), ..Self::new(container, Codes::E2m1, Some([1, 16])) }
    }

    pub(super) fn mxfp4(container: Container) -> Self {
        Self { scale: Some(Scale::E8m0), ..Self::new(container, Codes::E2m1, Some([1, MX_GROUP])) }
    }

    /// The format of a matrix with `depth` inputs, in a model of `dtype`.
    pub fn format(&self, depth: usize, dtype: DType) -> Format {
        let scale = self.scale.unwrap_or(Scale::Float(dtype));
        if scale == Scale::E4m3 {
            let row_factor = Some(match self.container {
                Container::Packed => RowFactor::Divides,
                _ => RowFactor::Multiplies,
            });
            return Format { row_factor, ..Format::grouped(self.codes, 16, scale, Offset::None) };
        }
        let shared = self.block.map_or(depth, |[_, columns]| columns.min(depth));
        let offset = match self.has_zero_points {
            true => Offset::ZeroPoint,
            false if shared == depth => return Format::per_row(self.codes),
            false => Offset::None,
        };
        let columns = (1 << shared.trailing_zeros()).clamp(NARROWEST_GROUP, WIDEST_GROUP);
        let is_permuted = self.is_permuted && shared < depth;
        Format { is_permuted, ..Format::grouped(self.codes, columns, scale, offset) }
    }
}

pub(super) fn integer_codes(
    settings: Fields,
    key: &str,
    default: i64,
) -> Result<Codes, Unsupported> {
    match settings.integer(key, default)? {
        bits @ (2..=6 | 8) => Ok(Codes::Integer { bits: bits as u8 }),
        _ => Err(settings.unsupported(key, format!("integers have 2 to 6 bits, or 8; {ADVICE}"))),
    }
}

/// The block of a group size, where -1 is a whole row.
pub(super) fn group(
    settings: Fields,
    key: &str,
    default: i64,
) -> Result<Option<[usize; 2]>, Unsupported> {
    match settings.integer(key, default)? {
        -1 => Ok(None),
        size => checked(settings, key, [1, size.try_into().unwrap_or(0)]).map(Some),
    }
}

/// A block that is given as its rows and columns.
pub(super) fn block(settings: Fields, key: &str) -> Result<Option<[usize; 2]>, Unsupported> {
    let check = |sizes: Vec<usize>| match sizes[..] {
        [rows, columns] if rows > 0 => checked(settings, key, [rows, columns]),
        _ => Err(settings.unsupported(key, "it must be a block's rows and columns")),
    };
    settings.list(key, "whole numbers")?.map(check).transpose()
}

fn checked(settings: Fields, key: &str, block: [usize; 2]) -> Result<[usize; 2], Unsupported> {
    if (1..=MAX_INTERMEDIATE).contains(&block[1]) && block[1].is_multiple_of(NARROWEST_GROUP) {
        return Ok(block);
    }
    let why = format!("a scale must cover a multiple of {NARROWEST_GROUP} columns; {ADVICE}");
    Err(settings.unsupported(key, why))
}
