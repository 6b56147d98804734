//! A packed matrix as a dense one.

use crynux_protocol::description::TILE_ROWS;
use crynux_quant::Row;
use tch::{Kind, Tensor};

use crate::sys::host_memory::{bytes, f32_values, i64_values};
use crate::weights::{Matrix, Packed, Segment};

impl Matrix {
    /// All of it, or one row.
    pub(super) fn dequantized(
        &self,
        kind: Kind,
        only: Option<usize>,
    ) -> Result<Tensor, tch::TchError> {
        let parts = self.segments.iter().map(|segment| match (segment, only) {
            (Segment::Dense(dense), Some(row)) => dense.f_select(0, row as i64),
            (Segment::Dense(dense), None) => {
                dense.f_view([-1, segment.rows().max(1) as i64, self.depth() as i64])
            }
            (Segment::Packed(packed), _) => values(packed, only)?.f_to_kind(kind),
        });
        let mut parts = parts.collect::<Result<Vec<_>, _>>()?;
        Ok(if parts.len() == 1 { parts.remove(0) } else { Tensor::f_cat(&parts, 1)? })
    }
}

fn values(packed: &Packed, only: Option<usize>) -> Result<Tensor, tch::TchError> {
    let (tiles, depth) = (packed.tiles, packed.tiles.depth);
    let order = packed.column_order.as_ref().map(|order| Vec::from_iter(i64_values(order)));
    let (mut row, mut stored, mut all) = (Row::new(tiles.format, depth), vec![0.0; depth], vec![]);
    for run in 0..packed.experts * packed.halves {
        for index in only.map_or(0..packed.half_rows, |row| row..row + 1) {
            let place = run * packed.tiles_per_half() * TILE_ROWS + index;
            let tile = &bytes(&packed.bytes)[place / TILE_ROWS * tiles.tile_bytes()..];
            tiles.unpack(&tile[..tiles.tile_bytes()], place % TILE_ROWS, &mut row);
            row.factor = packed.factors.as_ref().map_or(1.0, |all| f32_values(all)[place]);
            row.dequantize(&mut stored);
            let start = all.len();
            all.extend_from_slice(&stored);
            for (&input, &value) in
                order.iter().flat_map(|it| &it[run / packed.halves * depth..]).zip(&stored)
            {
                all[start + input as usize] = value;
            }
        }
    }
    Tensor::from_slice(&all).f_view([packed.experts as i64, -1, depth as i64])
}
