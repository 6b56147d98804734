//! Tasks in flight under `reference`: interleaved, and never batched with each other.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crynux_protocol::job::Job;
use crynux_protocol::mask::{TaskMasks, TokenMask};
use crynux_protocol::message::LoadRequest;
use crynux_protocol::step::{DecodeInput, TaskId, Work};
use tch::{Kind, Tensor};

use super::beams::BeamSearch;
use super::graphs::{DecodeGraphs, GraphKey};
use super::images::PrefillImages;
use super::kv_cache::KvCache;
use super::pass::{self, Input, Phase};
use super::sampler::{Sampler, apply_masks};
use super::stage::Stage;
use crate::collective::Group;
use crate::decoder::{LogitsRecorder, Model, SampledTokens};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::nn::copy_of;
use crate::vision::Tower;
use crate::weights::Loader;

/// How many graph keys keep their graphs once no task uses them.
const MAX_SPARE_GRAPHS: usize = 4;

pub struct Reference {
    stage: Stage,
    tower: Option<Tower>,
    tasks: HashMap<TaskId, ReferenceTask>,
    graph_cache: HashMap<GraphKey, DecodeGraphs>,
}

struct ReferenceTask {
    graph_key: GraphKey,
    /// Whether it decodes by replaying graphs.
    replays: bool,
    cache: KvCache,
    /// The next pass's input, `[rows, positions]`.
    tokens: Tensor,
    /// In a beam search, the row that each of them continues.
    parents: Option<Tensor>,
    sampler: Option<Sampler>,
    search: Option<BeamSearch>,
    logits_recorder: LogitsRecorder,
    /// The last pass's logits, while they wait for their masks.
    held: Option<Tensor>,
}

impl Reference {
    pub fn load(device: Device, request: &LoadRequest, loader: &mut Loader) -> Result<Self> {
        let stage = Stage::load(device, request, loader)?;
        let tower = Tower::load(device, request, loader)?;
        Ok(Self { stage, tower, tasks: HashMap::new(), graph_cache: HashMap::new() })
    }

    fn prefill(&mut self, group: &Group, id: TaskId, job: &Job) -> Result<Option<SampledTokens>> {
        let vision = self.tower.as_ref().zip(job.images.as_ref());
        let features =
            vision.map(|(tower, images)| tower.encode(group, job, images)).transpose()?;
        let graph_key = GraphKey { rows: job.rows as i64, uses_long_rope: job.uses_long_rope };
        self.drop_spare_graphs(graph_key);
        let stage = &self.stage;
        let sampler = stage
            .shard
            .samples
            .then(|| Sampler::new(stage.device, job, stage.model.vocab, stage.transformers));
        let sampler = sampler.transpose()?;
        let search = sampler.as_ref().zip(job.sampling.beams);
        let search = search.map(|(sampler, beams)| BeamSearch::new(sampler.device(), job, beams));
        let mut task = ReferenceTask {
            graph_key,
            // In a beam search transformers keeps to grouped experts, which may wait for the card.
            replays: (!stage.model.has_experts() || job.sampling.beams.is_none())
                && !stage.model.bitsandbytes.is_some_and(|it| it.separates_outliers()),
            cache: KvCache::new(stage, job)?,
            // Several sequences are a batch from the prefill on, as in transformers.
            tokens: stage
                .device
                .upload(job.prompt.iter().copied())?
                .f_repeat([graph_key.rows, 1])?,
            parents: None,
            sampler,
            search: search.transpose()?,
            logits_recorder: LogitsRecorder::of(job),
            held: None,
        };
        let logits =
            task.prefill(stage, group, PrefillImages::of(stage.device, job, features.as_ref())?)?;
        let sampled = task.advance(stage, id, logits, job.sampling.is_masked)?;
        self.tasks.insert(id, task);
        Ok(sampled)
    }

