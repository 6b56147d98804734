//! The packed layout, which the CPU's kernels and the cards' both read.
//!
//! [`BlockLayout`] places a block's parts. Its codes are cut into planes of bits, the low bits'
//! first, and a plane is 32-bit words in the order `[word, half of the tile, lane, 8 rows]`.
//!
//! Four lanes share a row, as they do in a tensor core, and each takes four pairs of columns from
//! every chunk of 32 ([`column_of`]). A lane's pairs fill its words from the low bits up, with a
//! pair's first code in the low 16 bits and its second in the high. So one shift and one mask give
//! two 16-bit operands: for a tensor core, or for eight rows at once in AVX2.

use crynux_protocol::description::{
    BlockLayout, CHUNK_COLUMNS, DType, Format, Groups, Offset, Scale, TILE_ROWS,
};
use half::{bf16, f16};

use crate::minifloat::{from_e4m3, from_e8m0, to_e4m3, to_e8m0};
use crate::row::Row;

const LANES: usize = 4;
const PAIRS_PER_CHUNK: usize = 4;
/// The bytes of one word of every lane and row.
const WORD_STRIDE: usize = LANES * TILE_ROWS * size_of::<u32>();

/// The first column of a lane's pair in a block. A lane's eight columns of a chunk are neighbours,
/// except in groups of 16: a tensor-core step takes two pairs of each lane, and needs one scale.
#[inline(always)]
pub const fn column_of(has_groups_of_16: bool, lane: usize, pair: usize) -> usize {
    let (chunk, pair) = (pair / PAIRS_PER_CHUNK, pair % PAIRS_PER_CHUNK);
    chunk * CHUNK_COLUMNS
        + if has_groups_of_16 {
            pair / 2 * 16 + lane * 4 + pair % 2 * 2
        } else {
            lane * 8 + pair * 2
        }
}

/// Packs and unpacks the tiles of one format and depth.
#[derive(Clone, Copy)]
pub struct Tiles {
    pub format: Format,
    pub depth: usize,
    pub layout: BlockLayout,
}

impl Tiles {
    pub fn new(format: Format, depth: usize) -> Self {
        Self { format, depth, layout: format.layout(depth) }
    }

    pub fn tile_bytes(&self) -> usize {
        self.format.tile_bytes(self.depth)
    }

    pub fn has_groups_of_16(&self) -> bool {
        self.format.groups.is_some_and(|groups| groups.columns == 16)
    }

    /// Writes all of row `index` of `tile` but its factor, which is kept apart.
    pub fn pack(&self, row: &Row, index: usize, tile: &mut [u8]) {
        let (layout, [low, high]) = (self.layout, self.format.codes.planes());
        let mut codes = [0; 256];
        for (number, block) in tile.chunks_mut(layout.bytes).enumerate() {
            let own = &row.codes[number * layout.columns..];
            let count = own.len().min(layout.columns);
            codes[..count].copy_from_slice(&own[..count]);
            codes[count..layout.columns].fill(0);
            let (first, second) = block[..layout.scales].split_at_mut(self.plane_bytes(low));
            self.pack_plane(&codes, low, 0, index, first);
            self.pack_plane(&codes, high, low, index, second);
            self.pack_scales(row, number, index, block);
        }
    }

    /// The reverse of [`Self::pack`].
    pub fn unpack(&self, tile: &[u8], index: usize, row: &mut Row) {
        let (layout, [low, high]) = (self.layout, self.format.codes.planes());
        for (number, block) in tile.chunks(layout.bytes).enumerate() {
            let mut codes = [0; 256];
            let (first, second) = block[..layout.scales].split_at(self.plane_bytes(low));
            for (plane, bits, shift) in [(first, low, 0), (second, high, low)] {
                for (number, words) in plane.chunks(WORD_STRIDE).enumerate() {
                    for lane in 0..LANES {
                        let word = u32::from_le_bytes(bytes_at(words, word_offset(lane, index)));
                        for pair in 0..16 / bits {
                            let column =
                                column_of(self.has_groups_of_16(), lane, number * 16 / bits + pair);
                            let code = |at: usize| (word >> at & ((1 << bits) - 1)) as u8;
                            codes[column] |= code(pair * bits) << shift;
                            codes[column + 1] |= code(16 + pair * bits) << shift;
                        }
                    }
                }
            }
            let own = &mut row.codes[number * layout.columns..];
            let count = own.len().min(layout.columns);
            own[..count].copy_from_slice(&codes[..count]);
            self.unpack_scales(block, number, index, row);
        }
    }

    fn plane_bytes(&self, bits: usize) -> usize {
        TILE_ROWS * self.layout.columns * bits / 8
    }

    fn pack_plane(
        &self,
        codes: &[u8; 256],
        bits: usize,
        shift: usize,
        row: usize,
        plane: &mut [u8],
    ) {
        match (bits, self.has_groups_of_16()) {
            (0, _) => {}
            (1, false) => pack_plane::<1, false>(codes, shift, row, plane),
            (2, false) => pack_plane::<2, false>(codes, shift, row, plane),
            (4, false) => pack_plane::<4, false>(codes, shift, row, plane),
            (_, false) => pack_plane::<8, false>(codes, shift, row, plane),
            (1, true) => pack_plane::<1, true>(codes, shift, row, plane),
            (2, true) => pack_plane::<2, true>(codes, shift, row, plane),
            (4, true) => pack_plane::<4, true>(codes, shift, row, plane),
            (_, true) => pack_plane::<8, true>(codes, shift, row, plane),
        }
    }

