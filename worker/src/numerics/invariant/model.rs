//! Tasks in flight under `invariant`: their rows are decoded together.

use std::collections::BTreeMap;
use std::rc::Rc;

use crynux_protocol::job::Job;
use crynux_protocol::message::LoadRequest;
use crynux_protocol::step::{BATCH_ROWS, DecodeInput, PAGE_TOKENS, TaskId};
use tch::{Kind, Tensor};

use super::backend::{Backend, Row, SampledBatch};
use super::cpu::Cpu;
use super::cuda::Cuda;
use super::pages::PagePool;
use super::stage::Stage;
use crate::collective::Group;
use crate::decoder::{LogitsRecorder, Model, Rules, SampledTokens};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::nn::ImageFeatures;
use crate::weights::Loader;

pub fn load(device: Device, request: &LoadRequest, loader: &mut Loader) -> Result<Box<dyn Model>> {
    let stage = Stage::load(device, request, loader)?;
    match device {
        Device::Cpu { .. } => Invariant::<Cpu>::boxed(stage),
        Device::Cuda { .. } => Invariant::<Cuda>::boxed(stage),
    }
}

struct Invariant<B: Backend> {
    stage: Stage,
    backend: B,
    pool: PagePool,
    tasks: BTreeMap<TaskId, InvariantTask<B>>,
}

struct InvariantTask<B: Backend> {
    rows: Vec<Row<B::State>>,
    rules: Option<Rules>,
    logits_recorder: LogitsRecorder,
}

impl<B: Backend + 'static> Invariant<B> {
    fn boxed(stage: Stage) -> Result<Box<dyn Model>> {
        let (backend, pool, tasks) = (B::new(&stage)?, PagePool::default(), BTreeMap::new());
        Ok(Box::new(Self { stage, backend, pool, tasks }))
    }

    fn new_row(&self, job: &Rc<Job>, index: usize) -> Result<Row<B::State>> {
        Ok(Row {
            job: job.clone(),
            index,
            position: job.prompt.len() - 1,
            pages: Vec::new(),
            recurrent_state: self.stage.new_recurrent_state()?,
            input_token: None,
            constraints: Default::default(),
            state: self.backend.state(&self.stage, job)?,
        })
    }

    fn grow(&self, row: &mut Row<B::State>) -> Result<()> {
        while self.stage.paged_layers() > 0 && row.pages.len() * PAGE_TOKENS <= row.position {
            row.pages.push(self.pool.take(&self.stage)?);
        }
        Ok(())
    }

    /// Makes another row of the same prompt. Of the pages, only the one still being written is
    /// copied.
    fn fork(&self, first: &Row<B::State>, index: usize) -> Result<Row<B::State>> {
        let mut row = self.new_row(&first.job, index)?;
        let full = first.job.prompt.len() / PAGE_TOKENS;
        row.pages = first.pages.iter().take(full).cloned().collect();
        self.grow(&mut row)?;
        if let (Some(own), Some(source)) = (row.pages.get(full), first.pages.get(full)) {
            own.tensor.shallow_clone().f_copy_(&source.tensor)?;
        }
        if let (Some(own), Some(source)) = (&mut row.recurrent_state, &first.recurrent_state) {
            own.f_copy_(source)?;
        }
        Ok(row)
    }

    /// Takes a task out of the map, with its rows moved on by one position.
    fn advance(&mut self, input: &DecodeInput) -> Result<(TaskId, InvariantTask<B>)> {
        let task = self.tasks.remove(&input.task);
        let mut task =
            task.ok_or_else(|| Error::fault(format!("task {} is unknown", input.task)))?;
        for row in &mut task.rows {
            row.position += 1;
            row.input_token = input.tokens.as_ref().map(|tokens| tokens[row.index]);
            self.grow(row)?;
        }
        Ok((input.task, task))
    }

    /// Runs the rows of `tasks` through `pass`, a batch at a time, and keeps the tasks.
    fn step(
        &mut self,
        mut tasks: Vec<(TaskId, InvariantTask<B>)>,
        mut pass: impl FnMut(&mut B, &Stage, &mut [&mut Row<B::State>]) -> Result<Option<SampledBatch>>,
    ) -> Result<Vec<SampledTokens>> {
        let records_logits = tasks.iter().any(|(_, task)| task.logits_recorder.is_enabled());
        let mut rows: Vec<_> =
            tasks.iter_mut().flat_map(|(_, task)| task.constrained_rows()).collect();
        let is_one_batch = rows.len() <= BATCH_ROWS;
        let (mut tokens, mut logits) = (Vec::new(), Vec::new());
        for batch in rows.chunks_mut(BATCH_ROWS) {
            let Some(sampled) = pass(&mut self.backend, &self.stage, batch)? else { continue };
            let kept = |tensor: Tensor| match is_one_batch {
                true => Ok(tensor),
                false => tensor.f_to_device_(tensor.device(), tensor.kind(), true, true),
            };
            tokens.push(kept(sampled.tokens)?);
            logits.extend(records_logits.then(|| kept(sampled.logits)).transpose()?);
        }
        let sampled = match stack(tokens)? {
            Some(tokens) => self.split_by_task(&mut tasks, &tokens, stack(logits)?)?,
            None => Vec::new(),
        };
        self.tasks.extend(tasks);
        Ok(sampled)
    }

    fn split_by_task(
        &self,
        tasks: &mut [(TaskId, InvariantTask<B>)],
        tokens: &Tensor,
        logits: Option<Tensor>,
    ) -> Result<Vec<SampledTokens>> {
        let on_host = tokens.f_to_device_(tch::Device::Cpu, Kind::Int64, true, true)?;
        let mut next_row = 0;
        let pick = |(id, task): &mut (TaskId, InvariantTask<B>)| {
            let (first, count) = (next_row, task.rows.len() as i64);
            next_row += count;
            let tokens = on_host.f_narrow(0, first, count)?;
            if let Some(rules) = task.rules.as_mut().filter(|rules| rules.reads_history()) {
                self.stage.device.synchronize()?;
                rules.push(&Vec::<i64>::try_from(&tokens)?);
            }
            let recorded = match &logits {
                Some(logits) => task.logits_recorder.record(&logits.f_narrow(0, first, count)?)?,
                None => Default::default(),
            };
            Ok(SampledTokens { task: *id, tokens, beams: None, recorded })
        };
        tasks.iter_mut().map(pick).collect()
    }
}

