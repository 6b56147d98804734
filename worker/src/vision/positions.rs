//! Learned positions, fitted to a picture's grid and added to its patches in place.
//!
//! Fractions are computed on the device, since a card rounds a range otherwise than the CPU.

use tch::{Kind, Tensor};

use super::layout::PatchLayout;
use crate::device::Device;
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
    device: Device,
    hidden: &Tensor,
    table: &Tensor,
    side: usize,
    layout: &PatchLayout,
) -> Result<()> {
    let pictures = hidden.f_split_with_sizes(layout.lengths(), 0)?;
    for (&grid, mut patches) in layout.grids.iter().zip(pictures) {
        let along = |axis: usize| {
            let coordinates = device.upload(layout.coordinates(grid).map(|at| at[axis]))?;
            neighbours(&coordinates, grid[axis], side)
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
fn neighbours(coordinates: &Tensor, patches: usize, side: usize) -> Result<[(Tensor, Tensor); 2]> {
    let (last, float) = (side as i64 - 1, (Kind::Float, coordinates.device()));
    let exact =
        Tensor::f_linspace(0, last, patches as i64, float)?.f_index_select(0, coordinates)?;
    let before = exact.f_to_kind(Kind::Int64)?;
    let (after, past) = (before.f_add_scalar(1)?.f_clamp_max(last)?, exact.f_sub(&before)?);
    Ok([(before, past.f_rsub_scalar(1)?), (after, past)])
}
