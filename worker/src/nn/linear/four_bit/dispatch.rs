//! When bitsandbytes multiplies with its fused kernel, and when it dequantises for cuBLAS.
//!
//! The two round differently, so the limits here must be exactly those of its pinned version. They
//! are its authors' measurements of which is faster, and follow no formula. A test compares them
//! with the package's own choices.

use crynux_protocol::description::{DType, FourBit};

use crate::error::{Error, Result};

/// How many outputs one thread block computes.
const TILE: i64 = 64;
/// A matrix of fewer weights has limits of its own.
const LARGE: i64 = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Architecture {
    Sm80,
    Sm86,
    Sm89,
    Sm90,
    Sm120,
}
use Architecture::*;

#[derive(Clone, Copy)]
pub struct Dispatch {
    architecture: Architecture,
    multiprocessors: i64,
}

/// A matrix of `n` outputs and `k` inputs on a card.
#[derive(Clone, Copy)]
struct Problem {
    architecture: Architecture,
    multiprocessors: i64,
    n: i64,
    k: i64,
    tiles: i64,
}

impl Dispatch {
    pub fn new(architecture: u32, multiprocessors: u32) -> Result<Self> {
        let architecture = match architecture {
            80 => Sm80,
            86 => Sm86,
            89 => Sm89,
            90 => Sm90,
            120 => Sm120,
            other => {
                return Err(Error::configuration(format!(
                    "4-bit tasks run on sm_80, sm_86, sm_89, sm_90 and sm_120, and this card is \
                     sm_{other}"
                )));
            }
        };
        Ok(Self { architecture, multiprocessors: multiprocessors.into() })
    }

    pub fn is_fused(self, dtype: DType, rows: i64, [n, k]: [i64; 2]) -> bool {
        let Self { architecture, multiprocessors } = self;
        let problem = Problem { architecture, multiprocessors, n, k, tiles: (n + TILE - 1) / TILE };
        let limit = match rows {
            _ if k % FourBit::BLOCK as i64 != 0 => 0,
            _ if dtype == DType::Float32 => 7,
            _ if n * k < LARGE => problem.small_limit().max(4),
            ..8 => problem.few_rows_limit(),
            _ => problem.large_limit(),
        };
        rows <= limit
    }
}

/// The limit of the first rule that applies.
fn first(rules: &[(bool, i64)], otherwise: i64) -> i64 {
    rules.iter().find(|(applies, _)| *applies).map_or(otherwise, |(_, limit)| *limit)
}

impl Problem {
    /// Whether there are at least `numerator / denominator` tiles for each multiprocessor.
    fn fills(self, numerator: i64, denominator: i64) -> bool {
        self.tiles * denominator >= self.multiprocessors * numerator
    }

    /// Whether there is at most a tile for every `count` multiprocessors.
    fn is_sparser_than(self, count: i64) -> bool {
        self.tiles * count <= self.multiprocessors
    }

    fn small_limit(self) -> i64 {
        let Self { architecture, multiprocessors, n, k, tiles } = self;
        let (is_wide, is_sparse) = (n > 2 * k, self.is_sparser_than(4));
        match architecture {
            Sm80 if is_wide => first(&[(self.fills(1, 3), 512)], 1536),
            Sm90 if is_wide => first(&[(self.fills(1, 3), 320)], 512),
            _ if is_wide => {
                first(&[(!self.fills(1, 1) && tiles * k > 320 * multiprocessors, 192)], 320)
            }
            Sm80 if is_sparse => first(&[(k < n, 384), (self.is_sparser_than(8), 32)], 128),
            _ if is_sparse => first(&[(k < n || architecture == Sm90, 32)], 23),
            _ => first(&[(self.is_sparser_than(2), 16)], 0),
        }
    }

    /// For a large matrix and up to 7 rows.
    fn few_rows_limit(self) -> i64 {
        let Self { n, k, tiles, .. } = self;
        let stops_early = match self.architecture {
            Sm80 => tiles >= 48 && (k > n || k == n && !self.fills(3, 5)),
            Sm90 => tiles >= 36 && (k > n || k == n && self.fills(3, 5)),
            _ => false,
        };
        if stops_early && !self.fills(3, 4) { 5 } else { 7 }
    }

    /// For a large matrix and more rows.
    fn large_limit(self) -> i64 {
        let Self { multiprocessors, n, k, tiles, .. } = self;
        let [one, two, three] = [1, 2, 3].map(|waves| self.fills(waves, 1));
        let (half, most, is_deep) = (tiles >= multiprocessors / 2, self.fills(4, 5), k > 2 * n);
        match self.architecture {
            Sm80 if one => first(&[(three, 128), (k < n, 64)], 32),
            Sm80 => first(
                &[
                    (k >= 3 * n && !self.is_sparser_than(4), 0),
                    (k == n && tiles >= 48 && !self.fills(3, 5), 0),
                    (k < n || k == n && !self.fills(1, 2), 128),
                    (self.fills(1, 3) && !self.fills(1, 2), 0),
                ],
                16,
            ),
            Sm86 => first(&[(one, 128), (half, 64)], 16),
            Sm89 | Sm120 if two => first(&[(three, 256)], 128),
            Sm89 if most => first(
                &[(is_deep || tiles >= 200, 128), (k < n, 64), (multiprocessors < 60, 32)],
                128,
            ),
            Sm89 if half => first(&[(is_deep, 64), (tiles < 64, 32)], 8),
            Sm89 if k > n && tiles <= 48 => first(&[(k >= 3 * n, 12)], 10),
            Sm89 => first(&[(is_deep || tiles < 48, 16)], 8),
            Sm90 if one => first(&[(three, 64), (two, 48)], 32),
            Sm90 => first(&[(half && (k < n || self.fills(3, 4)), 16)], 0),
            Sm120 if most => first(&[(k < n, 64)], 96),
            Sm120 if half => first(&[(2 * k >= n && tiles >= 128, 64)], 8),
            Sm120 => first(&[(is_deep && tiles > 64, 16)], 8),
        }
    }
}
