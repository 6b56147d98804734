//! The hash by which the network compares images: goimagehash's `PerceptionHash`.
//!
//! An image shrinks to 64×64 and turns grey. Each of its 8×8 lowest frequencies then gives a bit,
//! which says whether it is above their median.

use std::f64::consts::PI;
use std::num::ParseIntError;
use std::{array, fmt};

use crynux_protocol::images::Picture;
use serde::{Deserialize, Serialize};

const SIDE: usize = 64;
const BAND: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct PerceptionHash(pub u64);

impl PerceptionHash {
    pub fn of(picture: &Picture) -> Self {
        let small = shrunk_and_transposed(&shrunk_and_transposed(picture));
        let luma =
            |rgb: &[u8]| 0.299 * rgb[0] as f64 + 0.587 * rgb[1] as f64 + 0.114 * rgb[2] as f64;
        let grey: Vec<f64> = small.rgb.chunks_exact(3).map(luma).collect();
        let across: Vec<_> = grey.chunks_exact(SIDE).map(|row| low_band(|x| row[x])).collect();
        let down: [_; BAND] = array::from_fn(|column| low_band(|y| across[y][column]));
        let amplitudes: [f64; BAND * BAND] = array::from_fn(|at| down[at % BAND][at / BAND]);

        let mut sorted = amplitudes;
        sorted.sort_by(f64::total_cmp);
        let median = sorted[sorted.len() / 2 - 1].midpoint(sorted[sorted.len() / 2]);
        Self(amplitudes.iter().fold(0, |bits, &it| bits << 1 | u64::from(it > median)))
    }

    /// The Hamming distance.
    pub fn distance(self, other: Self) -> u32 {
        (self.0 ^ other.0).count_ones()
    }

    /// Whether this is a black image's hash. A node drops a result whose hashes are all blank.
    pub fn is_blank(self) -> bool {
        self.0 == 0
    }
}

impl fmt::Display for PerceptionHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:016x}", self.0))
    }
}

impl From<PerceptionHash> for String {
    fn from(hash: PerceptionHash) -> Self {
        hash.to_string()
    }
}

impl TryFrom<String> for PerceptionHash {
    type Error = ParseIntError;

    fn try_from(digits: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&digits, 16).map(Self)
    }
}

/// The first terms of an unscaled DCT-II.
fn low_band(sample: impl Fn(usize) -> f64) -> [f64; BAND] {
    array::from_fn(|frequency| {
        let step = PI * frequency as f64 / SIDE as f64;
        (0..SIDE).map(|at| sample(at) * (step * (at as f64 + 0.5)).cos()).sum()
    })
}

/// Brings the width to 64 with a triangle filter. Go's resizer truncates weights to 256ths and
/// pixels to bytes, and a bit near the median can depend on that.
fn shrunk_and_transposed(picture: &Picture) -> Picture {
    let scale = picture.width as f64 / SIDE as f64;
    let (reach, slope) = (scale.ceil() as isize, scale.recip().min(1.0));
    let mut rgb = Vec::with_capacity(SIDE * picture.height * 3);
    for column in 0..SIDE {
        let centre = scale * (column as f64 + 0.5) - 0.5;
        let tap = |x: isize| {
            let weight = (1.0 - ((centre - x as f64) * slope).abs()).max(0.0);
            (x.clamp(0, picture.width as isize - 1) as usize, (weight * 256.0) as u32)
        };
        let taps: Vec<_> = (1 - reach..=reach).map(|step| tap(centre as isize + step)).collect();
        let total: u32 = taps.iter().map(|(_, weight)| weight).sum();
        for row in picture.rgb.chunks_exact(picture.width * 3) {
            rgb.extend((0..3).map(|colour| {
                let terms = taps.iter().map(|&(x, weight)| weight * u32::from(row[x * 3 + colour]));
                (terms.sum::<u32>() / total) as u8
            }));
        }
    }
    Picture { height: SIDE, width: picture.height, rgb }
}
