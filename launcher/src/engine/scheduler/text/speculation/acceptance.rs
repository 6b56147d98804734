//! Estimates of how often a draft is right, given that those before it were.

use std::iter::successors;

use crate::engine::DraftCounts;

/// How many outcomes a first guess counts for, and how many an estimate remembers.
const PRIOR_WEIGHT: f32 = 2.0;
const MAX_WEIGHT: f32 = 20.0;
/// The first guess for a drafter.
const DRAFTER_PRIOR: f32 = 0.7;
/// A source that is not used is tried again after this many tokens. Each failure doubles that.
const FIRST_RETRY_TOKENS: usize = 32;
const MAX_RETRY_TOKENS: usize = 512;

/// A moving average of outcomes.
#[derive(Clone, Copy)]
pub struct Acceptance {
    pub chance: f32,
    weight: f32,
}

impl Acceptance {
    pub fn new(prior: f32) -> Self {
        Self { chance: prior, weight: PRIOR_WEIGHT }
    }

    pub fn record(&mut self, was_right: bool) {
        self.weight = (self.weight + 1.0).min(MAX_WEIGHT);
        self.chance += (f32::from(was_right) - self.chance) / self.weight;
    }
}

/// For a source that is seen to be right or wrong only when its drafts are checked.
pub struct CheckedAcceptance {
    estimate: Acceptance,
    /// The text's length now, and at the last check.
    length: usize,
    checked_length: usize,
    retry_tokens: usize,
}

impl Default for CheckedAcceptance {
    fn default() -> Self {
        let estimate = Acceptance::new(DRAFTER_PRIOR);
        Self { estimate, length: 0, checked_length: 0, retry_tokens: FIRST_RETRY_TOKENS }
    }
}

impl CheckedAcceptance {
    /// When a retry is due, the first draft alone is rated as that of a new task.
    pub fn chances(&mut self, length: usize, count: usize) -> Vec<f32> {
        self.length = length;
        let chance = self.estimate.chance;
        let first = if self.is_retry_due() { chance.max(DRAFTER_PRIOR) } else { chance };
        let later = successors(Some(chance * chance), |earlier| Some(earlier * chance));
        [first].into_iter().chain(later).take(count).collect()
    }

    pub fn record(&mut self, DraftCounts { drafted_tokens, accepted_tokens }: DraftCounts) {
        if self.is_retry_due() && self.checked_length > 0 {
            // The text has moved on, so earlier outcomes say little.
            self.estimate.weight = PRIOR_WEIGHT;
            self.retry_tokens = (2 * self.retry_tokens).min(MAX_RETRY_TOKENS);
        }
        self.checked_length = self.length;
        for _ in 0..accepted_tokens {
            self.estimate.record(true);
            self.retry_tokens = FIRST_RETRY_TOKENS;
        }
        if accepted_tokens < drafted_tokens.max(1) {
            self.estimate.record(false);
        }
    }

    fn is_retry_due(&self) -> bool {
        self.length - self.checked_length >= self.retry_tokens
    }
}
