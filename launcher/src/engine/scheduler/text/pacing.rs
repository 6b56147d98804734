//! How much prefill may run between two decode steps.
//!
//! The scheduler reads no clock, so time is estimated from the arithmetic, in the time that one
//! token takes at the start of a prompt.

use crynux_protocol::description::Description;
use crynux_protocol::step::PAGE_TOKENS;

/// A pass reads all the weights, however few its tokens. It counts as this share of a whole chunk.
const MAX_PASSES_PER_DECODE: usize = 8;

pub struct Pacing {
    /// What may be spent between two decode steps: the time of a prompt's first chunk.
    budget: usize,
    /// The position at which a token's attention takes as long as its matmuls.
    break_even: usize,
    spent: usize,
    /// Whether the oldest task had the last turn. It alternates with the one that has least to do,
    /// so a short prompt does not wait for a long one, and a long one is never starved.
    was_oldest: bool,
}

impl Pacing {
    pub fn new(chunk_tokens: usize, break_even: usize) -> Self {
        Self { budget: chunk_tokens, break_even: break_even.max(1), spent: 0, was_oldest: false }
    }

    /// The length of a chunk from `position` that holds running streams up no longer than a
    /// prompt's first chunk does. It is only ever halved, since the lengths in between leave the
    /// last wave of a matmul's or of attention's blocks partly empty.
    pub fn chunk_beside_streams(&self, position: usize) -> usize {
        let mut tokens = self.budget;
        while self.cost(position, tokens) > self.budget
            && tokens / 2 >= self.least_cost().max(PAGE_TOKENS)
        {
            tokens = tokens / 2 / PAGE_TOKENS * PAGE_TOKENS;
        }
        tokens
    }

    pub fn cost(&self, position: usize, tokens: usize) -> usize {
        (tokens + tokens * position / self.break_even).max(self.least_cost())
    }

    /// Whether a decode step is due before a pass of this cost.
    pub fn is_decode_due(&self, cost: usize) -> bool {
        self.spent > 0 && self.spent + cost > self.budget
    }

    pub fn is_oldest_next(&self) -> bool {
        !self.was_oldest
    }

    pub fn on_pass(&mut self, cost: usize) {
        self.spent = self.spent.saturating_add(cost);
        self.was_oldest = !self.was_oldest;
    }

    pub fn on_decode(&mut self) {
        self.spent = 0;
    }

    fn least_cost(&self) -> usize {
        self.budget / MAX_PASSES_PER_DECODE
    }
}

/// See [`Pacing::break_even`]. Sliding windows and linear attention take the same at any position.
pub fn break_even(model: &Description) -> usize {
    let in_layers = model.tensors_with(0..model.layers.len());
    let in_layers = in_layers.iter().filter(|tensor| tensor.id.layer.is_some());
    let multiplied: usize = in_layers
        .map(|tensor| {
            let weights = tensor.shape.iter().product::<usize>();
            let experts = model.experts.filter(|_| tensor.id.part.is_of_expert());
            experts.map_or(weights, |experts| weights * experts.active / experts.count)
        })
        .sum();
    let full = model.layers.iter().filter(|layer| layer.window.is_none() && !layer.is_linear);
    let per_position = 2 * model.heads * model.head_dim * full.count();
    // Attention's kernel runs at a lower rate than the matmuls do.
    (multiplied * 3 / 4).checked_div(per_position).unwrap_or(u32::MAX as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_shrink_as_attention_grows_and_keep_within_the_budget() {
        let pacing = Pacing::new(2048, 24_000);
        let positions = [0, 2048, 24_000, 100_000, 1_000_000];
        assert_eq!(
            positions.map(|at| pacing.chunk_beside_streams(at)),
            [2048, 1024, 1024, 256, 256]
        );
        for position in &positions[..4] {
            assert!(pacing.cost(*position, pacing.chunk_beside_streams(*position)) <= 2048);
        }
        assert_eq!([64, 192].map(|it| Pacing::new(it, 100).chunk_beside_streams(5000)), [64, 64]);
    }
}
