//! A task's place in its grammar, and the masks that follow from it.

use std::sync::Arc;

use crynux_protocol::job::{Job, Token};
use crynux_protocol::mask::TokenMask;

use crate::engine::EngineError;

/// One row's place in a grammar. Its results may depend only on the tokens that it was given, and
/// its errors quote none of them.
pub trait TokenMatcher: Send {
    /// A copy that shares nothing that changes.
    fn fork(&self) -> Box<dyn TokenMatcher>;
    /// Takes a token that was allowed.
    fn advance(&mut self, token: Token) -> Result<(), String>;
    /// The tokens that may come next, as the words of a [`TokenMask`].
    fn allowed(&mut self) -> Result<Vec<u32>, String>;
}

/// A task's matchers, and its bans. Those are applied here and not on the ranks, since only here
/// can it be seen that they leave no token.
pub struct RowMatchers {
    /// Until the first mask.
    start: Option<Box<dyn TokenMatcher>>,
    row_count: usize,
    /// Forked for the first mask. A row that has ended has none.
    rows: Vec<Option<Box<dyn TokenMatcher>>>,
    banned: Arc<[Token]>,
    eos_tokens: Vec<Token>,
    /// How many more tokens must come before an EOS token, if the grammar has any to give.
    min_tokens: usize,
}

impl RowMatchers {
    /// Makes `job` a masked one, and takes its rules. Those that force a token or ban a repetition
    /// are dropped, since they would break the grammar.
    pub fn new(start: Box<dyn TokenMatcher>, job: &mut Job) -> Self {
        let banned = job.sampling.banned_tokens().collect();
        let rules = std::mem::take(&mut job.sampling.rules);
        job.sampling.is_masked = true;
        Self {
            start: Some(start),
            row_count: job.rows,
            rows: Vec::new(),
            banned,
            eos_tokens: job.eos_tokens.clone(),
            min_tokens: rules.min_length.saturating_sub(job.prompt.len()),
        }
    }

    /// A copy of matchers that have given a mask.
    pub(super) fn fork(&self) -> Self {
        let rows = self.rows.iter().map(|row| row.as_ref().map(|row| row.fork())).collect();
        let (banned, eos_tokens) = (self.banned.clone(), self.eos_tokens.clone());
        Self { start: None, rows, banned, eos_tokens, ..*self }
    }

    /// Each row's next mask. `tokens` are those of the step before, and none for the first.
    pub(super) fn next_masks(&mut self, tokens: &[Token]) -> Result<Vec<TokenMask>, EngineError> {
        if let Some(start) = self.start.take() {
            self.rows.resize_with(self.row_count, || Some(start.fork()));
        }
        self.min_tokens = self.min_tokens.saturating_sub(tokens.len().min(1));
        for (row, token) in self.rows.iter_mut().zip(tokens) {
            row.take_if(|_| self.eos_tokens.contains(token));
            row.iter_mut().try_for_each(|row| row.advance(*token)).map_err(EngineError::Grammar)?;
        }
        let masks = self.rows.iter_mut().map(|row| {
            // The ranks pad a row that has ended, whatever it samples.
            let Some(row) = row else { return Ok(TokenMask::Only(vec![0])) };
            let allowed = row.allowed().map_err(EngineError::Grammar)?;
            let allowed = without(allowed, &self.banned).ok_or(EngineError::AllTokensBanned)?;
            let going_on =
                (self.min_tokens > 0).then(|| without(allowed.clone(), &self.eos_tokens));
            Ok(TokenMask::from_words(&going_on.flatten().unwrap_or(allowed)))
        });
        masks.collect()
    }
}

/// `None` if no token is left.
fn without(mut words: Vec<u32>, tokens: &[Token]) -> Option<Vec<u32>> {
    for token in tokens {
        if let Some(word) = words.get_mut(*token as usize / 32) {
            *word &= !(1 << (token % 32));
        }
    }
    words.iter().any(|&word| word != 0).then_some(words)
}
