//! 4-bit groups of 32, whose scales and minimums are bytes under a block's float16 multipliers.
//!
//! Eight groups are computed at once, one in each lane.

use half::f16;

use super::{LANES, Lanes, ROUNDER, clamp, lanes, largest_bits, nearest};
use crate::row::Row;

const GROUP: usize = 32;
const TOP_CODE: f32 = 15.0;
const TOP_BYTE: f32 = 127.0;
/// The multipliers reach a little further than this.
const LARGEST: f32 = 4e6;
/// The grids that are tried: how many steps the lowest value lies below code 0, and the highest
/// above code 15. On bell-shaped values, a hundred more would lower the error by 1%.
const OVERHANGS: [[f32; 2]; 6] =
    [[0.15, 0.15], [0.45, -0.2], [-0.2, 0.45], [0.25, -0.05], [-0.05, 0.25], [0.4, 0.35]];

/// `[column of a group, group]`
type Groups = [Lanes; GROUP];

/// Each group's weights are about `code × scale + minimum`.
struct Fit {
    scales: Lanes,
    minimums: Lanes,
    mean_codes: Lanes,
}

#[inline(always)]
pub fn quantize(values: &[f32], row: &mut Row) {
    let block = row.format.layout(values.len()).columns;
    let mut multipliers = row.multipliers.iter_mut();
    let bytes = row.scales.chunks_mut(LANES).zip(row.offsets.chunks_mut(LANES));
    let runs = values.chunks(LANES * GROUP).zip(row.codes.chunks_mut(LANES * GROUP));
    for ((values, codes), (scales, minimums)) in runs.zip(bytes) {
        let mut groups = [[0.0; LANES]; GROUP];
        for (lane, values) in values.as_chunks::<GROUP>().0.iter().enumerate().take(LANES) {
            groups.iter_mut().zip(values).for_each(|(column, &value)| column[lane] = value);
        }
        groups.as_flattened_mut().iter_mut().for_each(|it| *it = clamp(*it, -LARGEST, LARGEST));
        let (fit, mut units) = (search(&groups), [[1.0; LANES]; 2]);
        for (index, (values, both)) in values.chunks(block).zip(&mut multipliers).enumerate() {
            let own = index * block / GROUP..(index + 1) * block / GROUP;
            *both = [multiplier(&fit.scales[own.clone()]), multiplier(&fit.minimums[own.clone()])];
            units[0][own.clone()].fill(both[0].to_f32());
            units[1][own].fill(both[1].to_f32());
            if largest_bits(values) >= f32::INFINITY.to_bits() {
                both[0] = f16::NAN;
            }
        }
        let [of_scales, of_minimums] = round_fit(&groups, &fit, &units);
        scales.copy_from_slice(&of_scales[..scales.len()]);
        minimums.copy_from_slice(&of_minimums[..minimums.len()]);
        let grid = Grid::new(&of_scales, &of_minimums, &units);
        for (lane, codes) in codes.as_chunks_mut::<GROUP>().0.iter_mut().enumerate().take(LANES) {
            for (code, &value) in codes.iter_mut().zip(&values[lane * GROUP..][..GROUP]) {
                *code = (grid.position(lane, value) + ROUNDER).to_bits() as u8;
            }
        }
    }
}

