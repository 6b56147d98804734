//! The tokens that a task has generated, against which its replays are checked.
//!
//! After a fault they are decoded again, since a prefill over them would give different results.

use crynux_protocol::job::Token;
use crynux_protocol::step::BeamHypothesis;

/// The token that one step gave each row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepTokens {
    pub tokens: Vec<Token>,
    /// In a beam search, the row that each token continues.
    pub parents: Option<Vec<u32>>,
}

#[derive(Debug, Default)]
pub struct TokenLog {
    steps: Vec<StepTokens>,
    /// How many steps the current run has given.
    cursor: usize,
}

/// How a step compares with the same step of an earlier run.
#[derive(Debug, PartialEq, Eq)]
pub enum Replay {
    New,
    /// The step equals the earlier one, which has been streamed already.
    Matched,
    Diverged,
}

impl TokenLog {
    pub fn record(&mut self, step: StepTokens) -> Replay {
        self.cursor += 1;
        match self.steps.get(self.cursor - 1) {
            Some(earlier) if *earlier == step => Replay::Matched,
            Some(_) => Replay::Diverged,
            None => {
                self.steps.push(step);
                Replay::New
            }
        }
    }

    pub fn rewind(&mut self) {
        self.cursor = 0;
    }

    /// How many steps any run has given.
    pub fn steps(&self) -> usize {
        self.steps.len()
    }

    pub fn tokens(&self, step: usize) -> &[Token] {
        &self.steps[step].tokens
    }

    pub fn steps_in_this_run(&self) -> usize {
        self.cursor
    }

    /// The current run's latest step.
    pub fn latest(&self) -> Option<&StepTokens> {
        self.steps.get(self.cursor.checked_sub(1)?)
    }

    pub fn rows(&self) -> Vec<Vec<Token>> {
        let count = self.steps.first().map_or(0, |step| step.tokens.len());
        (0..count).map(|row| self.steps.iter().map(|step| step.tokens[row]).collect()).collect()
    }

    /// Each hypothesis's tokens, padded to one length. `None` if one has no path through the log.
    pub fn backtrack(
        &self,
        hypotheses: &[BeamHypothesis],
        pad_token: Token,
    ) -> Option<Vec<Vec<Token>>> {
        let longest = hypotheses.iter().map(|hypothesis| hypothesis.length as usize).max()?;
        let row = |&BeamHypothesis { length, mut parent, token }: &BeamHypothesis| {
            let mut row = Vec::new();
            if let Some(earlier) = (length as usize).checked_sub(1) {
                row.push(token);
                for step in self.steps.get(..earlier)?.iter().rev() {
                    row.push(*step.tokens.get(parent as usize)?);
                    parent = *step.parents.as_ref()?.get(parent as usize)?;
                }
            }
            row.reverse();
            Some(row)
        };
        let mut rows: Vec<Vec<Token>> = hypotheses.iter().map(row).collect::<Option<_>>()?;
        rows.iter_mut().for_each(|row| row.resize(longest, pad_token));
        Some(rows)
    }
}
