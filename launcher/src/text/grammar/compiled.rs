//! A compiled grammar, and its matcher for the engine.

use std::fmt;
use std::sync::Arc;

use crynux_protocol::job::Token;
use llguidance::Matcher;
use llguidance::api::{StopReason, TopLevelGrammar};

use super::{GrammarError, GrammarVocabulary};
use crate::engine::TokenMatcher;

/// For all of a request's schemas together, without their annotations.
const MAX_LARK_BYTES: usize = 1 << 20;
/// llguidance recurses on each property and reference, and a stack overflow would end the process.
const COMPILER_STACK_BYTES: usize = 64 << 20;
const MAX_MESSAGE_CHARS: usize = 300;

/// Clones share the matcher at the start of an answer, which is never advanced.
#[derive(Clone)]
pub struct Grammar(Arc<Matcher>);

/// Leaves the rules out, since they may quote a request.
impl fmt::Debug for Grammar {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Grammar").finish_non_exhaustive()
    }
}

impl Grammar {
    /// It blocks, usually for milliseconds.
    pub fn compile(vocabulary: &GrammarVocabulary, lark: &str) -> Result<Self, GrammarError> {
        if lark.len() > MAX_LARK_BYTES {
            return Err(GrammarError::TooLarge { limit: MAX_LARK_BYTES, unit: "bytes of grammar" });
        }
        let compile = || {
            let parser = vocabulary.0.create_parser(TopLevelGrammar::from_lark(lark.into()));
            let mut matcher = Matcher::new(Ok(parser.map_err(summary)?));
            // A grammar that allows no first token is refused now.
            matcher.compute_mask_or_eos().map_err(failure)?;
            Ok(Self(Arc::new(matcher)))
        };
        let compiled = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            let thread = thread.spawn_scoped(scope, compile).map_err(summary)?;
            thread.join().unwrap_or_else(|_| Err("the compiler has panicked".into()))
        });
        compiled.map_err(GrammarError::Invalid)
    }

    /// For a job that ends at `eos_tokens`.
    pub fn matcher(&self, eos_tokens: &[Token]) -> Box<dyn TokenMatcher> {
        Box::new(RowMatcher { matcher: (*self.0).clone(), eos_tokens: eos_tokens.into() })
    }
}

#[cfg(test)]
impl Grammar {
    /// Whether an answer may be these tokens and then end. They need not include the EOS token.
    pub fn accepts(&self, tokens: &[Token]) -> bool {
        self.after(tokens).is_some_and(|mut row| row.is_complete())
    }

    /// Whether an answer may start with these tokens.
    pub fn allows_prefix(&self, tokens: &[Token]) -> bool {
        self.after(tokens).is_some()
    }

    /// Goes by the masks, as decoding does.
    fn after(&self, tokens: &[Token]) -> Option<RowMatcher> {
        let mut row = RowMatcher { matcher: self.0.deep_clone(), eos_tokens: Vec::new() };
        for &token in tokens {
            let word = *row.allowed().ok()?.get(token as usize / 32)?;
            (word >> (token % 32) & 1 == 1).then(|| row.advance(token))?.ok()?;
        }
        Some(row)
    }
}

struct RowMatcher {
    matcher: Matcher,
    eos_tokens: Vec<Token>,
}

impl RowMatcher {
    fn is_complete(&mut self) -> bool {
        self.matcher.is_accepting().unwrap_or(false)
    }
}

impl TokenMatcher for RowMatcher {
    /// A shared lexer would make one row's limits depend on what the others had cached.
    fn fork(&self) -> Box<dyn TokenMatcher> {
        Box::new(Self { matcher: self.matcher.deep_clone(), eos_tokens: self.eos_tokens.clone() })
    }

    fn advance(&mut self, token: Token) -> Result<(), String> {
        // A job that ignores EOS tokens goes on with more of them.
        if self.matcher.is_stopped() && !self.matcher.is_error() {
            return Ok(());
        }
        self.matcher.consume_token(token).map_err(failure)
    }

    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        let mut mask = self.matcher.compute_mask_or_eos().map_err(failure)?;
        let (tokens, is_complete) = (self.matcher.tok_env().map_err(failure)?, self.is_complete());
        let trie = tokens.tok_trie();
        for &token in &self.eos_tokens {
            if (token as usize) < trie.vocab_size() && !trie.eos_tokens().contains(&token) {
                mask.set(token as usize, is_complete);
            }
        }
        Ok(mask.as_slice().into())
    }
}

/// llguidance's own message may quote the answer.
fn failure(error: impl fmt::Display) -> String {
    let message = error.to_string().to_lowercase();
    let why = if message.starts_with(&StopReason::NoExtensionBias.to_string().to_lowercase()) {
        "no token of the vocabulary can continue the answer"
    } else if message.starts_with("lexer error") || message.starts_with("parser error") {
        "it needs more work for one token than the limit allows; simplify its patterns and choices"
    } else {
        "the parser could not take the answer's last token"
    };
    why.into()
}

/// The first line of a compiler's error, without its place in a grammar that the user never saw.
fn summary(error: impl fmt::Display) -> String {
    let message = format!("{error:#}");
    // An assertion is all that guards the width of llguidance's symbol ids.
    if message.contains("symbols.len()") {
        return format!("its grammar is over the limit of {} symbols", u16::MAX);
    }
    let line = message.lines().next().unwrap_or_default();
    let placed = line.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    let what = placed.map_or(line, |(_, what)| what);
    what.trim_start_matches("failed to compile JSON schema: ")
        .chars()
        .take(MAX_MESSAGE_CHARS)
        .collect()
}
