//! Drafts from the task's own text: what followed the longest earlier match of its last tokens.
//!
//! Every generated token is compared with what would have been drafted for it. So the chances stay
//! up to date at no cost to the ranks, even while nothing is drafted.

use crynux_protocol::draft::MAX_DRAFTS;
use crynux_protocol::job::Token;

use super::acceptance::Acceptance;
use super::source::{DraftSource, Text};

/// Matches are found through their last n-gram of these sizes. The longer finds those that the many
/// recent occurrences of a common pair would hide.
const NGRAM_SIZES: [usize; 2] = [4, 2];
/// How many of the latest occurrences of each are compared.
const MAX_OCCURRENCES: usize = 8;
/// The shortest match of each class, and the first guess of how often such a match goes on.
const CLASSES: [(usize, f32); 8] =
    [(1, 0.2), (2, 0.25), (3, 0.4), (4, 0.5), (6, 0.65), (9, 0.8), (16, 0.9), (32, 0.95)];
const LONGEST_MATCH: usize = 32;
/// A match this long is a copy. After an edit, one is likely to resume this soon after its end.
const COPY_LENGTH: usize = 8;
const RESUME_DISTANCE: usize = 32;
const MIN_BUCKETS: usize = 1 << 12;

pub struct Lookup {
    indexes: [NgramIndex; 2],
    /// How much of the text has been read.
    length: usize,
    best: Option<Match>,
    /// Where the last copy stopped matching, until the text has grown to this length.
    interrupted: Option<(usize, usize)>,
    by_class: [Acceptance; CLASSES.len()],
}

#[derive(Clone, Copy)]
struct Match {
    /// The position of the token that followed it.
    next: usize,
    /// At most [`LONGEST_MATCH`].
    length: usize,
}

/// Hash chains, as in a compressor. An entry is the position after an n-gram, or 0 for none.
struct NgramIndex {
    size: usize,
    latest: Vec<u32>,
    /// For each position, the entry before it in its chain.
    earlier: Vec<u32>,
}

impl NgramIndex {
    /// Adds the n-grams that end within `text`.
    fn extend(&mut self, text: &[Token]) {
        if self.latest.len() < text.len() {
            self.latest = vec![0; text.len().next_power_of_two().max(MIN_BUCKETS)];
            self.earlier.clear();
        }
        for end in self.earlier.len()..=text.len() {
            let ngram = end.checked_sub(self.size).map(|start| &text[start..end]);
            let bucket = ngram.map(|ngram| hash(ngram) % self.latest.len());
            let replace = |bucket: usize| std::mem::replace(&mut self.latest[bucket], end as u32);
            let earlier = bucket.map_or(0, replace);
            self.earlier.push(earlier);
        }
    }

    /// The positions after n-grams that may equal the one before `end`, the latest first.
    fn before(&self, end: usize) -> impl Iterator<Item = usize> {
        let earlier = |&end: &usize| Some(self.earlier[end] as usize).filter(|&end| end > 0);
        std::iter::successors(earlier(&end), earlier).take(MAX_OCCURRENCES)
    }
}

