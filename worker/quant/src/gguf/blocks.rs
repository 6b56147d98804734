//! The layouts of ggml's blocks.
//!
//! They all store codes as planes of bits. A plane is cut into stripes of bytes, and a stripe holds
//! one run of neighbouring codes in its bytes' lowest bits, the next run in the bits above those,
//! and so on.

use crynux_protocol::weights::gguf::BlockType;
use half::f16;

use crate::minifloat::from_e8m0;
use crate::row::Row;

/// Fills `row` from its blocks, of a quantised type.
pub fn decode(block_type: BlockType, bytes: &[u8], row: &mut Row) {
    use BlockType::*;
    // Each arm is compiled with its block's sizes as constants.
    match block_type {
        F32 | F16 | BF16 => unreachable!("floats have no blocks"),
        Q8_0 => each_block(Q8_0, bytes, row, |bytes, codes, row, index| {
            row.scales[index] = half_at(bytes, 0).to_f32();
            codes.iter_mut().zip(&bytes[2..]).for_each(|(code, byte)| *code = byte ^ 0x80);
        }),
        Q4_0 | IQ4_NL => each_block(Q4_0, bytes, row, small_block::<false, false>),
        Q4_1 => each_block(Q4_1, bytes, row, small_block::<true, false>),
        Q5_0 => each_block(Q5_0, bytes, row, small_block::<false, true>),
        Q5_1 => each_block(Q5_1, bytes, row, small_block::<true, true>),
        Q2_K => each_block(Q2_K, bytes, row, q2_k),
        Q3_K => each_block(Q3_K, bytes, row, q3_k),
        Q4_K => each_block(Q4_K, bytes, row, q4_k_or_q5_k::<false>),
        Q5_K => each_block(Q5_K, bytes, row, q4_k_or_q5_k::<true>),
        Q6_K => each_block(Q6_K, bytes, row, q6_k),
        IQ4_XS => each_block(IQ4_XS, bytes, row, iq4_xs),
        MXFP4 => each_block(MXFP4, bytes, row, |bytes, codes, row, index| {
            row.scales[index] = from_e8m0(bytes[0]);
            add_plane::<4, 16>(&bytes[1..], 0, codes);
        }),
    }
}

/// `read` takes a block's bytes, its codes as zeros, the rest of the row, and the block's index.
#[inline(always)]
fn each_block(
    block_type: BlockType,
    bytes: &[u8],
    row: &mut Row,
    read: impl Fn(&[u8], &mut [u8], &mut Row, usize),
) {
    let columns = block_type.columns();
    for (index, bytes) in bytes.chunks_exact(block_type.bytes()).enumerate() {
        let codes = &mut [0; 256][..columns];
        read(bytes, codes, row, index);
        row.codes[index * columns..][..columns].copy_from_slice(codes);
    }
}

/// Adds a plane of `BITS` bits to `codes`, as their bits from `shift` up.
#[inline(always)]
fn add_plane<const BITS: usize, const STRIPE: usize>(plane: &[u8], shift: u8, codes: &mut [u8]) {
    let stripes = codes.chunks_exact_mut(STRIPE * 8 / BITS).zip(plane.as_chunks::<STRIPE>().0);
    for (codes, stripe) in stripes {
        for (run, codes) in codes.as_chunks_mut::<STRIPE>().0.iter_mut().enumerate() {
            for (code, byte) in codes.iter_mut().zip(stripe) {
                *code |= (byte >> (run * BITS) & ((1 << BITS) - 1)) << shift;
            }
        }
    }
}

#[inline(always)]
fn half_at(bytes: &[u8], offset: usize) -> f16 {
    f16::from_le_bytes([bytes[offset], bytes[offset + 1]])
}

/// Writes block `index`'s part of `all`, less `zero`.
#[inline(always)]
fn widen<const GROUPS: usize>(integers: [u8; GROUPS], zero: f32, all: &mut [f32], index: usize) {
    all[index * GROUPS..][..GROUPS].copy_from_slice(&integers.map(|it| f32::from(it) - zero));
}

