//! Which tokens a job's [`TokenRules`] allow next.

use crynux_protocol::job::{Job, Token, TokenRules};
use crynux_protocol::mask::TokenMask;
use crynux_protocol::plan::Transformers;
use tch::Tensor;

use crate::device::Device;
use crate::error::Result;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TokenConstraints {
    /// A grammar's mask. The tokens that it does not allow are removed first.
    pub mask: Option<TokenMask>,
    /// If there are any, these get the logit 0 and all others are removed.
    pub forced: Vec<Token>,
    /// These are removed after `forced` is applied.
    pub banned: Vec<Token>,
}

pub struct Rules {
    rules: TokenRules,
    eos_tokens: Vec<Token>,
    vocab: usize,
    transformers: Transformers,
    /// Each row's tokens so far. Empty if no rule reads them.
    histories: Vec<Vec<Token>>,
}

impl Rules {
    /// `None` for the usual job, which has no rules.
    pub fn of(job: &Job, vocab: usize, transformers: Transformers) -> Option<Self> {
        let rules = job.sampling.rules.clone();
        let reads_history = rules.no_repeat_ngram.is_some() || !rules.bad_words.is_empty();
        let histories = vec![job.prompt.clone(); if reads_history { job.rows } else { 0 }];
        let eos_tokens = job.eos_tokens.clone();
        (rules != TokenRules::default()).then_some(Self {
            rules,
            eos_tokens,
            vocab,
            transformers,
            histories,
        })
    }

    /// Whether [`Self::push`] must be given every step's tokens, which makes the host wait.
    pub fn reads_history(&self) -> bool {
        !self.histories.is_empty()
    }

    pub fn push(&mut self, tokens: &[i64]) {
        for (history, &token) in self.histories.iter_mut().zip(tokens) {
            history.push(token as Token);
        }
    }

    /// Takes back each row's last `count` tokens.
    pub fn forget(&mut self, count: usize) {
        self.histories.iter_mut().for_each(|history| history.truncate(history.len() - count));
    }

    /// Each row takes over the history of its parent.
    pub fn reorder(&mut self, parents: &[i64]) {
        self.histories = parents.iter().map(|&row| self.histories[row as usize].clone()).collect();
    }

    /// The constraints on the next token of a row that holds `length` tokens, prompt included.
    pub fn next(&self, row: usize, length: usize) -> TokenConstraints {
        let rules = &self.rules;
        let forced = rules.forced.iter().rfind(|(at, _)| *at == length);
        let mut next = TokenConstraints { banned: rules.suppressed.clone(), ..Default::default() };
        match forced {
            Some((_, tokens)) => next.forced.clone_from(tokens),
            None if length < rules.min_length => next.banned.extend(&self.eos_tokens),
            None => {}
        }
        if let (None, Some(history)) = (forced, self.histories.get(row)) {
            let ngrams =
                rules.no_repeat_ngram.into_iter().flat_map(|size| history.windows(size.max(1)));
            let words = rules.bad_words.iter().map(Vec::as_slice);
            // 5.14 overlooks a word whose start is the whole sequence.
            let checks_all = self.transformers == Transformers::V5_19;
            let words = words.filter(|word| checks_all || word.len() <= history.len());
            for (last, start) in ngrams.chain(words).filter_map(<[Token]>::split_last) {
                if history.ends_with(start) {
                    next.banned.push(*last);
                }
            }
        }
        if let Some((_, tokens)) = rules.suppressed_at.as_ref().filter(|(at, _)| *at == length) {
            next.banned.extend(tokens);
        }
        next.forced.retain(|&token| (token as usize) < self.vocab);
        next.banned.retain(|&token| (token as usize) < self.vocab);
        next
    }
}

/// For each token of the vocabulary, whether the prompt contains it. This is the initial state of a
/// repetition penalty.
pub fn seen_tokens_mask(prompt: &[Token], vocab: usize, device: Device) -> Result<Tensor> {
    let mut seen = vec![false; vocab];
    prompt.iter().for_each(|&token| seen[token as usize] = true);
    Ok(Tensor::f_from_slice(&seen)?.f_to(device.torch())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(prompt: &[Token], rules: TokenRules) -> Rules {
        let mut job = Job::greedy(prompt.to_vec(), 8);
        (job.sampling.rules, job.eos_tokens) = (rules, vec![9]);
        Rules::of(&job, 10, Transformers::V5_14).unwrap()
    }

    #[test]
    fn history_bans_follow_the_generated_tokens() {
        let bad_words = vec![vec![1, 5], vec![3, 6], vec![77]];
        let mut rules = rules(
            &[1, 2, 3],
            TokenRules { no_repeat_ngram: Some(2), bad_words, ..Default::default() },
        );
        assert_eq!(rules.next(0, 3).banned, [6]);
        rules.push(&[1]);
        assert_eq!(rules.next(0, 4).banned, [2, 5]);
    }

    #[test]
    fn only_5_19_bans_a_word_that_starts_with_the_whole_prompt() {
        let old = rules(&[1], TokenRules { bad_words: vec![vec![1, 5]], ..Default::default() });
        assert!(old.next(0, 1).banned.is_empty());
        assert_eq!(Rules { transformers: Transformers::V5_19, ..old }.next(0, 1).banned, [5]);
    }

    #[test]
    fn a_forced_token_outranks_the_minimum_length() {
        let forced = vec![(4, vec![9])];
        let rules = rules(&[1], TokenRules { min_length: 6, forced, ..Default::default() });
        assert_eq!(rules.next(0, 3), TokenConstraints { banned: vec![9], ..Default::default() });
        assert_eq!(rules.next(0, 4), TokenConstraints { forced: vec![9], ..Default::default() });
        assert_eq!(rules.next(0, 6), TokenConstraints::default());
    }
}
