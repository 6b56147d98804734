//! The tokens that a grammar allows at one position of one row.

use serde::{Deserialize, Serialize};

use crate::job::Token;
use crate::step::TaskId;

/// As *words*, bit `token % 32` of word `token / 32` is set for a token that is allowed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TokenMask {
    Only(Vec<Token>),
    /// The words in little-endian bytes.
    Bits(#[serde(with = "serde_bytes")] Vec<u8>),
}

/// The masks for the logits that a task holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskMasks {
    pub task: TaskId,
    /// How many positions it holds, each of which gives an output.
    pub positions: usize,
    /// `[positions, rows]`. It is empty for a rank that does not sample.
    pub masks: Vec<TokenMask>,
}

impl TokenMask {
    /// Whichever form is smaller.
    pub fn from_words(words: &[u32]) -> Self {
        if words.iter().map(|word| word.count_ones() as usize).sum::<usize>() >= words.len() {
            return Self::Bits(words.iter().flat_map(|word| word.to_le_bytes()).collect());
        }
        let used = (0..).step_by(32).zip(words).filter(|&(_, &word)| word != 0);
        let tokens = used.flat_map(|(first, word)| {
            (0..32).filter(move |bit| word >> bit & 1 == 1).map(move |bit| first + bit)
        });
        Self::Only(tokens.collect())
    }

    pub fn allows(&self, token: Token) -> bool {
        match self {
            Self::Only(tokens) => tokens.contains(&token),
            Self::Bits(bytes) => {
                bytes.get(token as usize / 8).is_some_and(|byte| byte >> (token % 8) & 1 == 1)
            }
        }
    }

    /// As many words as a vocabulary takes.
    pub fn words(&self, vocab: usize) -> Vec<u32> {
        let mut words = vec![0; vocab.div_ceil(32)];
        match self {
            Self::Only(tokens) => {
                for &token in tokens.iter().filter(|&&token| (token as usize) < vocab) {
                    words[token as usize / 32] |= 1 << (token % 32);
                }
            }
            Self::Bits(bytes) => {
                for (word, &bytes) in words.iter_mut().zip(bytes.as_chunks().0) {
                    *word = u32::from_le_bytes(bytes);
                }
            }
        }
        words
    }

    /// For each token of a vocabulary, whether it is allowed.
    pub fn flags(&self, vocab: usize) -> impl Iterator<Item = bool> + use<> {
        let words = self.words(vocab);
        (0..vocab).map(move |token| words[token / 32] >> (token % 32) & 1 == 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_give_their_words_back() {
        let (few, many) = ([1 << 31, 0, 2], [u32::MAX, 0, 0x0102_0304]);
        assert_eq!(TokenMask::from_words(&few), TokenMask::Only(vec![31, 65]));
        assert!(matches!(TokenMask::from_words(&many), TokenMask::Bits(_)));
        for words in [few, many] {
            assert_eq!(TokenMask::from_words(&words).words(90), words);
            let mask = TokenMask::from_words(&words);
            assert!((0..100).map(|token| mask.allows(token)).eq(mask.flags(100)));
        }
        assert!(TokenMask::Only(vec![1, 7]).flags(3).eq([false, true, false]));
    }
}
