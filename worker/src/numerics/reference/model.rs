//! Tasks in flight under `reference`: interleaved, and never batched with each other.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crynux_protocol::job::Job;
use crynux_protocol::message::LoadRequest;
use crynux_protocol::step::{DecodeInput, TaskId};
use tch::{Kind, Tensor};

use super::beams::Search;
use super::graphs::{Recording, Shape};
use super::images::Images;
use super::kv_cache::Cache;
use super::pass::{self, Input, Phase};
use super::sampler::Sampler;
use super::stage::Stage;
use crate::collective::Group;
use crate::decoder::{LogitsRecorder, Model, Picked};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::nn::Features;
use crate::weights::Loader;

/// How many shapes keep their graphs once no task uses them.
const SPARE_RECORDINGS: usize = 4;

pub struct Reference {
    stage: Stage,
    tasks: HashMap<TaskId, Task>,
    recordings: HashMap<Shape, Recording>,
}

struct Task {
    shape: Shape,
    /// Whether it decodes by replaying graphs.
    replays: bool,
    cache: Cache,
    /// What the next pass starts from, `[rows, positions]`.
    tokens: Tensor,
    /// In a beam search, the row that each of them continues.
    parents: Option<Tensor>,
    sampler: Option<Sampler>,
    search: Option<Search>,
    witness: LogitsRecorder,
}

impl Reference {
    pub fn load(device: Device, assignment: &LoadRequest, loader: &mut Loader) -> Result<Self> {
        let stage = Stage::load(device, assignment, loader)?;
        Ok(Self { stage, tasks: HashMap::new(), recordings: HashMap::new() })
    }

    fn decode_one(&mut self, group: &Group, feed: &DecodeInput) -> Result<Option<Picked>> {
        let stage = &self.stage;
        let task = self.tasks.get_mut(&feed.task);
        let task = task.ok_or_else(|| Error::fault(format!("task {} is unknown", feed.task)))?;
        if let Some(tokens) = &feed.tokens {
            task.tokens =
                stage.device.upload(tokens.iter().copied())?.f_view([task.shape.rows, 1])?;
        }
        if let Some(parents) = &feed.parents {
            task.parents = Some(stage.device.upload(parents.iter().copied())?);
        }
        if let Some(parents) = task.parents.take() {
            task.cache.reorder(&parents)?;
        }
        let logits = if let Some(stream) = stage.device.stream().filter(|_| task.replays) {
            let recording = match self.recordings.entry(task.shape) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Recording::capture(stage, group, task.shape)?),
            };
            recording.replay(stage, stream, group, &task.tokens, &mut task.cache)?
        } else {
            task.run_eagerly(stage, group, &task.next_input(stage)?)?
        };
        task.advance(feed.task, logits)
    }

    /// Graphs that hold gathered experts or linear states are too large to keep in reserve.
    fn drop_spare_recordings(&mut self, wanted: Shape) {
        let model = &self.stage.model;
        if model.experts.is_some() || model.linear_attention.is_some() {
            let in_use = |shape| self.tasks.values().any(|task| task.shape == shape);
            self.recordings.retain(|&shape, _| shape == wanted || in_use(shape));
        } else if self.tasks.is_empty() && self.recordings.len() > SPARE_RECORDINGS {
            self.recordings.clear();
        }
    }
}

impl Task {
    fn prefill(
        &self,
        stage: &Stage,
        group: &Group,
        images: Option<Images>,
    ) -> Result<Option<Tensor>> {
        let indices = (Kind::Int64, stage.device.torch());
        let positions = Tensor::f_arange(self.tokens.size2()?.1, indices)?;
        let input = Input { phase: Phase::Prefill, positions, images, ..self.next_input(stage)? };
        self.run_eagerly(stage, group, &input)
    }

    fn next_input(&self, stage: &Stage) -> Result<Input> {
        let (tokens, place) =
            (self.tokens.shallow_clone(), stage.device.upload(self.cache.place())?);
        Input::step(
            Phase::Decode,
            tokens,
            place,
            self.shape.uses_long_rope,
            self.cache.states.share(),
        )
    }

    fn run_eagerly(&self, stage: &Stage, group: &Group, input: &Input) -> Result<Option<Tensor>> {
        pass::run(stage, group, input, &mut |heads| self.cache.attend(stage, &heads))
    }

    fn advance(&mut self, task: TaskId, logits: Option<Tensor>) -> Result<Option<Picked>> {
        self.cache.length += self.tokens.size2()?.1;
        let (Some(logits), Some(sampler)) = (logits, &mut self.sampler) else { return Ok(None) };
        let evidence = self.witness.see(&logits)?;
        let to_host =
            |numbers: &Tensor| numbers.f_to_device_(tch::Device::Cpu, Kind::Int64, true, true);
        let (choice, beams) = match &mut self.search {
            Some(search) => {
                let (choice, record) = search.step(sampler, &logits)?;
                self.parents = Some(record.f_select(1, 0)?.f_contiguous()?);
                (choice, Some(to_host(&record)?))
            }
            None => (sampler.choose(&logits)?, None),
        };
        self.tokens = choice.tokens;
        Ok(Some(Picked { task, tokens: to_host(&choice.checked)?, beams, evidence }))
    }
}

impl Model for Reference {
    fn admit(
        &mut self,
        group: &Group,
        id: TaskId,
        job: &Job,
        features: Option<&Features>,
    ) -> Result<Vec<Picked>> {
        let shape = Shape { rows: job.rows as i64, uses_long_rope: job.uses_long_rope };
        self.drop_spare_recordings(shape);
        let stage = &self.stage;
        let sampler =
            stage.share.samples.then(|| Sampler::new(stage.device, job, stage.model.vocab));
        let beams = job.sampling.beams.filter(|_| stage.share.samples);
        let mut task = Task {
            shape,
            // In a beam search transformers keeps to grouped experts, which may wait for the card.
            replays: stage.model.experts.is_none() || job.sampling.beams.is_none(),
            cache: Cache::new(stage, job)?,
            // Several sequences are a batch from the prefill on, as in transformers.
            tokens: stage.device.upload(job.prompt.iter().copied())?.f_repeat([shape.rows, 1])?,
            parents: None,
            sampler: sampler.transpose()?,
            search: beams.map(|beams| Search::new(stage.device, job, beams)).transpose()?,
            witness: LogitsRecorder::of(job),
        };
        let logits = task.prefill(stage, group, Images::of(stage.device, job, features)?)?;
        let picked = task.advance(id, logits)?;
        self.tasks.insert(id, task);
        Ok(picked.into_iter().collect())
    }

    fn decode(&mut self, group: &Group, feeds: &[DecodeInput]) -> Result<Vec<Picked>> {
        feeds.iter().filter_map(|feed| self.decode_one(group, feed).transpose()).collect()
    }

    fn release(&mut self, task: TaskId) {
        self.tasks.remove(&task);
    }

    fn end_generation(&mut self) {
        self.tasks.clear();
        self.recordings.clear();
    }
}
