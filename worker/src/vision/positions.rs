//! Learned positions, fitted to a picture's grid and added to its patches in place.
//!
//! Fractions are computed on the device, since a card rounds a range otherwise than the CPU.

use crynux_protocol::plan::Transformers;
use tch::{Kind, Tensor};

use super::Tower;
use super::layout::PatchLayout;
use crate::error::Result;

/// A patch takes the cell of the table in which it starts. Where it starts is rounded to the
/// model's dtype first, so that may be a neighbour's cell even when table and tile are one size.
pub fn add_nearest(
    hidden: &Tensor,
    table: &Tensor,
    side: usize,
    layout: &PatchLayout,
) -> Result<()> {
    let (patches, float) = (layout.grids[0][0] as i64, (Kind::Float, hidden.device()));
    let cell = 1.0 / side as f64;
    let borders = Tensor::f_arange_start_step(cell, 1.0, cell, float)?;
    let step = Tensor::f_full([1], patches, float)?.f_reciprocal()?;
    let starts = Tensor::f_arange(patches, float)?.f_mul(&step)?.f_to_kind(hidden.kind())?;
    let cells = starts.f_bucketize(&borders, false, true)?.f_clamp_max(side as i64 - 1)?;
    let rows = cells.f_unsqueeze(1)?.f_mul_scalar(side as i64)?.f_add(&cells)?.f_view([-1])?;
    let mut tiles = hidden.f_view([layout.grids.len() as i64, patches * patches, -1])?;
    let _ = tiles.f_add_(&table.f_index_select(0, &rows)?)?;
    Ok(())
}

/// The table is stretched over each picture, and a patch interpolates the four cells around it.
pub fn add_interpolated(
    tower: &Tower,
    hidden: &Tensor,
    table: &Tensor,
    side: usize,
    layout: &PatchLayout,
) -> Result<()> {
    let device = tower.device;
    let pictures = hidden.f_split_with_sizes(layout.lengths(), 0)?;
    for (&grid, mut patches) in layout.grids.iter().zip(pictures) {
        let along = |axis: usize| {
            let coordinates = device.upload(layout.coordinates(grid).map(|at| at[axis]))?;
            neighbours(tower.transformers, &coordinates, grid[axis], side)
        };
        let (rows, columns) = (along(0)?, along(1)?);
        let mut blend = Tensor::f_zeros(patches.size(), (Kind::Float, device.torch()))?;
        for (row, row_weight) in &rows {
            for (column, column_weight) in &columns {
                let cells =
                    table.f_index_select(0, &row.f_mul_scalar(side as i64)?.f_add(column)?)?;
                let weight = row_weight.f_mul(column_weight)?.f_unsqueeze(1)?;
                let _ = blend.f_add_(&cells.f_mul(&weight)?)?;
            }
        }
        let _ = patches.f_add_(&blend.f_to_kind(hidden.kind())?)?;
    }
    Ok(())
}

/// Along an axis of `patches` patches, the cells before and after each coordinate, and their
/// weights.
fn neighbours(
    transformers: Transformers,
    coordinates: &Tensor,
    patches: usize,
    side: usize,
) -> Result<[(Tensor, Tensor); 2]> {
    let (last, float) = (side as i64 - 1, (Kind::Float, coordinates.device()));
    let exact = match transformers {
        Transformers::V5_14 => {
            Tensor::f_linspace(0, last, patches as i64, float)?.f_index_select(0, coordinates)?
        }
        Transformers::V5_19 => {
            // A tensor, since a card would multiply by a number's reciprocal.
            let steps = Tensor::f_full([1], (patches as i64 - 1).max(1), float)?;
            coordinates.f_to_kind(Kind::Float)?.f_mul_scalar(last)?.f_div(&steps)?
        }
    };
    let before = exact.f_to_kind(Kind::Int64)?;
    let (after, past) = (before.f_add_scalar(1)?.f_clamp_max(last)?, exact.f_sub(&before)?);
    let short = past.f_rsub_scalar(1)?;
    let past = match transformers {
        Transformers::V5_14 => past,
        // Each weight is one less the distance, which rounds once more.
        Transformers::V5_19 => short.f_rsub_scalar(1)?,
    };
    Ok([(before, short), (after, past)])
}
