//! Shortcuts on the CPU, where libtorch takes milliseconds to filter a large vocabulary. They give
//! its results exactly. Scores are `[rows, vocab]`.

use crynux_protocol::job::SamplingFilters;
use tch::{Device, Kind, Tensor};

use crate::error::Result;
use crate::sys::host_memory::{bytes, f32_values, f32_values_mut};

const FILTERED: f32 = f32::NEG_INFINITY;
/// How many scores are compared at once, to skip those that hold nothing of interest.
const BLOCK: usize = 32;
const MAX_CANDIDATES: usize = 1024;
/// Over ten times the error of a float32 softmax of that many candidates, in any order of summing.
const MARGIN: f64 = 1e-3;

pub fn penalize(scores: &Tensor, seen: &Tensor, factor: f32) -> Result<Tensor> {
    let mut copy = Tensor::f_empty(scores.size(), (Kind::Float, Device::Cpu))?;
    copy.f_copy_(scores)?;
    for (score, &seen) in f32_values_mut(&mut copy).iter_mut().zip(bytes(seen)) {
        let penalized = if *score < 0.0 { *score * factor } else { *score / factor };
        *score = if seen == 0 { *score } else { penalized };
    }
    Ok(copy)
}

/// Each row's token, found among its `top_k` candidates alone. `None` if rounding, or the order in
/// which libtorch sorts equal scores, could change one. Only its own operations can tell then.
pub fn draw(scores: &Tensor, filters: &SamplingFilters, noise: &Tensor) -> Result<Option<Tensor>> {
    let SamplingFilters { temperature, top_k: Some(k), top_p, min_p, typical_p: None } = *filters
    else {
        return Ok(None);
    };
    let scores = scores.f_div_scalar(temperature.unwrap_or(1.0))?.f_contiguous()?;
    let vocab = scores.size2()?.1 as usize;
    let rows = f32_values(&scores).chunks(vocab).zip(f32_values(noise).chunks(vocab));
    let tokens = rows.map(|(scores, noise)| winner(&candidates(scores, k)?, top_p, min_p, noise));
    let Some(tokens) = tokens.collect::<Option<Vec<i64>>>() else { return Ok(None) };
    Ok(Some(Tensor::f_from_slice(&tokens)?.f_view([-1, 1])?))
}

/// The scores and tokens that `top_k` leaves, in ascending order. `None` if there are too many, or
/// one is not finite.
fn candidates(scores: &[f32], k: usize) -> Option<Vec<(f32, usize)>> {
    let floor = kth_largest(scores, k.clamp(1, MAX_CANDIDATES + 1)).max(f32::MIN);
    let stays = |score: f32| (score >= floor) | score.is_nan();
    let mut candidates = Vec::new();
    for (index, block) in scores.chunks(BLOCK).enumerate().filter(|(_, block)| any(block, stays)) {
        let tokens = block.iter().copied().zip(index * BLOCK..);
        candidates.extend(tokens.filter(|&(score, _)| stays(score)));
    }
    if candidates.len() > MAX_CANDIDATES || candidates.iter().any(|(score, _)| !score.is_finite()) {
        return None;
    }
    candidates.sort_by(|(a, _), (b, _)| a.total_cmp(b));
    Some(candidates)
}

/// The token with the largest probability over its noise, if it surely passes the filters and
/// surely beats every other that may pass them.
fn winner(
    candidates: &[(f32, usize)],
    top_p: Option<f64>,
    min_p: Option<f64>,
    noise: &[f32],
) -> Option<i64> {
    let &(largest, _) = candidates.last()?;
    let weight = |score: f32| f64::from(score - largest).exp();
    let total: f64 = candidates.iter().map(|&(score, _)| weight(score)).sum();
    let (cut, least_weight) = (top_p.map_or(-1.0, |p| 1.0 - p), min_p.unwrap_or(0.0));

    let (mut best, mut best_key, mut second_key, mut below) = (None, 0.0, 0.0, 0.0);
    for equals in candidates.chunk_by(|(a, _), (b, _)| a == b) {
        let (weight, is_top) = (weight(equals[0].0), equals[0].0 == largest);
        // The cumulative probability of whichever is sorted first, and of whichever is last.
        let first = below + weight / total;
        below += equals.len() as f64 * weight / total;
        if !is_top && (below < cut - MARGIN || weight < least_weight * (1.0 - MARGIN)) {
            continue;
        }
        let surely_passes = (is_top && equals.len() == 1)
            || (first > cut + MARGIN && weight > least_weight * (1.0 + MARGIN));
        for &(_, token) in equals {
            let key = weight / f64::from(noise[token]);
            second_key = key.min(best_key).max(second_key);
            if key > best_key {
                (best, best_key) = (surely_passes.then_some(token as i64), key);
            }
        }
    }
    best.filter(|_| best_key > second_key * (1.0 + MARGIN))
}

/// It overlooks NaN.
fn kth_largest(scores: &[f32], k: usize) -> f32 {
    let keep_k = |largest: &mut Vec<f32>| {
        let kth = *largest.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1;
        largest.truncate(k);
        kth
    };
    let (mut largest, mut floor) = (vec![FILTERED; k], FILTERED);
    for block in scores.chunks(BLOCK) {
        if any(block, |score| score > floor) {
            largest.extend(block.iter().filter(|&&score| score > floor));
            if largest.len() >= 2 * k {
                floor = keep_k(&mut largest);
            }
        }
    }
    keep_k(&mut largest)
}

/// It never stops early, so that it compiles to vector instructions.
fn any(scores: &[f32], test: impl Fn(f32) -> bool) -> bool {
    scores.iter().fold(false, |found, &score| found | test(score))
}