    fn decode(&mut self, group: &Group, input: &DecodeInput) -> Result<Option<SampledTokens>> {
        let stage = &self.stage;
        let task = self.tasks.get_mut(&input.task);
        let task = task.ok_or_else(|| Error::fault(format!("task {} is unknown", input.task)))?;
        if let Some(tokens) = &input.tokens {
            task.tokens =
                stage.device.upload(tokens.iter().copied())?.f_view([task.graph_key.rows, 1])?;
        }
        if let Some(parents) = &input.parents {
            task.parents = Some(stage.device.upload(parents.iter().copied())?);
        }
        if let Some(parents) = task.parents.take() {
            task.cache.reorder(&parents)?;
        }
        let logits = if let Some(stream) = stage.device.stream().filter(|_| task.replays) {
            let graphs = match self.graph_cache.entry(task.graph_key) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(DecodeGraphs::capture(stage, group, task.graph_key)?)
                }
            };
            graphs.replay(stage, stream, group, &task.tokens, &mut task.cache)?
        } else {
            task.run_eagerly(stage, group, &task.next_input(stage)?)?
        };
        task.advance(stage, input.task, logits, input.holds_logits)
    }

    fn sample_held(
        &mut self,
        TaskMasks { task: id, masks, .. }: &TaskMasks,
    ) -> Result<Option<SampledTokens>> {
        if !self.stage.shard.samples {
            return Ok(None);
        }
        let held = self.tasks.get_mut(id).and_then(|task| Some((task.held.take()?, task)));
        let (logits, task) = held.ok_or_else(|| Error::fault("the masks fit no held logits"))?;
        task.sample(&self.stage, *id, logits, Some(masks))
    }

    /// Graphs that hold gathered experts, linear states or dequantised matrices are too large to
    /// keep in reserve.
    fn drop_spare_graphs(&mut self, wanted: GraphKey) {
        let model = &self.stage.model;
        if model.has_experts() || model.has_linear_attention() || model.bitsandbytes.is_some() {
            let in_use = |graph_key| self.tasks.values().any(|task| task.graph_key == graph_key);
            self.graph_cache.retain(|&graph_key, _| graph_key == wanted || in_use(graph_key));
        } else if self.tasks.is_empty() && self.graph_cache.len() > MAX_SPARE_GRAPHS {
            self.graph_cache.clear();
        }
    }
}

impl ReferenceTask {
    fn prefill(
        &self,
        stage: &Stage,
        group: &Group,
        images: Option<PrefillImages>,
    ) -> Result<Option<Tensor>> {
        let indices = (Kind::Int64, stage.device.torch());
        let positions = Tensor::f_arange(self.tokens.size2()?.1, indices)?;
        let input = Input { phase: Phase::Prefill, positions, images, ..self.next_input(stage)? };
        self.run_eagerly(stage, group, &input)
    }

    fn next_input(&self, stage: &Stage) -> Result<Input> {
        let (tokens, cache_info) =
            (self.tokens.shallow_clone(), stage.device.upload(self.cache.cache_info())?);
        Input::step(
            Phase::Decode,
            tokens,
            cache_info,
            self.graph_key.uses_long_rope,
            self.cache.states.shallow_clone(),
        )
    }

    fn run_eagerly(&self, stage: &Stage, group: &Group, input: &Input) -> Result<Option<Tensor>> {
        pass::run(stage, group, input, &mut |heads| self.cache.attend(stage, &heads))
    }

    fn advance(
        &mut self,
        stage: &Stage,
        task: TaskId,
        logits: Option<Tensor>,
        holds_logits: bool,
    ) -> Result<Option<SampledTokens>> {
        self.cache.length += self.tokens.size2()?.1;
        let Some(logits) = logits else { return Ok(None) };
        if !holds_logits {
            return self.sample(stage, task, logits, None);
        }
        // A graph's next replay overwrites its logits.
        self.held = Some(copy_of(&logits)?);
        Ok(None)
    }

    fn sample(
        &mut self,
        stage: &Stage,
        task: TaskId,
        logits: Tensor,
        masks: Option<&[TokenMask]>,
    ) -> Result<Option<SampledTokens>> {
        let Some(sampler) = &mut self.sampler else { return Ok(None) };
        let logits = sampler.fetch(logits)?;
        let recorded = self.logits_recorder.record(&logits, false)?;
        let logits = match masks {
            Some(masks) => apply_masks(&logits, masks)?,
            None => logits,
        };
        let to_host =
            |numbers: &Tensor| numbers.f_to_device_(tch::Device::Cpu, Kind::Int64, true, true);
        let to_device =
            |numbers: Tensor| numbers.f_to_device_(stage.device.torch(), Kind::Int64, true, false);
        let (choice, beams) = match &mut self.search {
            Some(search) => {
                let (choice, record) = search.step(sampler, &logits)?;
                self.parents = Some(to_device(record.f_select(1, 0)?.f_contiguous()?)?);
                (choice, Some(to_host(&record)?))
            }
            None => (sampler.choose(&logits)?, None),
        };
        self.tokens = to_device(choice.tokens)?;
        Ok(Some(SampledTokens { task, tokens: to_host(&choice.checked)?, beams, recorded }))
    }
}

impl Model for Reference {
    fn run(&mut self, group: &Group, work: &Work) -> Result<Vec<SampledTokens>> {
        let sampled = match work {
            Work::Prefill { task, job } => self.prefill(group, *task, job)?,
            Work::Decode(input) => self.decode(group, input)?,
            Work::Sample(tasks) => {
                return tasks.iter().filter_map(|it| self.sample_held(it).transpose()).collect();
            }
            Work::Release(task) => self.tasks.remove(task).and(None),
            Work::Admit { .. }
            | Work::Spans(_)
            | Work::Draft(_)
            | Work::Copy(_)
            | Work::Image { .. } => {
                return Err(Error::fault("the step is for another kind of model"));
            }
        };
        Ok(sampled.into_iter().collect())
    }

    fn end_generation(&mut self) {
        self.tasks.clear();
        self.graph_cache.clear();
    }
}
