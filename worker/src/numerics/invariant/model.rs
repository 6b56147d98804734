//! Runs the steps of `invariant`. The spans of a step share as few passes as they fit in.

use std::collections::BTreeMap;

use crynux_protocol::mask::TaskMasks;
use crynux_protocol::message::LoadRequest;
use crynux_protocol::span::Span;
use crynux_protocol::step::{BATCH_ROWS, TaskId, Work};
use tch::{Kind, Tensor};

use super::backend::{Backend, RowSpan, SampledBatch};
use super::blocks::BlockStore;
use super::cpu::Cpu;
use super::cuda::Cuda;
use super::stage::Stage;
use super::task::InvariantTask;
use crate::collective::Group;
use crate::decoder::{Model, SampledTokens};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::vision::Tower;
use crate::weights::Loader;

pub fn load(device: Device, request: &LoadRequest, loader: &mut Loader) -> Result<Box<dyn Model>> {
    let (stage, tower) =
        (Stage::load(device, request, loader)?, Tower::load(device, request, loader)?);
    match device {
        Device::Cpu { .. } => Invariant::<Cpu>::boxed(stage, tower),
        Device::Cuda { .. } => Invariant::<Cuda>::boxed(stage, tower),
    }
}

struct Invariant<B: Backend> {
    stage: Stage,
    tower: Option<Tower>,
    backend: B,
    store: BlockStore,
    tasks: BTreeMap<TaskId, InvariantTask<B>>,
}

/// A task that is out of the map while its span runs.
type Running<'a, B> = (&'a Span, InvariantTask<B>);

impl<B: Backend + 'static> Invariant<B> {
    fn boxed(stage: Stage, tower: Option<Tower>) -> Result<Box<dyn Model>> {
        let (backend, (store, tasks)) = (B::new(&stage)?, Default::default());
        Ok(Box::new(Self { stage, tower, backend, store, tasks }))
    }

    fn take(&mut self, task: TaskId) -> Result<InvariantTask<B>> {
        self.tasks.remove(&task).ok_or_else(|| Error::fault(format!("task {task} is unknown")))
    }

    fn begin<'a>(&mut self, span: &'a Span) -> Result<Running<'a, B>> {
        let mut task = self.take(span.task)?;
        task.add_blocks(&self.stage, &mut self.store, span)?;
        Ok((span, task))
    }

    fn prefill(&mut self, group: &Group, span: &Span) -> Result<Vec<SampledTokens>> {
        let (_, mut task) = self.begin(span)?;
        let (row, positions) = (&mut task.rows[0], &span.positions);
        if let Some(state) = row.recurrent_state().filter(|_| positions.start == 0) {
            let _ = state.shallow_clone().f_zero_()?;
        }
        let pictures = task.pictures.as_mut().zip(self.tower.as_ref());
        let images = pictures.map(|(pictures, tower)| pictures.encode(tower, group, positions));
        let logits =
            self.backend.prefill(&self.stage, group, row, positions, images.transpose()?)?;
        task.pictures = task.pictures.take().and_then(|pictures| pictures.after(positions.end));
        if span.outputs() == 0 {
            self.tasks.insert(span.task, task);
            return Ok(Vec::new());
        }
        self.sample(vec![(span, task)], |backend, stage, rows| {
            let Some(logits) = &logits else { return Ok(None) };
            let logits = logits.f_expand([rows.len() as i64, -1], false)?.f_contiguous()?;
            Ok(Some(SampledBatch { tokens: backend.sample(stage, &logits, rows)?, logits }))
        })
    }

    fn decode(&mut self, group: &Group, spans: &[Span]) -> Result<Vec<SampledTokens>> {
        let tasks = spans.iter().map(|span| self.begin(span)).collect::<Result<_>>()?;
        self.sample(tasks, |backend, stage, rows| backend.decode(stage, group, rows))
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
            Ok(Some(SampledBatch { tokens: backend.sample(stage, &logits, rows)?, logits }))
        })
    }

    /// Runs the rows of `tasks` through `pass`, a batch at a time, and puts the tasks back.
    fn sample(
        &mut self,
        mut tasks: Vec<Running<B>>,
        mut pass: impl FnMut(&mut B, &Stage, &mut [RowSpan<B::State>]) -> Result<Option<SampledBatch>>,
    ) -> Result<Vec<SampledTokens>> {
        let needs_logits = tasks.iter().any(|(span, task)| task.needs_logits(span));
        let mut rows =
            Vec::from_iter(tasks.iter_mut().flat_map(|(span, task)| task.row_spans(span)));
        let (mut tokens, mut logits, mut rest) = (Vec::new(), Vec::new(), &mut rows[..]);
        while !rest.is_empty() {
            let batch;
            (batch, rest) = rest.split_at_mut(batch_length(rest)?);
            let Some(sampled) = pass(&mut self.backend, &self.stage, batch)? else { continue };
            let kept = |tensor: Tensor| match rest.is_empty() {
                true => Ok(tensor),
                false => tensor.f_to_device_(tensor.device(), tensor.kind(), true, true),
            };
            tokens.push(kept(sampled.tokens)?);
            logits.extend(needs_logits.then(|| kept(sampled.logits)).transpose()?);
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

fn stack(mut parts: Vec<Tensor>) -> Result<Option<Tensor>> {
    Ok(if parts.len() > 1 { Some(Tensor::f_cat(&parts, 0)?) } else { parts.pop() })
}

impl<B: Backend + 'static> Model for Invariant<B> {
    fn run(&mut self, group: &Group, work: &Work) -> Result<Vec<SampledTokens>> {
        let mut sampled = Vec::new();
        match work {
            Work::Admit { task, job } => {
                self.tasks.insert(*task, InvariantTask::new(&self.stage, &self.backend, job)?);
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
            Work::Copy(copies) => {
                copies.iter().try_for_each(|&copy| self.store.copy(&self.stage, copy))?;
            }
            Work::Release(task) => drop(self.tasks.remove(task)),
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
    }
}
