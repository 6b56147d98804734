use crynux_protocol::description::{Part, Quantize};

use super::{portable, quantize};
use crate::{Row, Tiles};

const BOTH: [Quantize; 2] = [Quantize::Int8, Quantize::Int4];
/// Part of a block, and each size of block and of 8-bit group.
const DEPTHS: [usize; 5] = [32, 96, 384, 576, 1024];

/// Nearly normal, with a standard deviation of `spread`.
fn random_values(count: usize, spread: f32) -> Vec<f32> {
    let mut state = 1u64;
    let mut uniform = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 24) as f32 - 0.5
    };
    (0..count).map(|_| (0..12).map(|_| uniform()).sum::<f32>() * spread).collect()
}

/// The values that a kernel sees. Packing must lose nothing, nor the instruction set matter.
fn quantized(kind: Quantize, values: &[f32]) -> Vec<f32> {
    let format = kind.format(Part::Down, values.len()).unwrap();
    let [mut row, mut plain, mut unpacked] = [(); 3].map(|()| Row::new(format, values.len()));
    quantize(values, &mut row);
    portable(values, &mut plain);
    let tiles = Tiles::new(format, values.len());
    let mut tile = vec![0; tiles.tile_bytes()];
    tiles.pack(&row, 0, &mut tile);
    tiles.unpack(&tile, 0, &mut unpacked);
    // As text, NaN equals itself.
    assert!([&plain, &unpacked].iter().all(|other| format!("{other:?}") == format!("{row:?}")));
    let mut result = vec![0.0; values.len()];
    row.dequantize(&mut result);
    result
}

fn relative_error(values: &[f32], rounded: &[f32]) -> f64 {
    let pairs = || values.iter().zip(rounded).map(|(&a, &b)| (f64::from(a), f64::from(b)));
    let error: f64 = pairs().map(|(value, rounded)| (value - rounded).powi(2)).sum();
    (error / pairs().map(|(value, _)| value * value).sum::<f64>()).sqrt()
}

/// Rounds each group between its extremes, with scales that are not rounded themselves.
fn without_search(kind: Quantize, values: &[f32]) -> Vec<f32> {
    let round = |group: &[f32]| {
        let low = group.iter().copied().fold(f32::MAX, f32::min);
        let high = group.iter().copied().fold(f32::MIN, f32::max);
        let (origin, step) = match kind {
            Quantize::Int8 => (0.0, high.max(-low) / 127.0),
            Quantize::Int4 => (low, (high - low) / 15.0),
        };
        Vec::from_iter(group.iter().map(|value| ((value - origin) / step).round() * step + origin))
    };
    values.chunks(if kind == Quantize::Int8 { 128 } else { 32 }).flat_map(round).collect()
}

#[test]
fn the_search_beats_rounding_between_the_extremes() {
    let values = random_values(1 << 14, 0.02);
    for (kind, share) in [(Quantize::Int8, 0.98), (Quantize::Int4, 0.92)] {
        let plain = relative_error(&values, &without_search(kind, &values));
        let searched = relative_error(&values, &quantized(kind, &values));
        assert!(searched < share * plain, "{kind:?}: {searched} against {plain}");
    }
}

#[test]
fn the_error_is_small_at_any_depth_and_magnitude() {
    let cases =
        [(Quantize::Int8, 0.007, [1e-33, 1.0, 1e37]), (Quantize::Int4, 0.09, [1e-5, 1.0, 1e6])];
    for (kind, limit, spreads) in cases {
        for (depth, spread) in DEPTHS.into_iter().flat_map(|depth| spreads.map(|it| (depth, it))) {
            let values = random_values(depth, spread);
            let error = relative_error(&values, &quantized(kind, &values));
            assert!(error < limit, "{kind:?}, {depth} values of about {spread}: {error}");
        }
    }
}

#[test]
fn zeros_stay_zero_and_constants_stay_close() {
    for kind in BOTH {
        let mut values = random_values(512, 0.02);
        values[128..256].fill(0.0);
        assert_eq!(quantized(kind, &values)[128..256], [0.0; 128]);
        assert_eq!(quantized(kind, &[0.0; 96]), [0.0; 96]);
        for constant in [0.3, -7.0] {
            assert!(relative_error(&[constant; 96], &quantized(kind, &[constant; 96])) < 0.004);
        }
    }
}

#[test]
fn values_beyond_the_format_vanish_or_saturate() {
    for kind in BOTH {
        assert_eq!(quantized(kind, &random_values(96, 1e-41)), [0.0; 96]);
        let mut values = random_values(96, 1.0);
        (values[5], values[6]) = (f32::MAX, f32::MIN);
        let rounded = quantized(kind, &values);
        assert!(
            rounded.iter().all(|value| value.is_finite()) && rounded[5] > 3e6 && rounded[6] < -3e6
        );
    }
}

#[test]
fn a_weight_that_is_not_finite_becomes_nan_within_its_block() {
    for (kind, bad) in BOTH.into_iter().flat_map(|it| [(it, f32::NAN), (it, f32::NEG_INFINITY)]) {
        let mut values = random_values(384, 0.02);
        let before = quantized(kind, &values);
        values[130] = bad;
        let after = quantized(kind, &values);
        assert!(
            after[130].is_nan() && after[..128] == before[..128] && after[256..] == before[256..]
        );
    }
}