/// A scale, perhaps a minimum, perhaps the codes' fifth bits, and their low four.
#[inline(always)]
fn small_block<const HAS_MINIMUM: bool, const HAS_FIFTH_BIT: bool>(
    bytes: &[u8],
    codes: &mut [u8],
    row: &mut Row,
    index: usize,
) {
    let (head, low_bits) = bytes.split_at(bytes.len() - 16);
    row.scales[index] = half_at(head, 0).to_f32();
    if HAS_MINIMUM {
        row.offsets[index] = half_at(head, 2).to_f32();
    }
    if HAS_FIFTH_BIT {
        add_plane::<1, 1>(&head[head.len() - 4..], 4, codes);
    }
    add_plane::<4, 16>(low_bits, 0, codes);
}

/// Sixteen bytes that each hold a scale and a minimum, the codes, and two multipliers. Here and in
/// the other K types, a minimum is subtracted.
#[inline(always)]
fn q2_k(bytes: &[u8], codes: &mut [u8], row: &mut Row, index: usize) {
    widen::<16>(std::array::from_fn(|group| bytes[group] & 15), 0.0, &mut row.scales, index);
    widen::<16>(std::array::from_fn(|group| bytes[group] >> 4), 0.0, &mut row.offsets, index);
    add_plane::<2, 32>(&bytes[16..80], 0, codes);
    row.multipliers[index] = [half_at(bytes, 80), -half_at(bytes, 82)];
}

/// The codes' third bits, their low two, two planes of 6-bit scales, and a multiplier.
#[inline(always)]
fn q3_k(bytes: &[u8], codes: &mut [u8], row: &mut Row, index: usize) {
    add_plane::<1, 32>(&bytes[..32], 2, codes);
    add_plane::<2, 32>(&bytes[32..96], 0, codes);
    let mut scales = [0; 16];
    add_plane::<4, 8>(&bytes[96..104], 0, &mut scales);
    add_plane::<2, 4>(&bytes[104..108], 4, &mut scales);
    widen(scales, 32.0, &mut row.scales, index);
    row.multipliers[index] = [half_at(bytes, 108), f16::ZERO];
}

/// Two multipliers, 6-bit scales and minimums, perhaps the codes' fifth bits, and their low four.
#[inline(always)]
fn q4_k_or_q5_k<const HAS_FIFTH_BIT: bool>(
    bytes: &[u8],
    codes: &mut [u8],
    row: &mut Row,
    index: usize,
) {
    row.multipliers[index] = [half_at(bytes, 0), -half_at(bytes, 2)];
    // The first four numbers have a byte each. Its spare bits are the high ones of the other four,
    // whose low bits are a nibble of the last four bytes.
    let numbers = |first: usize, nibble: u8| -> [u8; 8] {
        std::array::from_fn(|group| match (group, bytes[first + group % 4]) {
            (..4, own) => own & 63,
            (_, shared) => (shared >> 6) << 4 | bytes[12 + group % 4] >> (4 * nibble) & 15,
        })
    };
    widen(numbers(4, 0), 0.0, &mut row.scales, index);
    widen(numbers(8, 1), 0.0, &mut row.offsets, index);
    if HAS_FIFTH_BIT {
        add_plane::<1, 32>(&bytes[16..48], 4, codes);
    }
    add_plane::<4, 32>(&bytes[bytes.len() - 128..], 0, codes);
}

/// The codes' low four bits, their high two, signed scales, and a multiplier.
#[inline(always)]
fn q6_k(bytes: &[u8], codes: &mut [u8], row: &mut Row, index: usize) {
    add_plane::<4, 64>(&bytes[..128], 0, codes);
    add_plane::<2, 32>(&bytes[128..192], 4, codes);
    let scales: [u8; 16] = std::array::from_fn(|group| bytes[192 + group] ^ 0x80);
    widen(scales, 128.0, &mut row.scales, index);
    row.multipliers[index] = [half_at(bytes, 208), f16::ZERO];
}

/// A multiplier, two planes of 6-bit scales, and the codes.
#[inline(always)]
fn iq4_xs(bytes: &[u8], codes: &mut [u8], row: &mut Row, index: usize) {
    row.multipliers[index] = [half_at(bytes, 0), f16::ZERO];
    let mut scales = [0; 8];
    add_plane::<2, 1>(&bytes[2..4], 4, &mut scales);
    add_plane::<4, 1>(&bytes[4..8], 0, &mut scales);
    widen(scales, 32.0, &mut row.scales, index);
    add_plane::<4, 16>(&bytes[8..], 0, codes);
}
