//! A `Work::Draft`: the drafter catches up, and then drafts a token for each task in every round.

use crynux_protocol::draft::{DraftRequest, MAX_DRAFTING_TASKS};
use crynux_protocol::job::Token;
use crynux_protocol::plan::Pool;
use crynux_protocol::step::{BATCH_ROWS, TaskId};
use tch::Tensor;

use super::{Drafter, DrafterTask, unknown};
use crate::collective::Group;
use crate::decoder::{RecordedLogits, SampledTokens};
use crate::error::{Error, Result};
use crate::nn::{copy_of, stack};
use crate::numerics::invariant::backend::{Backend, Draw, PassOptions, PassOutput, RowSpan};
use crate::numerics::invariant::blocks::BlockTable;
use crate::sys::host_memory::bytes;

/// A task, and the position whose draw the model would make from logits like the drafter's.
pub type DraftPosition = (TaskId, usize);

/// A task that is out of the map while the step runs.
struct Drafting<B: Backend> {
    id: TaskId,
    task: DrafterTask<B>,
    /// The tokens that no pass has taken yet, and the position of the first.
    inputs: Vec<Token>,
    position: usize,
    /// For a prediction head, the state that goes with each of the inputs.
    hidden: Option<Tensor>,
    wanted: usize,
    drafts: Vec<Token>,
    /// The drafts' logits, if the job keeps them.
    logits: Vec<u8>,
    /// The row's own recurrent state, while drafts advance a copy.
    state: Option<BlockTable>,
}

impl<B: Backend> Drafter<B> {
    /// `draw` gives a token for each row of logits, or a negative one.
    pub fn draft(
        &mut self,
        group: &Group,
        requests: &[DraftRequest],
        mut draw: impl FnMut(&[DraftPosition], &Tensor) -> Result<Vec<i64>>,
    ) -> Result<Vec<SampledTokens>> {
        let mut all = requests.iter().map(|it| self.begin(it)).collect::<Result<Vec<_>>>()?;
        self.catch_up(group, &mut all)?;
        while all.iter().any(|it| !it.inputs.is_empty()) {
            self.round(group, &mut all, &mut draw)?;
        }
        all.into_iter().filter_map(|drafting| self.end(drafting).transpose()).collect()
    }

    fn begin(&mut self, request: &DraftRequest) -> Result<Drafting<B>> {
        let &DraftRequest { task: id, first: position, count: wanted, .. } = request;
        let mut task = self.tasks.remove(&id).ok_or_else(|| unknown(id))?;
        let inputs = request.tokens.clone();
        let before = || task.hidden.take(position - 1..position - 1 + inputs.len());
        let hidden = self.stage.model.is_prediction_head.then(before).transpose()?;
        let (drafts, logits, state) = Default::default();
        Ok(Drafting { id, task, inputs, position, hidden, wanted, drafts, logits, state })
    }

    /// Runs all inputs but those of the first round. Each of those gets logits, which take memory
    /// and time, but for a draft model they are cheaper than another pass.
    fn catch_up(&mut self, group: &Group, all: &mut [Drafting<B>]) -> Result<()> {
        let tasks = all.iter().filter(|it| it.wanted > 0).count();
        let is_head = self.stage.model.is_prediction_head;
        let share = if is_head { 1 } else { MAX_DRAFTING_TASKS / tasks.max(1) };
        let backlog = |it: &Drafting<B>| it.inputs.len().saturating_sub(share * it.wanted.min(1));
        while all.iter().any(|it| backlog(it) > 0) {
            let mut room = BATCH_ROWS;
            let counts = all.iter().map(|it| {
                let count = backlog(it).min(room);
                room -= count;
                count
            });
            let counts = Vec::from_iter(counts);
            self.pass(group, all, &counts, true)?;
        }
        Ok(())
    }

