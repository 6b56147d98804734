//! A weight matrix in any format: its bytes, and its row slices.

use std::ops::Range;

use crynux_protocol::description::TILE_ROWS;
use crynux_quant::Tiles;
use tch::Tensor;

use crate::error::{Error, Result};

/// `[outputs, inputs]`, or one such for each expert. Matrices that share an input are stacked, and
/// those of one format make one segment.
pub struct Matrix {
    /// From the first rows to the last. There is at least one.
    pub segments: Vec<Segment>,
}

pub enum Segment {
    /// `[rows, depth]` or `[experts, rows, depth]`, in the model's dtype.
    Dense(Tensor),
    Packed(Packed),
}

pub struct Packed {
    pub tiles: Tiles,
    /// 1 for a matrix that belongs to no expert.
    pub experts: usize,
    /// 2 if it is a gate above its `up`. Each half then starts on a tile.
    pub halves: usize,
    /// The rows of a half. Its last tile is padded with zeros.
    pub half_rows: usize,
    /// `[experts, halves, tiles, tile_bytes]`, without the experts in host memory.
    pub bytes: Tensor,
    /// `[experts, halves, tiles × TILE_ROWS]` in float32, if the format has row factors.
    pub factors: Option<Tensor>,
    /// `[experts, depth]` in int64: the input that each column multiplies, if it is permuted.
    pub column_order: Option<Tensor>,
}

impl From<Tensor> for Matrix {
    fn from(dense: Tensor) -> Self {
        Self { segments: vec![Segment::Dense(dense)] }
    }
}

impl Matrix {
    /// Of one expert, if it has experts.
    pub fn rows(&self) -> usize {
        self.segments.iter().map(Segment::rows).sum()
    }

    pub fn depth(&self) -> usize {
        match &self.segments[0] {
            Segment::Dense(dense) => size_from_end(dense, 1),
            Segment::Packed(packed) => packed.tiles.depth,
        }
    }

    /// Each segment, with its first row.
    pub fn placed_segments(&self) -> impl Iterator<Item = (usize, &Segment)> {
        self.segments.iter().scan(0, |next, segment| {
            Some((std::mem::replace(next, *next + segment.rows()), segment))
        })
    }

    /// A view of some rows of a matrix that is not stacked. Packed rows must start on a tile.
    pub fn slice(&self, rows: &Range<usize>) -> Result<Self> {
        let narrow = |all: &Tensor, dimension, range: Range<usize>| {
            all.f_narrow(dimension, range.start as i64, range.len() as i64)
        };
        let segment = match &self.segments[..] {
            [Segment::Dense(dense)] => Segment::Dense(narrow(dense, 0, rows.clone())?),
            [Segment::Packed(packed)] if rows.start.is_multiple_of(TILE_ROWS) => {
                let Range { start, end } = rows.start / TILE_ROWS..rows.end.div_ceil(TILE_ROWS);
                let factors = |all| narrow(all, 2, start * TILE_ROWS..end * TILE_ROWS);
                Segment::Packed(Packed {
                    half_rows: rows.len(),
                    bytes: narrow(&packed.bytes, 2, start..end)?,
                    factors: packed.factors.as_ref().map(factors).transpose()?,
                    column_order: packed.column_order.as_ref().map(Tensor::shallow_clone),
                    ..*packed
                })
            }
            _ => {
                let cause = format!("a quantised matrix cannot be split at row {}", rows.start);
                return Err(Error::configuration(cause + "; use fewer ranks"));
            }
        };
        Ok(Self { segments: vec![segment] })
    }
}

impl Segment {
    /// Without any row factors and column orders.
    pub fn weights(&self) -> &Tensor {
        match self {
            Self::Dense(dense) => dense,
            Self::Packed(packed) => &packed.bytes,
        }
    }

    pub fn rows(&self) -> usize {
        match self {
            Self::Dense(dense) => size_from_end(dense, 2),
            Self::Packed(packed) => packed.halves * packed.half_rows,
        }
    }
}

impl Packed {
    pub fn tiles_per_half(&self) -> usize {
        self.half_rows.div_ceil(TILE_ROWS)
    }
}

fn size_from_end(tensor: &Tensor, place: usize) -> usize {
    let sizes = tensor.size();
    sizes[sizes.len() - place] as usize
}