    fn pack_scales(&self, row: &Row, number: usize, index: usize, block: &mut [u8]) {
        let Some(Groups { columns, scale: kind, offset }) = self.format.groups else { return };
        let (layout, count) = (self.layout, self.layout.columns / columns);
        for group in 0..count {
            let of_group = |all: &[f32]| all.get(number * count + group).copied().unwrap_or(0.0);
            let (scale, other, slot) =
                (of_group(&row.scales), of_group(&row.offsets), group * TILE_ROWS + index);
            match (kind, offset) {
                (Scale::NestedNibble, _) => {
                    block[layout.scales + slot] = scale as u8 | (other as u8) << 4;
                    continue;
                }
                (_, Offset::None) => {}
                (_, Offset::ZeroPoint) => block[layout.offsets + slot] = other as u8,
                (_, Offset::Minimum) => store(kind, other, &mut block[layout.offsets..], slot),
            }
            store(kind, scale, &mut block[layout.scales..], slot);
        }
        let multipliers = block[layout.multipliers..].chunks_mut(2 * TILE_ROWS);
        for (all, own) in multipliers.zip(row.multipliers.get(number).into_iter().flatten()) {
            all[2 * index..][..2].copy_from_slice(&own.to_le_bytes());
        }
    }

    fn unpack_scales(&self, block: &[u8], number: usize, index: usize, row: &mut Row) {
        let Some(Groups { columns, scale: kind, offset }) = self.format.groups else { return };
        let (layout, count) = (self.layout, self.layout.columns / columns);
        for group in number * count..row.scales.len().min((number + 1) * count) {
            let slot = group % count * TILE_ROWS + index;
            row.scales[group] = load(kind, &block[layout.scales..], slot);
            row.offsets.get_mut(group).into_iter().for_each(|own| {
                *own = match (kind, offset) {
                    (Scale::NestedNibble, _) => (block[layout.scales + slot] >> 4).into(),
                    (_, Offset::Minimum) => load(kind, &block[layout.offsets..], slot),
                    _ => block[layout.offsets + slot].into(),
                };
            });
        }
        let multipliers = block[layout.multipliers..].chunks(2 * TILE_ROWS);
        for (all, own) in multipliers.zip(row.multipliers.get_mut(number).into_iter().flatten()) {
            *own = f16::from_le_bytes(bytes_at(all, 2 * index));
        }
    }
}

#[inline(always)]
fn word_offset(lane: usize, row: usize) -> usize {
    (row / 8 * LANES * 8 + lane * 8 + row % 8) * size_of::<u32>()
}

#[inline(always)]
fn pack_plane<const BITS: usize, const GROUPS_OF_16: bool>(
    codes: &[u8; 256],
    shift: usize,
    row: usize,
    plane: &mut [u8],
) {
    let mask = ((1 << BITS) - 1) * 0x1_0001;
    for (number, words) in (0..2 * BITS).zip(plane.as_chunks_mut::<WORD_STRIDE>().0) {
        for lane in 0..LANES {
            let mut word = 0;
            for pair in 0..16 / BITS {
                let column = column_of(GROUPS_OF_16, lane, number * 16 / BITS + pair);
                let both = u32::from(codes[column]) | u32::from(codes[column + 1]) << 16;
                word |= (both >> shift & mask) << (pair * BITS);
            }
            words[word_offset(lane, row % TILE_ROWS)..][..4].copy_from_slice(&word.to_le_bytes());
        }
    }
}

fn bytes_at<const COUNT: usize>(bytes: &[u8], offset: usize) -> [u8; COUNT] {
    std::array::from_fn(|index| bytes[offset + index])
}

fn store(kind: Scale, value: f32, all: &mut [u8], slot: usize) {
    let own = &mut all[slot * kind.bytes()..][..kind.bytes()];
    match kind {
        Scale::Float(DType::Float32) => own.copy_from_slice(&value.to_le_bytes()),
        Scale::Float(DType::Float16) => own.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        Scale::Float(DType::BFloat16) => own.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
        Scale::E8m0 => own[0] = to_e8m0(value),
        Scale::E4m3 => own[0] = to_e4m3(value),
        Scale::Nested | Scale::NestedNibble => own[0] = value as i8 as u8,
    }
}

#[inline]
pub(crate) fn load(kind: Scale, all: &[u8], slot: usize) -> f32 {
    match kind {
        Scale::Float(DType::Float32) => f32::from_le_bytes(bytes_at(all, 4 * slot)),
        Scale::Float(DType::Float16) => f16::from_le_bytes(bytes_at(all, 2 * slot)).to_f32(),
        Scale::Float(DType::BFloat16) => bf16::from_le_bytes(bytes_at(all, 2 * slot)).to_f32(),
        Scale::E8m0 => from_e8m0(all[slot]),
        Scale::E4m3 => from_e4m3(all[slot]),
        Scale::Nested => (all[slot] as i8).into(),
        Scale::NestedNibble => (all[slot] & 15).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::{SAMPLE_FORMATS, fill};

    #[test]
    fn packing_loses_nothing() {
        for format in SAMPLE_FORMATS {
            for depth in [32, 96, 384, 512, 576] {
                let (tiles, empty) = (Tiles::new(format, depth), Row::new(format, depth));
                let mut tile = vec![0xaa; tiles.tile_bytes()];
                let mut rows = vec![empty.clone(); TILE_ROWS];
                for (index, row) in rows.iter_mut().enumerate() {
                    fill(row, index as u64);
                    tiles.pack(row, index, &mut tile);
                }
                for (index, row) in rows.iter().enumerate() {
                    let mut unpacked = Row { factor: row.factor, ..empty.clone() };
                    tiles.unpack(&tile, index, &mut unpacked);
                    assert!(unpacked == *row, "{format:?} at a depth of {depth}");
                }
            }
        }
    }
}
