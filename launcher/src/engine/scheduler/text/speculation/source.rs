//! The interface of a source of drafts, and the two sources whose chances are known only from the
//! drafts that were checked.

use crynux_protocol::draft::MAX_DRAFTS;
use crynux_protocol::job::Token;

use super::acceptance::CheckedAcceptance;
use crate::engine::DraftCounts;

/// A task's prompt, and the tokens that it has generated so far.
#[derive(Default)]
pub struct Text {
    pub tokens: Vec<Token>,
    pub prompt_length: usize,
}

pub trait DraftSource: Send {
    /// For each draft that it could give after `text`, the chance that it is accepted. `text` only
    /// grows from one call to the next.
    fn chances(&mut self, text: &Text) -> Vec<f32>;
    /// Whether [`Self::drafts`] can be asked without a step on the ranks first.
    fn is_ready(&self) -> bool {
        true
    }
    /// At most `count` drafts, for the text that [`Self::chances`] was last given.
    fn drafts(&self, text: &Text, count: usize) -> Vec<Token>;
    fn on_checked(&mut self, _counts: DraftCounts) {}
}

/// A draft model or a prediction head.
#[derive(Default)]
pub struct RankDrafter {
    acceptance: CheckedAcceptance,
    /// What the ranks have drafted for the task's next span.
    pub delivered: Option<Vec<Token>>,
}

impl DraftSource for RankDrafter {
    fn chances(&mut self, text: &Text) -> Vec<f32> {
        let count = self.delivered.as_ref().map_or(MAX_DRAFTS, Vec::len);
        self.acceptance.chances(text.tokens.len(), count)
    }

    fn is_ready(&self) -> bool {
        self.delivered.is_some()
    }

    fn drafts(&self, _: &Text, count: usize) -> Vec<Token> {
        self.delivered.iter().flatten().copied().take(count).collect()
    }

    fn on_checked(&mut self, counts: DraftCounts) {
        self.acceptance.record(counts);
    }
}

/// A benchmark's drafts. The scheduler learns how good they are as it does for a drafter's.
pub struct Script {
    acceptance: CheckedAcceptance,
    tokens: Vec<Token>,
}

impl Script {
    pub fn new(tokens: Vec<Token>) -> Self {
        Self { acceptance: CheckedAcceptance::default(), tokens }
    }
}

impl DraftSource for Script {
    fn chances(&mut self, text: &Text) -> Vec<f32> {
        self.acceptance.chances(text.tokens.len(), self.drafts(text, MAX_DRAFTS).len())
    }

    fn drafts(&self, text: &Text, count: usize) -> Vec<Token> {
        let generated = text.tokens.len() - text.prompt_length;
        self.tokens.iter().skip(generated).take(count).copied().collect()
    }

    fn on_checked(&mut self, counts: DraftCounts) {
        self.acceptance.record(counts);
    }
}