/// Rounds to each grid, fits a line to the codes by least squares, and keeps the best.
#[inline(always)]
fn search(groups: &Groups) -> Fit {
    let (mut low, mut high) = (groups[0], groups[0]);
    for values in groups {
        low = lanes(|lane| if values[lane] < low[lane] { values[lane] } else { low[lane] });
        high = lanes(|lane| if values[lane] > high[lane] { values[lane] } else { high[lane] });
    }
    // From here on the values run from 0 to 1, so that no square overflows or vanishes.
    let range = lanes(|lane| (high[lane] - low[lane]).max(1e-30));
    let (inverse, mut unit, mut sum) = (lanes(|lane| 1.0 / range[lane]), *groups, [0.0; LANES]);
    for values in &mut unit {
        *values = lanes(|lane| (values[lane] - low[lane]) * inverse[lane]);
        sum = lanes(|lane| sum[lane] + values[lane]);
    }
    let [mut best_gains, mut slopes, mut mean_codes] = [[0.0; LANES]; 3];
    for [below, above] in OVERHANGS {
        let [mut code_sum, mut squares, mut products] = [[0.0; LANES]; 3];
        for values in &unit {
            let codes = lanes(|lane| nearest(values[lane] * (TOP_CODE + below + above) - below));
            code_sum = lanes(|lane| code_sum[lane] + codes[lane]);
            squares = lanes(|lane| squares[lane] + codes[lane] * codes[lane]);
            products = lanes(|lane| products[lane] + codes[lane] * values[lane]);
        }
        let mean = lanes(|lane| code_sum[lane] / GROUP as f32);
        let covariance = lanes(|lane| products[lane] - mean[lane] * sum[lane]);
        let slope = lanes(|lane| covariance[lane] / (squares[lane] - mean[lane] * code_sum[lane]));
        // How much of the squared error the line removes. It is NaN if the codes are all equal.
        let gains = lanes(|lane| slope[lane] * covariance[lane]);
        let is_better = |lane: usize| gains[lane] > best_gains[lane];
        slopes = lanes(|lane| if is_better(lane) { slope[lane] } else { slopes[lane] });
        mean_codes = lanes(|lane| if is_better(lane) { mean[lane] } else { mean_codes[lane] });
        best_gains = lanes(|lane| if is_better(lane) { gains[lane] } else { best_gains[lane] });
    }
    let intercepts = lanes(|lane| sum[lane] / GROUP as f32 - slopes[lane] * mean_codes[lane]);
    Fit {
        scales: lanes(|lane| slopes[lane] * range[lane]),
        minimums: lanes(|lane| low[lane] + intercepts[lane] * range[lane]),
        mean_codes,
    }
}

/// The smallest positive float16 under which all of `values` fit in a signed byte.
#[inline(always)]
fn multiplier(values: &[f32]) -> f16 {
    let least = f32::from_bits(largest_bits(values)) / TOP_BYTE;
    let rounded = f16::from_f32(least);
    f16::from_bits((rounded.to_bits() + u16::from(rounded.to_f32() < least)).max(1))
}

/// The scales and minimums as bytes. A scale is rounded both ways, each with the minimum that keeps
/// the group's mean, and the smaller error wins.
#[inline(always)]
fn round_fit(groups: &Groups, fit: &Fit, units: &[Lanes; 2]) -> [Lanes; 2] {
    let (mut best, mut least_errors) = ([[0.0; LANES]; 2], [f32::INFINITY; LANES]);
    for direction in [-0.5, 0.5] {
        let scales = lanes(|lane| {
            nearest(clamp(fit.scales[lane] / units[0][lane] + direction, 1.0, TOP_BYTE))
        });
        let minimums = lanes(|lane| {
            let shift = (fit.scales[lane] - scales[lane] * units[0][lane]) * fit.mean_codes[lane];
            nearest(clamp((fit.minimums[lane] + shift) / units[1][lane], -128.0, TOP_BYTE))
        });
        let (grid, mut errors) = (Grid::new(&scales, &minimums, units), [0.0; LANES]);
        for values in groups {
            let misses = lanes(|lane| grid.rounded(lane, values[lane]) - values[lane]);
            errors = lanes(|lane| errors[lane] + misses[lane] * misses[lane]);
        }
        let is_better = |lane: usize| errors[lane] < least_errors[lane];
        best[0] = lanes(|lane| if is_better(lane) { scales[lane] } else { best[0][lane] });
        best[1] = lanes(|lane| if is_better(lane) { minimums[lane] } else { best[1][lane] });
        least_errors = lanes(|lane| errors[lane].min(least_errors[lane]));
    }
    best
}

/// The values that each group can take.
struct Grid {
    scales: Lanes,
    inverses: Lanes,
    minimums: Lanes,
}

impl Grid {
    #[inline(always)]
    fn new(scales: &Lanes, minimums: &Lanes, units: &[Lanes; 2]) -> Self {
        let scales = lanes(|lane| scales[lane] * units[0][lane]);
        let minimums = lanes(|lane| minimums[lane] * units[1][lane]);
        Self { scales, inverses: lanes(|lane| 1.0 / scales[lane]), minimums }
    }

    /// The code, before it is rounded.
    #[inline(always)]
    fn position(&self, lane: usize, value: f32) -> f32 {
        clamp((value - self.minimums[lane]) * self.inverses[lane], 0.0, TOP_CODE)
    }

    #[inline(always)]
    fn rounded(&self, lane: usize, value: f32) -> f32 {
        nearest(self.position(lane, value)) * self.scales[lane] + self.minimums[lane]
    }
}
