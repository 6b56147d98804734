//! Unpacks codes and zero points.

use std::ops::Range;

use crynux_protocol::weights::quantized::{Integers, Packing};

use crate::row::Row;
use crate::strided::transposed;

type Word = [u8; 4];
const WORD_BITS: usize = 32;

pub struct IntegerMatrix<'a> {
    /// From the first integer on.
    bytes: &'a [u8],
    packing: Packing,
    stride: usize,
    bits: usize,
}

impl<'a> IntegerMatrix<'a> {
    pub fn new(Integers { packing, stride, .. }: Integers, bits: usize, bytes: &'a [u8]) -> Self {
        Self { bytes, packing, stride, bits }
    }

    /// It counts from the bottom of the codes' range.
    #[inline]
    pub fn zero_point(&self, row: usize, column: usize) -> u8 {
        let word =
            |line: usize, index: usize| u32::from_le_bytes(self.line(line).as_chunks().0[index]);
        match self.packing {
            Packing::Signed => self.line(row)[column].wrapping_add(self.middle()),
            Packing::Columns | Packing::ColumnsTransposed | Packing::BytesTransposed => {
                unreachable!("only codes are packed like this")
            }
            Packing::Rows => self.extract(row, WORD_BITS, |index| word(index, column)),
            Packing::Awq => self.extract(awq_place(row), WORD_BITS, |index| word(column, index)),
            // GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next.
            Packing::RowsTransposed { is_one_less: true } if self.bits.is_power_of_two() => {
                let ones = u32::MAX / u32::from(self.mask());
                self.extract(row, WORD_BITS, |index| word(column, index).wrapping_add(ones))
            }
            Packing::RowsTransposed { is_one_less } => {
                let stored = self.extract(row, WORD_BITS, |index| word(column, index));
                (stored + u8::from(is_one_less)) & self.mask()
            }
        }
    }

    /// Fills the codes of neighbouring rows.
    pub fn read_codes(&self, first_row: usize, rows: &mut [Row]) {
        let (depth, end) = (rows[0].codes.len(), first_row + rows.len());
        let numbered = (first_row..).zip(rows.iter_mut().map(|row| &mut row.codes));
        match self.packing {
            Packing::Columns => {
                numbered.for_each(|(row, codes)| self.unpack(self.line(row), codes))
            }
            Packing::Signed => numbered.for_each(|(row, codes)| {
                let (both, middle) = (codes.iter_mut().zip(self.line(row)), self.middle());
                both.for_each(|(code, byte)| *code = byte.wrapping_add(middle));
            }),
            Packing::ColumnsTransposed => {
                let lines = (depth * self.bits).div_ceil(WORD_BITS);
                for (words, (_, codes)) in
                    self.transposed(first_row..end, lines).chunks(lines).zip(numbered)
                {
                    self.unpack(words.as_flattened(), codes);
                }
            }
            Packing::BytesTransposed => {
                let all = transposed::<1>(self.bytes, self.stride, first_row..end, 1, depth);
                for (bytes, (_, codes)) in all.chunks(depth).zip(numbered) {
                    codes.copy_from_slice(bytes.as_flattened());
                }
            }
            Packing::Awq => {
                let all = self.transposed(first_row / 8..end.div_ceil(8), depth);
                for (row, codes) in numbered {
                    let words = &all[(row / 8 - first_row / 8) * depth..];
                    let shift = awq_place(row % 8) * 4;
                    for (code, &word) in codes.iter_mut().zip(words) {
                        *code = (u32::from_le_bytes(word) >> shift) as u8 & 15;
                    }
                }
            }
            Packing::Rows | Packing::RowsTransposed { .. } => {
                unreachable!("only zero points are packed like this")
            }
        }
    }

    /// Whether the integers have no more bits than they should. Packed ones cannot.
    pub fn fit(&self, rows: &Range<usize>, columns: usize) -> bool {
        let fits = |byte: &u8| byte.wrapping_add(self.middle()) <= self.mask();
        self.packing != Packing::Signed
            || self.bits == 8
            || rows.clone().all(|row| self.line(row)[..columns].iter().all(fits))
    }

    /// Whether all are in the middle of their range.
    pub fn are_middle(&self, rows: &Range<usize>, columns: usize) -> bool {
        let has_a_line_each = matches!(self.packing, Packing::RowsTransposed { .. } | Packing::Awq);
        (0..columns).all(|column| {
            has_a_line_each && column > 0 && self.line(column) == self.line(0)
                || rows.clone().all(|row| self.zero_point(row, column) == self.middle())
        })
    }

    /// What has one index on the stored tensor's first axis.
    fn line(&self, index: usize) -> &'a [u8] {
        &self.bytes[index * self.stride..][..self.stride]
    }

    fn middle(&self) -> u8 {
        1 << (self.bits - 1)
    }

    fn mask(&self) -> u8 {
        u8::MAX >> (8 - self.bits)
    }

    /// The integer at `place` in a run of units, each of `unit_bits` bits.
    #[inline(always)]
    fn extract(&self, place: usize, unit_bits: usize, unit: impl Fn(usize) -> u32) -> u8 {
        let (index, shift) = (place * self.bits / unit_bits, place * self.bits % unit_bits);
        let straddles = shift + self.bits > unit_bits;
        let high = if straddles { unit(index + 1) << (unit_bits - shift) } else { 0 };
        (unit(index) >> shift | high) as u8 & self.mask()
    }

    fn transposed(&self, words: Range<usize>, lines: usize) -> Vec<Word> {
        transposed(self.bytes, self.stride, words, 1, lines)
    }

    fn unpack(&self, bytes: &[u8], codes: &mut [u8]) {
        let done = match self.bits {
            8 => return codes.copy_from_slice(&bytes[..codes.len()]),
            4 => {
                let pairs = codes.as_chunks_mut().0.iter_mut().zip(bytes);
                pairs.for_each(|(pair, byte)| *pair = [byte & 15, byte >> 4]);
                codes.len() / 2 * 2
            }
            2 => unpack_eights::<2>(bytes, codes),
            3 => unpack_eights::<3>(bytes, codes),
            5 => unpack_eights::<5>(bytes, codes),
            _ => unpack_eights::<6>(bytes, codes),
        };
        for (place, code) in codes.iter_mut().enumerate().skip(done) {
            *code = self.extract(place, u8::BITS as usize, |index| bytes[index].into());
        }
    }
}

/// Eight codes fill `BITS` bytes. Returns how many codes it has unpacked.
fn unpack_eights<const BITS: usize>(bytes: &[u8], codes: &mut [u8]) -> usize {
    for (codes, bytes) in codes.as_chunks_mut::<8>().0.iter_mut().zip(bytes.as_chunks::<BITS>().0) {
        let all = bytes.iter().rfold(0, |all, &byte| all << 8 | u64::from(byte));
        *codes = std::array::from_fn(|index| (all >> (index * BITS)) as u8 & ((1 << BITS) - 1));
    }
    codes.len() / 8 * 8
}

/// Where AWQ keeps a row among the nibbles of a line.
fn awq_place(row: usize) -> usize {
    row / 8 * 8 + row % 8 / 2 + row % 2 * 4
}
