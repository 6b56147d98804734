//! Runs the steps of `invariant`. The spans of a step share as few passes as they fit in.

use std::collections::BTreeMap;

use crynux_protocol::draft::DraftRequest;
use crynux_protocol::mask::TaskMasks;
use crynux_protocol::measure::HostReads;
use crynux_protocol::message::LoadRequest;
use crynux_protocol::span::{NewBlocks, Span};
use crynux_protocol::step::{BATCH_ROWS, TaskId, Work};
use tch::{Kind, Tensor};

use super::backend::{Backend, PassOptions, RowSpan};
use super::blocks::BlockStore;
use super::cpu::Cpu;
use super::cuda::Cuda;
use super::drafter::{DraftPosition, Drafter};
use super::stage::Stage;
use super::task::InvariantTask;
use crate::collective::Group;
use crate::decoder::{Model, SampledTokens};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::nn::{copy_of, stack};
use crate::vision::Tower;
use crate::weights::Loader;

pub fn load(device: Device, request: &LoadRequest, loader: &mut Loader) -> Result<Box<dyn Model>> {
    let (stage, tower) =
        (Stage::load(device, request, loader)?, Tower::load(device, request, loader)?);
    let load_drafter =
        |request| loader.with_other(&request, |loader| stage.load_drafter(&request, loader));
    let drafter = request.of_drafter().map(load_drafter).transpose()?;
    match device {
        Device::Cpu { .. } => Invariant::<Cpu>::boxed(stage, tower, drafter),
        Device::Cuda { .. } => Invariant::<Cuda>::boxed(stage, tower, drafter),
    }
}

struct Invariant<B: Backend> {
    stage: Stage,
    tower: Option<Tower>,
    backend: B,
    store: BlockStore,
    tasks: BTreeMap<TaskId, InvariantTask<B>>,
    drafter: Option<Drafter<B>>,
}

/// The tokens and logits of some positions.
type Drawn = [Tensor; 2];

/// A task that is out of the map while its span runs.
type Running<'a, B> = (&'a Span, InvariantTask<B>);

