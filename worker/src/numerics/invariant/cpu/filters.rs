//! Top-k, top-p, min-p and typical-p. Each filter finds its cut by selection, in linear time, and
//! keeps all tokens that tie there.

use crynux_protocol::job::{SamplingFilters, Token};

use super::math;
use super::noise::{Noise, exponential};
use super::simd::Simd;

/// The mass of the likeliest token. Masses are integers, so the order of a sum does not matter.
const MAX_MASS: f32 = (1u64 << 40) as f32;
/// A token further than this below the likeliest has no mass.
const MAX_GAP: f32 = 28.0;
/// Masses are computed this many at a time, unless none of the tokens is kept.
const CHUNK_TOKENS: usize = 64;

/// The tokens that have mass and pass the filters, in order of id. There is always one.
pub struct Candidates(Vec<Candidate>);

#[derive(Clone, Copy, Default)]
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
        let mut candidates = Self::at_least(&scores, least.max(largest - MAX_GAP), largest);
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

    #[inline(always)]
    fn at_least(scores: &[f32], least: f32, largest: f32) -> Self {
        let (mut candidates, mut masses) = (Vec::new(), [0.0; CHUNK_TOKENS]);
        for (first, scores) in (0..).step_by(CHUNK_TOKENS).zip(scores.chunks(CHUNK_TOKENS)) {
            if !scores.iter().fold(false, |found, &score| found | (score >= least)) {
                continue;
            }
            for (mass, score) in masses.iter_mut().zip(scores) {
                *mass = math::exp(score - largest) * MAX_MASS;
            }
            // Each token is written and only some are counted, since a branch would be mispredicted.
            let mut count = candidates.len();
            candidates.resize(count + scores.len(), Candidate::default());
            for ((token, &score), mass) in (first..).zip(scores).zip(masses) {
                candidates[count] = Candidate { token, gap: largest - score, mass: mass as u64 };
                count += usize::from((score >= least) & (mass >= 1.0));
            }
            candidates.truncate(count);
        }
        Self(candidates)
    }

    /// Draws by Gumbel-max: the token whose exponential noise, divided by its mass, is least. Each
    /// token has noise of its own, so similar distributions mostly give the same token.
    pub fn pick(&self, noise: Noise) -> Token {
        let (mut winner, mut least) = (0, f64::INFINITY);
        for &Candidate { token, mass, .. } in &self.0 {
            let (uniform, mass) = (noise.uniform(token), mass as i64 as f64);
            // The exponential noise is larger than the uniform, so few tokens need a logarithm.
            if uniform < least * mass && exponential(uniform) / mass < least {
                (winner, least) = (token, exponential(uniform) / mass);
            }
        }
        winner
    }

    #[cfg(test)]
    pub fn tokens(&self) -> Vec<Token> {
        self.0.iter().map(|candidate| candidate.token).collect()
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
