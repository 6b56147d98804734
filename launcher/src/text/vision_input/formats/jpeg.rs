//! JPEG: baseline and progressive, in grey, colour, CMYK and YCCK.

use std::array;
use std::f32::consts::{FRAC_1_SQRT_2, PI};
use std::iter;
use std::sync::LazyLock;

use super::{Cause, Format, Header, libjpeg};
use crate::text::vision_input::{Reading, Size};

pub const FORMAT: Format = Format { name: "JPEG", header, decode };

const APP1: u8 = 0xe1;
const START_OF_SCAN: u8 = 0xda;
/// A picture's samples lie within 128 of grey. From 512, libjpeg's C wraps where its SIMD clips.
const SAFE_SWING: f32 = 500.0;

fn header(bytes: &[u8]) -> Result<Header<'_>, Cause> {
    let is_exif = |(marker, data): &(u8, &[u8])| *marker == APP1 && data.starts_with(b"Exif\0\0");
    let (size, halves_only_rows) = libjpeg::read(bytes, |it| (it.size(), it.halves_only_rows()))?;
    Ok(Header {
        size,
        exif: segments(bytes).find(is_exif).map(|(_, data)| data),
        doubt: halves_only_rows
            .then_some("the stock worker's libjpeg blends a 4:4:0 JPEG's colours otherwise"),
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

fn decode(bytes: &[u8], _: Size, reading: Reading) -> Result<Vec<u8>, Cause> {
    // Builds of libjpeg agree on every sound file, but each makes its own guesses for these.
    if reading == Reading::Stock && !libjpeg::read(bytes, |it| it.all_blocks(is_in_range))? {
        return Err("it lacks scans, or has values that no picture gives".into());
    }
    let (has_ink, samples) = libjpeg::read(bytes, |it| (it.has_ink(), it.samples()))?;
    Ok(if has_ink { samples.as_chunks().0.iter().flat_map(from_ink).collect() } else { samples })
}

/// Each value is the share of light that one ink lets through.
fn from_ink(&[cyan, magenta, yellow, black]: &[u8; 4]) -> [u8; 3] {
    [cyan, magenta, yellow].map(|ink| ((u32::from(ink) * u32::from(black) + 127) / 255) as u8)
}

fn is_in_range(block: &[i16; 64], steps: &[u16; 64]) -> bool {
    /// `[sample][frequency]`.
    static WAVES: LazyLock<[[f32; 8]; 8]> = LazyLock::new(|| {
        let wave = |at: usize, frequency: usize| match frequency {
            0 => FRAC_1_SQRT_2 / 2.0,
            _ => (((2 * at + 1) * frequency) as f32 * PI / 16.0).cos() / 2.0,
        };
        array::from_fn(|at| array::from_fn(|frequency| wave(at, frequency)))
    });
    let values: [f32; 64] = array::from_fn(|at| f32::from(block[at]) * f32::from(steps[at]));
    // No wave swings by more than a quarter of its coefficient, which settles nearly every block.
    if values.iter().map(|value| value.abs()).sum::<f32>() / 4.0 < SAFE_SWING {
        return true;
    }
    let blend = |values: &[f32; 8], waves: &[f32; 8]| -> f32 {
        values.iter().zip(waves).map(|(value, wave)| value * wave).sum()
    };
    WAVES.iter().all(|across| {
        let column = array::from_fn(|row| blend(&values.as_chunks().0[row], across));
        WAVES.iter().all(|down| blend(&column, down).abs() < SAFE_SWING)
    })
}
