//! The tokens that a task has been given, and the check on its reruns.
//!
//! After a fault a job starts again from its seed, since a prefill over its generated tokens would
//! give other bits than decoding them did.

use crynux_protocol::job::Token;
use crynux_protocol::step::BeamHypothesis;

/// What one step gave each row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    pub tokens: Vec<Token>,
    /// In a beam search, the rows that they continue.
    pub parents: Option<Vec<u32>>,
}

#[derive(Debug, Default)]
pub struct Transcript {
    steps: Vec<Line>,
    /// How many steps the current run has given.
    cursor: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Entry {
    New,
    /// The client has it already.
    Replayed,
    Diverged,
}

impl Transcript {
    pub fn enter(&mut self, line: Line) -> Entry {
        self.cursor += 1;
        match self.steps.get(self.cursor - 1) {
            Some(earlier) if *earlier == line => Entry::Replayed,
            Some(_) => Entry::Diverged,
            None => {
                self.steps.push(line);
                Entry::New
            }
        }
    }

    pub fn rewind(&mut self) {
        self.cursor = 0;
    }

    pub fn steps_in_this_run(&self) -> usize {
        self.cursor
    }

    /// The current run's latest step.
    pub fn latest(&self) -> Option<&Line> {
        self.steps.get(self.cursor.checked_sub(1)?)
    }

    pub fn rows(&self) -> Vec<Vec<Token>> {
        let count = self.steps.first().map_or(0, |step| step.tokens.len());
        (0..count).map(|row| self.steps.iter().map(|step| step.tokens[row]).collect()).collect()
    }

    /// The tokens of a beam search's answers, filled to one length. `None` if one leads nowhere.
    pub fn trace(&self, answers: &[BeamHypothesis], fill: Token) -> Option<Vec<Vec<Token>>> {
        let longest = answers.iter().map(|answer| answer.length as usize).max()?;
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
        let mut rows: Vec<Vec<Token>> = answers.iter().map(row).collect::<Option<_>>()?;
        rows.iter_mut().for_each(|row| row.resize(longest, fill));
        Some(rows)
    }
}
