//! Statistical tests of Gumbel-max draws. Their seeds are fixed.

use super::super::filters::Candidates;
use super::super::noise::{Noise, exponential};
use super::super::simd::Portable;
use super::sampler::PLAIN;

const DRAWS: usize = 20_000;

fn draws(weights: &[f32]) -> impl Iterator<Item = usize> {
    let logits = weights.iter().map(|weight| weight.ln()).collect();
    let candidates = Candidates::filtered(Portable, logits, &PLAIN).unwrap();
    (0..DRAWS).map(move |position| candidates.pick(Noise::new(3, 0, position)) as usize)
}

#[test]
fn exponential_noise_is_accurate_at_both_ends() {
    let ends = (1..=53).flat_map(|bits| [0.5f64.powi(bits), 1.0 - 0.5f64.powi(bits)]);
    for uniform in ends.chain((0..1000).map(|token| Noise::new(1, 2, 3).uniform(token))) {
        let error = exponential(uniform) / -(-uniform).ln_1p() - 1.0;
        assert!(error.abs() < 1e-15, "{uniform}: {error}");
    }
}

#[test]
fn a_long_tail_gets_its_share_of_the_draws() {
    // Token 700 has half of the mass, and the others have a few levels of the rest.
    let class = |token: usize| if token == 700 { 8 } else { token / 500 * 4 + token % 4 };
    let mut weights = Vec::from_iter((0..1000).map(|token| [1.0, 3.0, 9.0, 27.0][token % 4]));
    weights[700] = 1e4;
    let (total, mut expected, mut counts) = (weights.iter().sum::<f32>(), [0.0; 9], [0.0; 9]);
    for (token, weight) in weights.iter().enumerate() {
        expected[class(token)] += DRAWS as f32 * weight / total;
    }
    draws(&weights).for_each(|token| counts[class(token)] += 1.0);
    let terms = expected.iter().zip(counts).map(|(mean, count)| (count - mean).powi(2) / mean);
    // Chance exceeds this once in a thousand times, at 8 degrees of freedom.
    assert!(terms.sum::<f32>() < 26.1, "{counts:?} for {expected:?}");
}

#[test]
fn similar_distributions_mostly_give_the_same_token() {
    // They share 49 of their 50 tokens, so they agree if one of those is the best of all 51. One
    // random number over the cumulative sums would never give the same token.
    let (mut model, mut drafter) = ([1.0; 51], [1.0; 51]);
    (model[0], drafter[50]) = (0.0, 0.0);
    let agreed = draws(&model).zip(draws(&drafter)).filter(|(one, other)| one == other).count();
    // That is four standard deviations.
    assert!((agreed as f64 / DRAWS as f64 - 49.0 / 51.0).abs() < 0.0055, "{agreed}");
}
