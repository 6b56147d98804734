//! How much prefill may run between two decode steps. Time is in the unit of [`Costs`].

use std::ops::Range;

use crynux_protocol::step::PAGE_TOKENS;

use super::costs::Costs;
use super::task::PictureTokens;

/// Every pass reads all the weights, so even those of a few tokens must be counted.
const MAX_PASSES_PER_DECODE: usize = 8;

pub struct Pacing {
    costs: Costs,
    /// What may be spent between two decode steps: the time of a prompt's first chunk.
    budget: usize,
    spent: usize,
}

impl Pacing {
    pub fn new(chunk_tokens: usize, costs: Costs) -> Self {
        Self { costs, budget: chunk_tokens, spent: 0 }
    }

    /// Where a chunk from `first` ends if it is to keep within the budget, as far as one can: a
    /// picture is encoded whole.
    pub fn chunk_end(&self, first: usize, pictures: &[PictureTokens]) -> usize {
        // Lengths in between would leave the last wave of a kernel's blocks partly empty.
        let mut tokens = self.budget;
        while self.cost(&(first..first + tokens), pictures) > self.budget && tokens > PAGE_TOKENS {
            let has_pictures = self.encoding_cost(&(first..first + tokens), pictures) > 0;
            if tokens / 2 < self.least_cost() && !has_pictures {
                break;
            }
            tokens = (tokens / 2 / PAGE_TOKENS).max(1) * PAGE_TOKENS;
        }
        first + tokens
    }

    pub fn cost(&self, positions: &Range<usize>, pictures: &[PictureTokens]) -> usize {
        let tokens = self.costs.tokens(positions.start, positions.len());
        (tokens + self.encoding_cost(positions, pictures)).max(self.least_cost())
    }

    /// Whether a decode step is due before a pass of this cost.
    pub fn is_decode_due(&self, cost: usize) -> bool {
        self.spent > 0 && self.spent + cost > self.budget
    }

    pub fn on_pass(&mut self, cost: usize) {
        self.spent = self.spent.saturating_add(cost);
    }

    pub fn on_decode(&mut self) {
        self.spent = 0;
    }

    fn encoding_cost(&self, positions: &Range<usize>, pictures: &[PictureTokens]) -> usize {
        let reached = pictures.iter().filter(|picture| positions.contains(&picture.first));
        reached.map(|picture| self.costs.picture(picture.count)).sum()
    }

    fn least_cost(&self) -> usize {
        self.budget / MAX_PASSES_PER_DECODE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_are_halved_as_attention_grows() {
        let costs = Costs { per_position: 1.0 / 24_000.0, ..Costs::default() };
        let length = |chunk, first| Pacing::new(chunk, costs).chunk_end(first, &[]) - first;
        let lengths = [0, 2048, 24_000, 24_064, 1_000_000].map(|first| length(2048, first));
        assert_eq!(lengths, [2048, 1024, 1024, 512, 256]);
        assert_eq!([64, 192].map(|chunk| length(chunk, 1_000_000)), [64, 64]);
    }

    #[test]
    fn a_chunk_reaches_only_the_pictures_that_it_has_time_to_encode() {
        let pacing = Pacing::new(2048, Costs { per_image_token: 20.0, ..Costs::default() });
        let tiles =
            [600, 666, 732].map(|first| PictureTokens { first, last: first + 63, count: 64 });
        let ends = std::iter::successors(Some(0), |&first| Some(pacing.chunk_end(first, &tiles)));
        assert_eq!(Vec::from_iter(ends.take(5)), [0, 512, 640, 704, 704 + 512]);
    }
}