impl<B: Backend + 'static> Invariant<B> {
    fn boxed(stage: Stage, tower: Option<Tower>, drafter: Option<Stage>) -> Result<Box<dyn Model>> {
        let drafter = drafter.map(Drafter::new).transpose()?;
        let (backend, (store, tasks)) = (B::new(&stage)?, Default::default());
        Ok(Box::new(Self { stage, tower, backend, store, tasks, drafter }))
    }

    fn take(&mut self, task: TaskId) -> Result<InvariantTask<B>> {
        self.tasks.remove(&task).ok_or_else(|| unknown(task))
    }

    fn add_blocks(&mut self, id: TaskId, new_blocks: &[NewBlocks]) -> Result<()> {
        let task = self.tasks.get_mut(&id).ok_or_else(|| unknown(id))?;
        task.add_blocks(&self.stage, &mut self.store, new_blocks)?;
        self.drafter.as_mut().map_or(Ok(()), |drafter| drafter.add_blocks(id, new_blocks))
    }

    fn begin<'a>(&mut self, span: &'a Span) -> Result<Running<'a, B>> {
        self.add_blocks(span.task, &span.new_blocks)?;
        Ok((span, self.take(span.task)?))
    }

    fn prefill(&mut self, group: &Group, span: &Span) -> Result<Vec<SampledTokens>> {
        let (_, mut task) = self.begin(span)?;
        let (row, positions) = (&mut task.rows[0], &span.positions);
        row.prepare_for(positions)?;
        let pictures = task.pictures.as_mut().zip(self.tower.as_ref());
        let images = pictures.map(|(pictures, tower)| pictures.encode(tower, group, positions));
        let options = PassOptions { images: images.transpose()?, ..Default::default() };
        let output = self.backend.prefill(&self.stage, group, row, positions, options)?;
        if let Some((drafter, output)) = self.drafter.as_mut().zip(output.as_ref()) {
            drafter.prefill(group, span.task, positions, output.hidden.as_ref())?;
        }
        task.pictures = task.pictures.take().and_then(|pictures| pictures.after(positions.end));
        if span.outputs() == 0 {
            self.tasks.insert(span.task, task);
            return Ok(Vec::new());
        }
        self.sample(vec![(span, task)], |backend, stage, rows| {
            let Some(output) = &output else { return Ok(None) };
            let logits = output.logits.f_expand([rows.len() as i64, -1], false)?.f_contiguous()?;
            Ok(Some([backend.sample(stage, &logits, rows)?, logits]))
        })
    }

    fn decode(&mut self, group: &Group, spans: &[Span]) -> Result<Vec<SampledTokens>> {
        let tasks = spans.iter().map(|span| self.begin(span)).collect::<Result<Vec<_>>>()?;
        let (rows, mut hidden) = (Vec::from_iter(tasks.iter().map(|it| it.1.rows.len())), vec![]);
        let sampled = self.sample(tasks, |backend, stage, rows| {
            let batch = backend.decode(stage, group, rows, PassOptions::default())?;
            let Some(batch) = batch else { return Ok(None) };
            hidden.extend(batch.output.hidden.as_ref().map(copy_of).transpose()?);
            Ok(Some([batch.tokens, batch.output.logits]))
        })?;
        if let Some((drafter, hidden)) = self.drafter.as_mut().zip(stack(hidden)?) {
            let mut first = 0;
            for (Span { task, positions, .. }, rows) in spans.iter().zip(rows) {
                let own = hidden.f_narrow(0, first as i64, positions.len() as i64)?;
                drafter.keep_hidden_states(*task, positions.start, own)?;
                first += rows * positions.len();
            }
        }
        Ok(sampled)
    }

    /// The drafts are drawn by each task's own sampler, with the random numbers that it will use
    /// for their positions. So they are right wherever the two models are close.
    fn draft(&mut self, group: &Group, requests: &[DraftRequest]) -> Result<Vec<SampledTokens>> {
        requests.iter().try_for_each(|it| self.add_blocks(it.task, &it.new_blocks))?;
        let Self { stage, backend, tasks, drafter, .. } = self;
        let Some(drafter) = drafter else { return Ok(Vec::new()) };
        drafter.draft(group, requests, |positions: &[DraftPosition], logits| {
            let mut all = BTreeMap::from_iter(tasks.iter_mut());
            let span = |(id, position): &DraftPosition| {
                Ok(all.remove(id).ok_or_else(|| unknown(*id))?.trial_span(*position))
            };
            let mut spans = positions.iter().map(span).collect::<Result<Vec<_>>>()?;
            let logits = match stage.model.vocab as i64 - logits.size2()?.1 {
                0 => logits.shallow_clone(),
                missing => logits.f_pad([0, missing], "constant", f64::NEG_INFINITY)?,
            };
            stage.device.download(&backend.sample(stage, &logits, &mut spans)?)
        })
    }

    fn sample_held(&mut self, all: &[TaskMasks]) -> Result<Vec<SampledTokens>> {
        let (mut spans, mut tasks, mut held) = (Vec::new(), Vec::new(), Vec::new());
        for TaskMasks { task, masks, .. } in all {
            let mut task = self.take(*task)?;
            let (span, logits) = task.take_held(masks)?;
            spans.push(span);
            tasks.push(task);
            held.push(logits);
        }
        let (Some(held), mut first) = (stack(held)?, 0) else { return Ok(Vec::new()) };
        self.sample(spans.iter().zip(tasks).collect(), |backend, stage, rows| {
            let positions = rows.iter().map(|row| row.positions.len() as i64).sum();
            let logits = held.f_narrow(0, first, positions)?;
            first += positions;
            Ok(Some([backend.sample(stage, &logits, rows)?, logits]))
        })
    }

    /// Runs the rows of `tasks` through `pass`, a batch at a time, and puts the tasks back.
    fn sample(
        &mut self,
        mut tasks: Vec<Running<B>>,
        mut pass: impl FnMut(&mut B, &Stage, &mut [RowSpan<B::State>]) -> Result<Option<Drawn>>,
    ) -> Result<Vec<SampledTokens>> {
        let needs_logits = tasks.iter().any(|(span, task)| task.needs_logits(span));
        let mut rows =
            Vec::from_iter(tasks.iter_mut().flat_map(|(span, task)| task.row_spans(span)));
        let (mut tokens, mut logits, mut rest) = (Vec::new(), Vec::new(), &mut rows[..]);
        while !rest.is_empty() {
            let batch;
            (batch, rest) = rest.split_at_mut(batch_length(rest)?);
            let drawn = pass(&mut self.backend, &self.stage, batch)?;
            let Some([own_tokens, own_logits]) = drawn else { continue };
            let kept = |tensor| if rest.is_empty() { Ok(tensor) } else { copy_of(&tensor) };
            tokens.push(kept(own_tokens)?);
            logits.extend(needs_logits.then(|| kept(own_logits)).transpose()?);
        }
        let sampled = match stack(tokens)? {
            Some(tokens) => self.split_by_task(&mut tasks, tokens, stack(logits)?)?,
            None => Vec::new(),
        };
        self.tasks.extend(tasks.into_iter().map(|(span, task)| (span.task, task)));
        Ok(sampled)
    }

    fn split_by_task(
        &self,
        tasks: &mut [Running<B>],
        tokens: Tensor,
        logits: Option<Tensor>,
    ) -> Result<Vec<SampledTokens>> {
        // A pass has each row's positions together, and an output has a position's rows.
        let mut order = Vec::new();
        for (span, task) in &*tasks {
            let (first, positions, rows) = (order.len(), span.outputs(), task.rows.len());
            let slot = |index| (first + index % rows * positions + index / rows) as i64;
            order.extend((0..positions * rows).map(slot));
        }
        let order = (!order.is_sorted()).then(|| self.stage.device.upload(order)).transpose()?;
        let in_order = |all: Tensor| match &order {
            Some(order) => all.f_index_select(0, order),
            None => Ok(all),
        };
        let tokens = in_order(tokens)?.f_to_device_(tch::Device::Cpu, Kind::Int64, true, true)?;
        let recorded = logits.as_ref().map(|all| in_order(all.shallow_clone())).transpose()?;

        let (mut sampled, mut first) = (Vec::new(), 0);
        for (span, task) in tasks {
            let count = (span.outputs() * task.rows.len()) as i64;
            let own = |all: &Tensor| all.f_narrow(0, first, count);
            if let Some(logits) = logits.as_ref().filter(|_| span.holds_logits) {
                task.hold(span, &own(logits)?)?;
            } else {
                let logits = recorded.as_ref().map(own).transpose()?;
                sampled.extend(task.outputs(&self.stage, span, &own(&tokens)?, logits)?);
            }
            first += count;
        }
        Ok(sampled)
    }
}

