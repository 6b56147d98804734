//! Decodes JPEG: baseline and progressive, in grey, colour, CMYK and YCCK.

use std::array;
use std::f32::consts::{FRAC_1_SQRT_2, PI};
use std::iter;
use std::sync::LazyLock;

use super::{Cause, Format, Header, libjpeg};
use crate::text::vision_input::{DecodeMode, Size};

pub const FORMAT: Format = Format { name: "JPEG", header, decode };

const APP1: u8 = 0xe1;
const START_OF_SCAN: u8 = 0xda;
/// A real image's level-shifted samples lie within ±128. From 512, libjpeg's C code wraps where its
/// SIMD code clips.
const MAX_SAMPLE_MAGNITUDE: f32 = 500.0;

fn header(bytes: &[u8]) -> Result<Header<'_>, Cause> {
    let is_exif = |(marker, data): &(u8, &[u8])| *marker == APP1 && data.starts_with(b"Exif\0\0");
    let (size, is_440_subsampled) = libjpeg::read(bytes, |it| (it.size(), it.is_440_subsampled()))?;
    Ok(Header {
        size,
        exif: segments(bytes).find(is_exif).map(|(_, data)| data),
        stock_difference: is_440_subsampled
            .then_some("the stock worker's libjpeg upsamples a 4:4:0 JPEG's chroma differently"),
    })
}

/// Each marker and its data, up to the pixels.
fn segments(bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let mut rest = &bytes[2..];
    iter::from_fn(move || {
        let at = rest.windows(2).position(|it| it[0] == 0xff && !matches!(it[1], 0 | 0xff))?;
        let (&[_, marker, high, low], after) = rest[at..].split_first_chunk()?;
        let length = usize::from(u16::from_be_bytes([high, low])).checked_sub(2)?;
        let (data, after) = after.split_at_checked(length)?;
        rest = after;
        (marker != START_OF_SCAN).then_some((marker, data))
    })
}

fn decode(bytes: &[u8], _: Size, mode: DecodeMode) -> Result<Vec<u8>, Cause> {
    // Builds of libjpeg agree on every valid file, but each makes its own guesses for these.
    if mode == DecodeMode::Stock && !libjpeg::read(bytes, |it| it.all_blocks(is_in_range))? {
        return Err("it lacks scans, or has coefficients that are out of range".into());
    }
    let (is_cmyk, samples) = libjpeg::read(bytes, |it| (it.is_cmyk(), it.samples()))?;
    Ok(if is_cmyk { samples.as_chunks().0.iter().flat_map(cmyk_to_rgb).collect() } else { samples })
}

/// Converts inverted CMYK, in which each value is the share of light that one ink lets through.
fn cmyk_to_rgb(&[cyan, magenta, yellow, black]: &[u8; 4]) -> [u8; 3] {
    [cyan, magenta, yellow].map(|ink| ((u32::from(ink) * u32::from(black) + 127) / 255) as u8)
}

/// Whether a block's inverse DCT stays in the range on which all builds of libjpeg agree.
fn is_in_range(block: &[i16; 64], quant_table: &[u16; 64]) -> bool {
    /// `[sample][frequency]`.
    static IDCT_BASIS: LazyLock<[[f32; 8]; 8]> = LazyLock::new(|| {
        let basis = |at: usize, frequency: usize| match frequency {
            0 => FRAC_1_SQRT_2 / 2.0,
            _ => (((2 * at + 1) * frequency) as f32 * PI / 16.0).cos() / 2.0,
        };
        array::from_fn(|at| array::from_fn(|frequency| basis(at, frequency)))
    });
    let values: [f32; 64] = array::from_fn(|at| f32::from(block[at]) * f32::from(quant_table[at]));
    // No basis function exceeds a quarter of its coefficient, which decides nearly every block.
    if values.iter().map(|value| value.abs()).sum::<f32>() / 4.0 < MAX_SAMPLE_MAGNITUDE {
        return true;
    }
    let dot = |values: &[f32; 8], bases: &[f32; 8]| -> f32 {
        values.iter().zip(bases).map(|(value, basis)| value * basis).sum()
    };
    IDCT_BASIS.iter().all(|across| {
        let column = array::from_fn(|row| dot(&values.as_chunks().0[row], across));
        IDCT_BASIS.iter().all(|down| dot(&column, down).abs() < MAX_SAMPLE_MAGNITUDE)
    })
}
