//! The masks of a task's next step, and of the steps after each of its drafts.
//!
//! Every draft gets a copy of the matchers, and an accepted one's copy becomes the task's. So the
//! task's matchers see just the calls that they would see without drafts, and reach their limits of
//! work at the same token.

use std::collections::VecDeque;

use crynux_protocol::job::Token;
use crynux_protocol::mask::TokenMask;

use super::matchers::RowMatchers;
use crate::engine::EngineError;

pub struct NextMasks {
    next: Step,
    /// The drafts that `ahead` was computed for.
    drafts: VecDeque<Token>,
    /// The step after each draft, up to the first that cannot be accepted.
    ahead: VecDeque<Step>,
}

struct Step {
    matchers: RowMatchers,
    /// The tokens of the step before, until the matchers have taken them.
    due: Option<Vec<Token>>,
    masks: Result<Vec<TokenMask>, EngineError>,
}

impl Step {
    fn compute(&mut self) {
        if let Some(tokens) = self.due.take() {
            self.masks = self.matchers.next_masks(&tokens);
        }
    }

    /// `None` unless the only row may have `draft` here.
    fn after(&self, draft: Token) -> Option<Self> {
        self.masks.as_ref().ok()?[0].allows(draft).then(|| {
            let mut matchers = self.matchers.fork();
            Self { masks: matchers.next_masks(&[draft]), matchers, due: None }
        })
    }
}

impl From<RowMatchers> for NextMasks {
    fn from(matchers: RowMatchers) -> Self {
        let next = Step { matchers, due: Some(Vec::new()), masks: Ok(Vec::new()) };
        Self { next, drafts: VecDeque::new(), ahead: VecDeque::new() }
    }
}

impl NextMasks {
    pub fn covers(&self, drafts: &[Token]) -> bool {
        self.next.due.is_none() && self.drafts.iter().take(drafts.len()).eq(drafts)
    }

    pub(super) fn compute(&mut self, drafts: Vec<Token>) {
        self.next.compute();
        self.ahead.clear();
        for &draft in &drafts {
            let Some(step) = self.ahead.back().unwrap_or(&self.next).after(draft) else { break };
            self.ahead.push_back(step);
        }
        self.drafts = drafts.into();
    }

    /// Why the next step has no masks.
    pub fn error(&self) -> Option<&EngineError> {
        self.next.masks.as_ref().err()
    }

    /// Each row's mask after this many drafts. Where there is none, no token is ever used.
    pub fn after(&self, drafts: usize) -> Vec<TokenMask> {
        let step = drafts.checked_sub(1).map_or(Some(&self.next), |index| self.ahead.get(index));
        let masks = step.and_then(|step| step.masks.clone().ok());
        masks.unwrap_or_else(|| vec![TokenMask::Only(vec![0])])
    }

    /// Takes the next step's tokens. Fails if that step had no masks.
    pub fn advance(&mut self, tokens: &[Token]) -> Result<(), EngineError> {
        // A token that its mask does not allow may have equalled a draft.
        self.next.compute();
        self.error().map_or(Ok(()), |error| Err(error.clone()))?;
        let is_accepted = self.drafts.pop_front().is_some_and(|draft| [draft] == tokens);
        match self.ahead.pop_front().filter(|_| is_accepted) {
            Some(step) => self.next = step,
            None => {
                (self.next.due, self.drafts, self.ahead) =
                    (Some(tokens.into()), [].into(), [].into())
            }
        }
        Ok(())
    }
}
