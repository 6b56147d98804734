//! Top-k, top-p, min-p and typical-p. Each filter finds its cut by selection, in linear time, and
//! keeps all tokens that tie there.

use crynux_protocol::job::{SamplingFilters, Token};

use super::math;
use super::simd::Simd;

/// The mass of the likeliest token. Masses are integers, so the order of a sum does not matter.
const MAX_MASS: f32 = (1u64 << 40) as f32;

/// The tokens that pass the filters, in order of id. There is always one.
pub struct Candidates(Vec<Candidate>);

#[derive(Clone, Copy)]
struct Candidate {
    token: Token,
    /// How far its score is below the largest.
    gap: f32,
    mass: u64,
}

impl Candidates {
    /// `None` if the probabilities are not finite.
    #[inline(always)]
    pub fn filtered<S: Simd>(
        simd: S,
        mut scores: Vec<f32>,
        draw: &SamplingFilters,
    ) -> Option<Self> {
        // In full, so that a new filter cannot be left out.
        let SamplingFilters { temperature, top_k, top_p, min_p, typical_p } = *draw;
        if let Some(temperature) = temperature {
            for score in &mut scores {
                *score /= temperature as f32;
            }
        }
        let largest = math::largest(simd, &scores);
        if !largest.is_finite() || math::has_nan(&scores) {
            return None;
        }
        let least = top_k.map_or(f32::MIN, |k| kth_largest(&scores, k).max(f32::MIN));
        let kept = (0..).zip(scores).filter(|&(_, score)| score >= least);
        let mut candidates = Self(Vec::from_iter(kept.map(|(token, score)| {
            let gap = (largest - score).min(f32::MAX);
            Candidate { token, gap, mass: (math::exp(-gap) * MAX_MASS) as u64 }
        })));
        if let Some(p) = top_p {
            candidates.keep_nearest(p, |candidate| candidate.gap);
        }
        if let Some(p) = min_p {
            let least = p.min(1.0) * f64::from(MAX_MASS);
            candidates.0.retain(|candidate| candidate.mass as f64 >= least);
        }
        if let Some(p) = typical_p {
            // A gap is -log p less a constant, so the mean gap is the entropy less the same.
            let gaps = candidates.0.iter().map(|one| f64::from(one.gap) * one.mass as f64);
            let mean = (gaps.sum::<f64>() / candidates.mass() as f64) as f32;
            candidates.keep_nearest(p, |candidate| (candidate.gap - mean).abs());
        }
        Some(candidates)
    }

    /// The token at `random / 2^64` of the way through the mass.
    pub fn pick(&self, random: u64) -> Token {
        let mut before = ((u128::from(random) * u128::from(self.mass())) >> 64) as u64;
        for candidate in &self.0 {
            match before.checked_sub(candidate.mass) {
                Some(rest) => before = rest,
                None => return candidate.token,
            }
        }
        self.0[0].token
    }

    fn mass(&self) -> u64 {
        self.0.iter().map(|candidate| candidate.mass).sum()
    }

    /// Keeps the candidates within the smallest distance that covers `fraction` of the mass.
    fn keep_nearest(&mut self, fraction: f64, distance: impl Fn(&Candidate) -> f32) {
        // Distances are not negative, so their bits are in the same order.
        let distance = |candidate: &Candidate| distance(candidate).to_bits();
        let mut entries: Vec<_> = self.0.iter().map(|one| (distance(one), one.mass)).collect();
        let mut wanted = (fraction * self.mass() as f64).ceil() as u64;
        let mut undecided = &mut entries[..];
        while undecided.len() > 1 {
            let middle = undecided.len() / 2;
            undecided.select_nth_unstable_by_key(middle, |&(distance, _)| distance);
            let (nearer, further) = undecided.split_at_mut(middle);
            let mass: u64 = nearer.iter().map(|(_, mass)| mass).sum();
            (undecided, wanted) =
                if mass >= wanted { (nearer, wanted) } else { (further, wanted - mass) };
        }
        let cut = undecided[0].0;
        self.0.retain(|candidate| distance(candidate) <= cut);
    }
}

/// This takes one pass, in which few scores are large enough to be looked at twice.
fn kth_largest(scores: &[f32], k: usize) -> f32 {
    let k = k.clamp(1, scores.len());
    let cut_down = |best: &mut Vec<f32>| {
        let kth = *best.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1;
        best.truncate(k);
        kth
    };
    let (mut best, mut kth) = (scores[..k].to_vec(), f32::NEG_INFINITY);
    for &score in &scores[k..] {
        if score > kth {
            best.push(score);
            if best.len() == 2 * k {
                kth = cut_down(&mut best);
            }
        }
    }
    cut_down(&mut best)
}
