//! The hidden states of a task's latest positions, until its prediction head takes them.

use std::collections::VecDeque;
use std::ops::Range;

use crynux_protocol::draft::KEPT_HIDDEN_STATES;
use tch::Tensor;

use crate::error::{Error, Result};
use crate::nn::stack;

/// Runs of consecutive positions, oldest first. Each is a view of the output of one pass, so that
/// a pass needs one copy for all its tasks.
#[derive(Default)]
pub struct HiddenStates(VecDeque<(Range<usize>, Tensor)>);

impl HiddenStates {
    /// Replaces the states from `first` on, which were those of rejected drafts.
    pub fn push(&mut self, first: usize, hidden: Tensor) -> Result<()> {
        let end = first + hidden.size2()?.0 as usize;
        self.0.retain_mut(|(positions, _)| {
            positions.end = positions.end.min(first);
            positions.end + KEPT_HIDDEN_STATES > end
        });
        self.0.push_back((first..end, hidden));
        Ok(())
    }

    /// Also forgets them, and those before.
    pub fn take(&mut self, wanted: Range<usize>) -> Result<Tensor> {
        let mut parts = Vec::new();
        for (positions, hidden) in &self.0 {
            let part = positions.start.max(wanted.start)..positions.end.min(wanted.end);
            if !part.is_empty() {
                let offset = part.start - positions.start;
                parts.push(hidden.f_narrow(0, offset as i64, part.len() as i64)?);
            }
        }
        self.0.retain(|(positions, _)| positions.end > wanted.end);
        let all = stack(parts)?.filter(|all| all.size()[0] as usize == wanted.len());
        all.ok_or_else(|| Error::fault(format!("the hidden states of {wanted:?} are not kept")))
    }
}
