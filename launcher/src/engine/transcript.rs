//! The tokens that a task has been given, and the check on its reruns.
//!
//! After a fault a job starts again from its seed, since a prefill over its generated tokens would
//! give other bits than decoding them did.

use crynux_protocol::job::Token;

#[derive(Debug, Default)]
pub struct Transcript {
    /// A token a row, for each step.
    steps: Vec<Vec<Token>>,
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
    pub fn enter(&mut self, tokens: &[Token]) -> Entry {
        self.cursor += 1;
        match self.steps.get(self.cursor - 1) {
            Some(earlier) if earlier == tokens => Entry::Replayed,
            Some(_) => Entry::Diverged,
            None => {
                self.steps.push(tokens.to_vec());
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

    /// The current run's latest tokens.
    pub fn latest(&self) -> Option<&[Token]> {
        self.steps.get(self.cursor.checked_sub(1)?).map(Vec::as_slice)
    }

    pub fn rows(&self) -> Vec<Vec<Token>> {
        let count = self.steps.first().map_or(0, Vec::len);
        (0..count).map(|row| self.steps.iter().map(|step| step[row]).collect()).collect()
    }
}