fn hash(ngram: &[Token]) -> usize {
    let mix = |hash: u64, &token| (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (ngram.iter().fold(1, mix) >> 32) as usize
}

fn class_of(length: usize) -> usize {
    CLASSES.partition_point(|&(shortest, _)| shortest <= length) - 1
}

impl Default for Lookup {
    fn default() -> Self {
        let index = |size| NgramIndex { size, latest: Vec::new(), earlier: Vec::new() };
        let by_class = CLASSES.map(|(_, prior)| Acceptance::new(prior));
        Self { indexes: NGRAM_SIZES.map(index), length: 0, best: None, interrupted: None, by_class }
    }
}

impl Lookup {
    /// Takes the last token of `text`, which the indexes must cover.
    fn advance(&mut self, text: &[Token]) {
        let (end, mut continued) = (text.len(), None);
        if let Some(Match { next, length }) = self.best {
            let was_right = text[next] == text[end - 1];
            self.by_class[class_of(length)].record(was_right);
            if was_right {
                continued = Some(next + 1);
            } else if length >= COPY_LENGTH {
                self.interrupted = Some((next, end + RESUME_DISTANCE));
            }
        }
        let interrupted = self.interrupted.filter(|&(_, until)| end < until);
        let resumed = interrupted.map(|(next, _)| next + 1..end.min(next + RESUME_DISTANCE));
        let likely = continued.into_iter().chain(resumed.into_iter().flatten());
        // Of equal matches the first is taken.
        self.best = None;
        for next in likely.chain(self.indexes.iter().flat_map(|index| index.before(end))) {
            let pairs = text[..next].iter().rev().zip(text.iter().rev()).take(LONGEST_MATCH);
            let length = pairs.take_while(|(earlier, later)| earlier == later).count();
            if length > self.best.map_or(0, |best| best.length) {
                self.best = Some(Match { next, length });
            }
        }
    }
}

impl DraftSource for Lookup {
    fn chances(&mut self, Text { tokens, prompt_length }: &Text) -> Vec<f32> {
        self.indexes.iter_mut().for_each(|index| index.extend(tokens));
        for end in (self.length + 1).max(*prompt_length)..=tokens.len() {
            self.advance(&tokens[..end]);
        }
        self.length = tokens.len();
        let lengths = self.best.iter().flat_map(|best| best.length..best.length + MAX_DRAFTS);
        let chances = lengths.scan(1.0, |chance, length| {
            *chance *= self.by_class[class_of(length)].chance;
            Some(*chance)
        });
        chances.collect()
    }

    /// A match that reaches the end of the text repeats, as the text then does.
    fn drafts(&self, text: &Text, count: usize) -> Vec<Token> {
        let following = self.best.map_or(&[][..], |best| &text.tokens[best.next..]);
        following.iter().copied().cycle().take(count).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first chance and five drafts, once `generated` has come token by token.
    fn after(prompt: &[Token], generated: &[Token]) -> (f32, Vec<Token>) {
        let mut lookup = Lookup::default();
        let mut text = Text { tokens: prompt.into(), prompt_length: prompt.len() };
        let mut chances = lookup.chances(&text);
        for &token in generated {
            text.tokens.push(token);
            chances = lookup.chances(&text);
        }
        (chances.first().copied().unwrap_or(0.0), lookup.drafts(&text, 5))
    }

    #[test]
    fn the_longest_match_is_continued_and_repeats_at_the_end() {
        assert_eq!(after(&[1, 2, 3], &[4, 5]), (0.0, vec![]));
        assert_eq!(after(&[1, 2, 3], &[1, 2]).1, [3, 1, 2, 3, 1]);
        let pairs = (100..120).flat_map(|other| [3, 4, other]);
        let prompt = Vec::from_iter((1..12).chain(pairs));
        assert_eq!(after(&prompt, &[1, 2, 3, 4]).1, [5, 6, 7, 8, 9]);
    }

    #[test]
    fn a_copy_resumes_one_token_after_an_edit() {
        let file = Vec::from_iter(0..100);
        let edited = Vec::from_iter((0..40).chain([500, 501, 43]));
        assert_eq!(after(&file, &edited).1, [44, 45, 46, 47, 48]);
    }

    #[test]
    fn matches_are_still_found_when_the_index_has_grown() {
        let generated = Vec::from_iter((10..3 * MIN_BUCKETS as Token).chain([1, 2]));
        assert_eq!(after(&[0, 1, 2, 3, 4, 5, 6, 7], &generated).1, [3, 4, 5, 6, 7]);
    }

    #[test]
    fn chances_follow_what_would_have_been_drafted() {
        let file = Vec::from_iter(0..100);
        assert!(after(&file, &file[..60]).0 > 0.98);
        let misleading = (100..130).flat_map(|other| [other, 1, 2]);
        assert!(after(&[0], &Vec::from_iter(misleading)).0 < 0.03);
    }
}