    fn round(
        &mut self,
        group: &Group,
        all: &mut [Drafting<B>],
        draw: &mut impl FnMut(&[DraftPosition], &Tensor) -> Result<Vec<i64>>,
    ) -> Result<()> {
        let counts = Vec::from_iter(all.iter().map(|it| it.inputs.len()));
        let output = self.pass(group, all, &counts, false)?;
        let PassOutput { logits, hidden } = output.ok_or_else(no_logits)?;
        let (mut active, mut end) = (Vec::new(), 0);
        for (drafting, count) in all.iter_mut().zip(counts).filter(|&(_, count)| count > 0) {
            end += count as i64;
            let last = |all: &Tensor| all.f_narrow(0, end - 1, 1);
            drafting.hidden = hidden.as_ref().map(last).transpose()?;
            active.push((drafting, last(&logits)?));
        }
        let positions = Vec::from_iter(active.iter().map(|(it, _)| (it.id, it.position - 1)));
        let logits = stack(active.iter().map(|(_, logits)| logits.shallow_clone()).collect())?;
        let tokens = draw(&positions, &logits.ok_or_else(no_logits)?)?;
        let mut drawn = active.into_iter().zip(tokens);
        drawn.try_for_each(|((drafting, logits), token)| drafting.push(token, &logits))
    }

    /// Runs this many of each task's inputs.
    fn pass(
        &mut self,
        group: &Group,
        all: &mut [Drafting<B>],
        counts: &[usize],
        only_fills_cache: bool,
    ) -> Result<Option<PassOutput>> {
        let (mut spans, mut hidden) = (Vec::new(), Vec::new());
        for (drafting, &count) in all.iter_mut().zip(counts).filter(|&(_, &count)| count > 0) {
            if let Some(own) = &mut drafting.hidden {
                hidden.push(own.f_narrow(0, 0, count as i64)?);
                *own = own.f_slice(0, count as i64, None, 1)?;
            }
            let first = drafting.position - self.shift();
            drafting.position += count;
            spans.push(RowSpan {
                row: &mut drafting.task.row,
                positions: first..first + count,
                tokens: drafting.inputs.drain(..count).map(|it| self.embeddable(it)).collect(),
                constraints: vec![Default::default(); count],
                draw: Draw::Skipped,
                has_drafts: false,
            });
        }
        let hidden = stack(hidden)?;
        let options = PassOptions { images: None, hidden: hidden.as_ref(), only_fills_cache };
        Ok(self.backend.decode(&self.stage, group, &mut spans, options)?.map(|it| it.output))
    }

    fn end(&mut self, drafting: Drafting<B>) -> Result<Option<SampledTokens>> {
        let Drafting { id, mut task, wanted, drafts, logits, state, .. } = drafting;
        state.into_iter().for_each(|state| task.row.blocks[Pool::States] = state);
        self.tasks.insert(id, task);
        let tokens = Tensor::f_from_slice(&Vec::from_iter(drafts.into_iter().map(i64::from)))?;
        let recorded = RecordedLogits { logits, ..Default::default() };
        Ok((wanted > 0).then_some(SampledTokens { task: id, tokens, beams: None, recorded }))
    }
}

impl<B: Backend> Drafting<B> {
    /// Takes a draw, which is the next round's input unless the drafts end with it.
    fn push(&mut self, token: i64, logits: &Tensor) -> Result<()> {
        let (Ok(token), row) = (Token::try_from(token), &mut self.task.row) else { return Ok(()) };
        self.drafts.push(token);
        if row.job.keep_draft_logits {
            self.logits.extend(bytes(&logits.f_to(tch::Device::Cpu)?));
        }
        if self.drafts.len() == self.wanted || row.job.eos_tokens.contains(&token) {
            return Ok(());
        }
        self.inputs.push(token);
        if let Some(state) = row.recurrent_state().filter(|_| self.state.is_none()) {
            let copy = vec![Some(copy_of(state)?.into())];
            self.state = Some(std::mem::replace(&mut row.blocks[Pool::States], copy));
        }
        Ok(())
    }
}

fn no_logits() -> Error {
    Error::fault("the drafter gave no logits")
}