impl<B: Backend> InvariantTask<B> {
    fn constrained_rows(&mut self) -> &mut [Row<B::State>] {
        if let Some(rules) = &self.rules {
            for row in &mut self.rows {
                row.constraints = rules.next(row.index, row.position + 1);
            }
        }
        &mut self.rows
    }
}

fn stack(mut parts: Vec<Tensor>) -> Result<Option<Tensor>> {
    Ok(if parts.len() > 1 { Some(Tensor::f_cat(&parts, 0)?) } else { parts.pop() })
}

impl<B: Backend + 'static> Model for Invariant<B> {
    fn admit(
        &mut self,
        group: &Group,
        id: TaskId,
        job: &Job,
        features: Option<&ImageFeatures>,
    ) -> Result<Vec<SampledTokens>> {
        let job = Rc::new(job.without_pixels());
        let mut rows = vec![self.new_row(&job, 0)?];
        self.grow(&mut rows[0])?;
        let logits = self.backend.prefill(&self.stage, group, &mut rows[0], features)?;
        for index in 1..job.rows {
            rows.push(self.fork(&rows[0], index)?);
        }
        let rules = Rules::of(&job, self.stage.model.vocab, Default::default())
            .filter(|_| self.stage.shard.samples);
        let task = InvariantTask { rows, rules, logits_recorder: LogitsRecorder::of(&job) };
        self.step(vec![(id, task)], |backend, stage, rows| {
            let Some(logits) = &logits else { return Ok(None) };
            let logits = logits.f_expand([rows.len() as i64, -1], false)?.f_contiguous()?;
            Ok(Some(SampledBatch { tokens: backend.sample(stage, &logits, rows)?, logits }))
        })
    }

    fn decode(&mut self, group: &Group, inputs: &[DecodeInput]) -> Result<Vec<SampledTokens>> {
        let tasks = inputs.iter().map(|input| self.advance(input)).collect::<Result<_>>()?;
        self.step(tasks, |backend, stage, rows| backend.decode(stage, group, rows))
    }

    fn release(&mut self, task: TaskId) {
        self.tasks.remove(&task);
    }

    fn end_generation(&mut self) {
        self.tasks.clear();
        self.pool = PagePool::default();
        self.backend.end_generation();
    }
}