/// How many of the first rows fit in one pass.
fn batch_length<State>(rows: &[RowSpan<State>]) -> Result<usize> {
    let mut positions = 0;
    let fitting = rows.iter().take_while(|row| {
        positions += row.positions.len();
        positions <= BATCH_ROWS
    });
    Some(fitting.count()).filter(|&rows| rows > 0).ok_or_else(|| Error::fault("a span is too long"))
}

fn unknown(task: TaskId) -> Error {
    Error::fault(format!("task {task} is unknown"))
}

impl<B: Backend + 'static> Model for Invariant<B> {
    fn run(&mut self, group: &Group, work: &Work) -> Result<Vec<SampledTokens>> {
        let mut sampled = Vec::new();
        match work {
            Work::Admit { task, job } => {
                self.tasks.insert(*task, InvariantTask::new(&self.stage, &self.backend, job)?);
                self.drafter.as_mut().map(|drafter| drafter.admit(*task, job)).transpose()?;
            }
            Work::Spans(spans) => {
                for spans in spans.chunk_by(|span, next| !span.is_prompt() && !next.is_prompt()) {
                    sampled.extend(match spans {
                        [span] if span.is_prompt() => self.prefill(group, span)?,
                        _ => self.decode(group, spans)?,
                    });
                }
            }
            Work::Sample(tasks) if self.stage.shard.samples => sampled = self.sample_held(tasks)?,
            Work::Sample(_) => {}
            Work::Draft(requests) => sampled = self.draft(group, requests)?,
            Work::Copy(copies) => {
                for &copy in copies {
                    self.store.copy(&self.stage, copy)?;
                    self.drafter.as_mut().map(|drafter| drafter.copy(copy)).transpose()?;
                }
            }
            Work::Release(task) => {
                self.tasks.remove(task);
                self.drafter.iter_mut().for_each(|drafter| drafter.release(*task));
            }
            Work::Prefill { .. } | Work::Decode(_) | Work::Image { .. } => {
                return Err(Error::fault("the step is for another kind of model"));
            }
        }
        Ok(sampled)
    }

    fn end_generation(&mut self) {
        self.tasks.clear();
        self.store = BlockStore::default();
        self.backend.end_generation();
        self.drafter.iter_mut().for_each(Drafter::end_generation);
    }

    fn take_host_reads(&self) -> Result<HostReads> {
        self.backend.take_host_reads()
    }
}
