//! The CUDA backend: runs prefills eagerly, and decode steps as captured graphs.

use std::collections::BTreeMap;

use crynux_protocol::job::Job;
use crynux_protocol::step::PAGE_TOKENS;
use tch::Tensor;

use super::kernels::CudaKernels;
use super::prefill_matmul::PrefillMatmuls;
use super::programs::Programs;
use super::rows::{RowState, SequenceTable};
use crate::collective::{CapturedCollectives, Group};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::nn::ImageFeatures;
use crate::numerics::invariant::backend::{Backend, Row, SampledBatch};
use crate::numerics::invariant::images::PassImages;
use crate::numerics::invariant::pass;
use crate::numerics::invariant::stage::Stage;
use crate::sys::cuda::Stream;
use crate::sys::torch::{Capture, Graph};

pub struct Cuda {
    /// The captured graphs by number of rows. They share one memory pool, and must be dropped
    /// before the kernels that they run.
    graphs: BTreeMap<usize, DecodeGraph>,
    stream: Stream,
    programs: Programs,
    prefill_matmuls: PrefillMatmuls,
    pub(super) table: SequenceTable,
}

/// A whole decode step, sampling included.
struct DecodeGraph {
    graph: Graph,
    collectives: CapturedCollectives,
    sampled: Option<SampledBatch>,
}

impl Cuda {
    pub(super) fn pass<'a>(
        &'a self,
        stage: &'a Stage,
        tokens: usize,
        prompt: Option<&'a Tensor>,
    ) -> CudaKernels<'a> {
        let Self { programs, prefill_matmuls, stream, .. } = self;
        CudaKernels {
            stage,
            programs,
            prefill_matmuls,
            stream: *stream,
            sequences: self.table.address(),
            tokens,
            prompt,
        }
    }

    fn capture(&self, stage: &Stage, group: &Group, rows: usize) -> Result<DecodeGraph> {
        let kernels = self.pass(stage, rows, None);
        let capture = Capture::begin(self.graphs.values().next().map(|step| &step.graph))?;
        group.begin_capture();
        let sampled = match pass::run(stage, group, &kernels, None)? {
            Some(logits) => Some(SampledBatch { tokens: kernels.sample(&logits)?, logits }),
            None => None,
        };
        Ok(DecodeGraph { graph: capture.end()?, collectives: group.end_capture(), sampled })
    }
}

impl Backend for Cuda {
    type State = RowState;

    fn new(stage: &Stage) -> Result<Self> {
        let Device::Cuda { card, stream } = stage.device else {
            return Err(Error::fault("CUDA kernels need a card"));
        };
        Ok(Self {
            graphs: BTreeMap::new(),
            stream,
            programs: Programs::load(card, &stage.model, stage.kind)?,
            prefill_matmuls: PrefillMatmuls::new(stream)?,
            table: SequenceTable::new(stage.device, stream)?,
        })
    }

    fn state(&self, stage: &Stage, job: &Job) -> Result<RowState> {
        RowState::new(stage.device, job, stage.model.vocab)
    }

    fn prefill(
        &mut self,
        stage: &Stage,
        group: &Group,
        row: &mut Row<RowState>,
        features: Option<&ImageFeatures>,
    ) -> Result<Option<Tensor>> {
        let prompt = stage.device.upload(row.job.prompt.iter().copied())?;
        let tokens = row.job.prompt.len().next_multiple_of(PAGE_TOKENS);
        self.table.write(&mut [row])?;
        let images = features.map(|features| PassImages { features, first: 0 });
        pass::run(stage, group, &self.pass(stage, tokens, Some(&prompt)), images)
    }

    fn sample(
        &mut self,
        stage: &Stage,
        logits: &Tensor,
        rows: &mut [&mut Row<RowState>],
    ) -> Result<Tensor> {
        self.table.write(rows)?;
        self.pass(stage, rows.len(), None).sample(logits)
    }

    fn decode(
        &mut self,
        stage: &Stage,
        group: &Group,
        rows: &mut [&mut Row<RowState>],
    ) -> Result<Option<SampledBatch>> {
        if !self.graphs.contains_key(&rows.len()) {
            let step = self.capture(stage, group, rows.len())?;
            self.graphs.insert(rows.len(), step);
        }
        let DecodeGraph { graph, collectives, sampled } = &self.graphs[&rows.len()];
        self.table.write(rows)?;
        group.before_replay(collectives)?;
        graph.replay()?;
        Ok(sampled.as_ref().map(|SampledBatch { logits, tokens }| SampledBatch {
            logits: logits.shallow_clone(),
            tokens: tokens.shallow_clone(),
        }))
    }

    fn end_generation(&mut self) {
        self.graphs.clear();
    }
}
