//! Where the parts of a quantised matrix lie in safetensors files.
//!
//! A weight is `(code - zero point) × scale`, and a block of the matrix shares the last two.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Location;
use crate::description::{Format, Scale};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuantizedTensor {
    /// The module's name, for messages.
    pub name: String,
    pub format: Format,
    /// Its rows in the stored matrix, which has more if it is fused.
    pub rows: Range<usize>,
    /// With 2 it has every other one of those.
    pub row_step: usize,
    pub codes: Integers,
    /// How many rows and columns share a scale. The last blocks may be smaller.
    pub block: [usize; 2],
    pub scales: Scales,
    /// One for each block. If the format has none, all must be the middle of the codes' range.
    pub zero_points: Option<Integers>,
    /// NVFP4's one scale of all the scales.
    pub global_scale: Option<Location>,
    /// Each column's group as an `i32`, unless the groups are in order.
    pub group_indices: Option<Start>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// An index into [`super::Checkpoint::files`].
    pub file: usize,
    /// Bytes from the start of the file.
    pub offset: u64,
}

/// A matrix of integers that have as many bits as the format's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Integers {
    pub start: Start,
    pub packing: Packing,
    /// The bytes between neighbours along the stored tensor's first axis.
    pub stride: usize,
}

/// Integers are packed from the low bits up, and may straddle two 32-bit words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Packing {
    /// `[rows, columns]`, with a signed byte for each, however few its bits.
    Signed,
    /// `[rows, packed columns]`
    Columns,
    /// `[packed columns, rows]`: GPTQ's codes.
    ColumnsTransposed,
    /// `[columns, rows]`, with a byte for each.
    BytesTransposed,
    /// `[packed rows, columns]`: compressed-tensors' zero points.
    Rows,
    /// `[columns, packed rows]`: GPTQ's zero points, of which version 1 stores one less.
    RowsTransposed { is_one_less: bool },
    /// `[columns, packed rows]`, where a word holds rows 0, 2, 4, 6, 1, 3, 5 and 7.
    Awq,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scales {
    pub start: Start,
    /// It is never nested.
    pub dtype: Scale,
    /// The elements between neighbouring blocks, down the matrix and across it.
    pub strides: [usize; 2],
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum GroupError {
    #[error("puts column {column} in group {group}, but there are {groups} groups")]
    OutOfRange { column: usize, group: i32, groups: usize },
    #[error("puts more than {size} columns in group {group}")]
    Uneven { group: usize, size: usize },
}

/// The columns, sorted stably by the groups that the bytes of a `g_idx` tensor give them. Every
/// group but the last must have `group_size` columns.
pub fn column_order(indices: &[u8], group_size: usize) -> Result<Vec<u32>, GroupError> {
    let indices = indices.as_chunks().0;
    let mut order = vec![0; indices.len()];
    let mut filled = vec![0; indices.len().div_ceil(group_size)];
    let groups = filled.len();
    for (column, group) in indices.iter().copied().map(i32::from_le_bytes).enumerate() {
        let known = usize::try_from(group).ok().filter(|&group| group < groups);
        let group = known.ok_or(GroupError::OutOfRange { column, group, groups })?;
        let size = group_size.min(indices.len() - group * group_size);
        if filled[group] == size {
            return Err(GroupError::Uneven { group, size });
        }
        order[group * group_size + filled[group]] = column as u32;
        filled[group] += 1;
    }
    Ok(order)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(indices: &[i32]) -> Result<Vec<u32>, GroupError> {
        column_order(&Vec::from_iter(indices.iter().flat_map(|index| index.to_le_bytes())), 2)
    }

    #[test]
    fn columns_are_sorted_stably_into_full_groups() {
        assert_eq!(order(&[1, 2, 0, 1, 0]), Ok(vec![2, 4, 0, 3, 1]));
        for group in [-1, 2] {
            assert_eq!(
                order(&[0, group, 1]),
                Err(GroupError::OutOfRange { column: 1, group, groups: 2 })
            );
        }
        assert_eq!(order(&[0, 0, 0, 1]), Err(GroupError::Uneven { group: 0, size: 2 }));
        assert_eq!(order(&[1, 0, 1]), Err(GroupError::Uneven { group: 1, size: 1 }));
    }
}
