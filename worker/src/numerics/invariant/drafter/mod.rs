//! A draft model or a prediction head, which follows the model's tasks in a cache of its own.
//!
//! It runs each chunk of a prompt right after the model, so that it shares the prefix cache. It
//! sees generated tokens only in a `Work::Draft`, which `rounds` runs.

mod hidden_states;
mod rounds;

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use crynux_protocol::job::{Job, Token};
use crynux_protocol::span::{BlockCopy, NewBlocks};
use crynux_protocol::step::TaskId;
use tch::Tensor;

use self::hidden_states::HiddenStates;
pub use self::rounds::DraftPosition;
use super::backend::{Backend, PassOptions, Row};
use super::blocks::BlockStore;
use super::stage::Stage;
use crate::collective::Group;
use crate::error::{Error, Result};
use crate::nn::copy_of;

pub struct Drafter<B: Backend> {
    stage: Stage,
    backend: B,
    store: BlockStore,
    tasks: BTreeMap<TaskId, DrafterTask<B>>,
}

/// A task's first row. Only a task that has no other is drafted for.
struct DrafterTask<B: Backend> {
    row: Row<B::State>,
    /// The model's, which a prediction head has yet to take.
    hidden: HiddenStates,
}

impl<B: Backend> Drafter<B> {
    pub fn new(stage: Stage) -> Result<Self> {
        let (backend, (store, tasks)) = (B::new(&stage)?, Default::default());
        Ok(Self { stage, backend, store, tasks })
    }

    /// How many positions before its own a token is cached. A prediction head pairs each token with
    /// the hidden state before it, and takes that one's position.
    fn shift(&self) -> usize {
        usize::from(self.stage.model.is_prediction_head)
    }

    /// The model's vocabulary may be padded further than the drafter's.
    fn embeddable(&self, token: Token) -> Token {
        token.min(self.stage.model.vocab as Token - 1)
    }

    fn task(&mut self, task: TaskId) -> Result<&mut DrafterTask<B>> {
        self.tasks.get_mut(&task).ok_or_else(|| unknown(task))
    }

    pub fn admit(&mut self, task: TaskId, job: &Job) -> Result<()> {
        let mut prompt = Vec::from_iter(job.prompt.iter().map(|&token| self.embeddable(token)));
        // A head's last position is computed again once the first token has been generated.
        prompt.rotate_left(self.shift());
        let job = Job { prompt, sampling: Default::default(), ..job.without_pixels() };
        let state = self.backend.state(&self.stage, &job)?;
        let row = Row { job: Rc::new(job), index: 0, blocks: Default::default(), state };
        self.tasks.insert(task, DrafterTask { row, hidden: HiddenStates::default() });
        Ok(())
    }

    pub fn add_blocks(&mut self, task: TaskId, new_blocks: &[NewBlocks]) -> Result<()> {
        let row = &mut self.tasks.get_mut(&task).ok_or_else(|| unknown(task))?.row;
        let mut own = new_blocks.iter().filter(|new| new.row == 0);
        own.try_for_each(|new| self.store.extend(&self.stage, &mut row.blocks[new.pool], new))
    }

    pub fn copy(&mut self, copy: BlockCopy) -> Result<()> {
        self.store.copy(&self.stage, copy)
    }

    /// `hidden` is what the model gave for the same chunk.
    pub fn prefill(
        &mut self,
        group: &Group,
        task: TaskId,
        positions: &Range<usize>,
        hidden: Option<&Tensor>,
    ) -> Result<()> {
        let row = &mut self.tasks.get_mut(&task).ok_or_else(|| unknown(task))?.row;
        row.prepare_for(positions)?;
        let options = PassOptions { images: None, hidden, only_fills_cache: true };
        self.backend.prefill(&self.stage, group, row, positions, options)?;
        let is_last_chunk = positions.end == row.job.prompt.len();
        let Some(hidden) = hidden.filter(|_| is_last_chunk) else { return Ok(()) };
        // A copy, or the whole chunk's memory would be kept.
        let last = hidden.f_narrow(0, positions.len() as i64 - 1, 1)?;
        self.keep_hidden_states(task, positions.end - 1, copy_of(&last)?)
    }

    /// Takes the model's hidden states of a task's positions from `first` on.
    pub fn keep_hidden_states(&mut self, task: TaskId, first: usize, hidden: Tensor) -> Result<()> {
        self.task(task)?.hidden.push(first, hidden)
    }

    pub fn release(&mut self, task: TaskId) {
        self.tasks.remove(&task);
    }

    pub fn end_generation(&mut self) {
        self.tasks.clear();
        self.store = BlockStore::default();
        self.backend.end_generation();
    }
}

fn unknown(task: TaskId) -> Error {
    Error::fault(format!("task {task} is unknown to the drafter"))
}
