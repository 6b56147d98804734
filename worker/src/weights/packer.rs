//! Packs the rows that readers give into tiles, on several threads, and copies them to the device.

use std::ops::Range;

use crynux_protocol::description::TILE_ROWS;
use crynux_quant::{Reader, Row, Tiles, quantize};
use rayon::prelude::*;
use tch::{Kind, Tensor};

use super::matrix::Packed;
use super::target::{BLOCK_BYTES, Target};
use crate::error::{Error, Result};
use crate::sys::host_memory::bytes_mut;

/// Some rows of one tensor.
pub struct Source<'a> {
    pub reader: Reader<'a>,
    pub rows: Range<usize>,
}

impl Source<'_> {
    pub fn column_order(&self) -> Option<&[u32]> {
        match &self.reader {
            Reader::Floats(_) => None,
            Reader::Quantized(reader) => reader.column_order(),
        }
    }
}

/// Stacks each expert's sources, which make `halves` runs of equally many rows.
pub fn pack(target: &Target, tiles: Tiles, experts: &[&[Source]], halves: usize) -> Result<Packed> {
    for Source { reader, .. } in experts.iter().copied().flatten() {
        if let Reader::Quantized(reader) = reader
            && reader.format() != tiles.format
        {
            let (stored, planned) = (reader.format(), tiles.format);
            return Err(Error::fault(format!("a matrix is {stored:?}, and not {planned:?}")));
        }
    }
    let half_rows = experts[0].iter().map(|source| source.rows.len()).sum::<usize>() / halves;
    let (runs, count) = (experts.len() * halves, half_rows.div_ceil(TILE_ROWS));
    let bytes = target.empty(&[runs, count, tiles.tile_bytes()], Kind::Uint8)?;
    let mut factors = vec![1.0; runs * count * TILE_ROWS];
    let sources = experts.iter().flat_map(|sources| sources.chunks(sources.len() / halves));
    for (run, (sources, factors)) in sources.zip(factors.chunks_mut(count * TILE_ROWS)).enumerate()
    {
        pack_run(target, tiles, sources, &bytes.f_select(0, run as i64)?, factors)?;
    }

    let shape = [experts.len() as i64, halves as i64, -1];
    let factors = tiles
        .format
        .row_factor
        .map(|_| target.copy_of(&Tensor::from_slice(&factors).f_view(shape)?));
    let orders = experts.iter().filter_map(|sources| sources[0].column_order());
    let orders = Vec::from_iter(orders.flatten().map(|&input| i64::from(input)));
    let orders = || target.copy_of(&Tensor::from_slice(&orders).f_view([shape[0], -1])?);
    Ok(Packed {
        tiles,
        experts: experts.len(),
        halves,
        half_rows,
        bytes: bytes.f_unflatten(0, &shape[..2])?,
        factors: factors.transpose()?,
        column_order: tiles.format.is_permuted.then(orders).transpose()?,
    })
}

/// Fills `bytes`, which is `[tiles, tile_bytes]`, a block at a time.
fn pack_run(
    target: &Target,
    tiles: Tiles,
    sources: &[Source],
    bytes: &Tensor,
    factors: &mut [f32],
) -> Result<()> {
    let rows = sources.iter().flat_map(|it| it.rows.clone().map(move |row| (&it.reader, row)));
    let (rows, tile_bytes) = (Vec::from_iter(rows), tiles.tile_bytes());
    let block_tiles = (BLOCK_BYTES / tile_bytes).max(1);
    let blocks =
        rows.chunks(block_tiles * TILE_ROWS).zip(factors.chunks_mut(block_tiles * TILE_ROWS));
    for ((rows, factors), block) in blocks.zip(bytes.f_split(block_tiles as i64, 0)?) {
        target.write(block, Kind::Uint8, |staging| {
            let parts = bytes_mut(staging).par_chunks_mut(tile_bytes);
            let parts =
                parts.zip(rows.par_chunks(TILE_ROWS)).zip(factors.par_chunks_mut(TILE_ROWS));
            target.threads.install(|| {
                parts.for_each(|((tile, rows), factors)| pack_tile(tiles, rows, tile, factors));
            });
            Ok(())
        })?;
    }
    Ok(())
}

fn pack_tile(tiles: Tiles, rows: &[(&Reader, usize)], tile: &mut [u8], factors: &mut [f32]) {
    if rows.len() < TILE_ROWS {
        tile.fill(0);
    }
    let mut unpacked = vec![Row::new(tiles.format, tiles.depth); rows.len()];
    let (mut unread, mut values) = (&mut unpacked[..], Vec::new());
    for run in rows.chunk_by(|a, b| std::ptr::eq(a.0, b.0)) {
        let (reader, first_row) = run[0];
        let own;
        (own, unread) = unread.split_at_mut(run.len());
        match reader {
            Reader::Quantized(reader) => reader.read_many(first_row, own),
            Reader::Floats(reader) => {
                values.resize(own.len() * tiles.depth, 0.0);
                reader.read_many(first_row, tiles.depth, &mut values);
                values.chunks(tiles.depth).zip(own).for_each(|(values, row)| quantize(values, row));
            }
        }
    }
    for (index, row) in unpacked.iter().enumerate() {
        tiles.pack(row, index, tile);
        factors[index] = row.factor;
    }
}
