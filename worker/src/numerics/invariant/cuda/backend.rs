//! The CUDA backend: runs prefills eagerly, and decode steps as captured graphs.

use std::collections::BTreeMap;
use std::ops::Range;

use crynux_protocol::job::Job;
use crynux_protocol::step::{BATCH_ROWS, PAGE_TOKENS};
use tch::{Kind, Tensor};

use super::kernels::CudaKernels;
use super::narrow::Scheduler;
use super::packed::PackedPrograms;
use super::prefill_matmul::PrefillMatmuls;
use super::programs::Programs;
use super::rows::{RowState, SequenceTable};
use crate::collective::{CapturedCollectives, Group};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::numerics::invariant::backend::{Backend, Row, RowSpan, SampledBatch};
use crate::numerics::invariant::images::PassImages;
use crate::numerics::invariant::pass;
use crate::numerics::invariant::stage::Stage;
use crate::sys::cuda::Stream;
use crate::sys::torch::Graph;

pub struct Cuda {
    /// The captured graphs by number of rows. That is a power of two, since each graph takes time
    /// to capture and keeps its logits. They share one memory pool, and must be dropped before the
    /// kernels that they run.
    graphs: BTreeMap<usize, DecodeGraph>,
    stream: Stream,
    narrow: Scheduler,
    programs: Programs,
    pub(super) packed: PackedPrograms,
    prefill_matmuls: PrefillMatmuls,
    pub(super) table: SequenceTable,
    /// `[BATCH_ROWS, vocab]` floats on a rank that samples.
    sampler_scratch: Tensor,
    longest_chunk: usize,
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
        let Self { programs, packed, prefill_matmuls, stream, .. } = self;
        CudaKernels {
            stage,
            programs,
            packed,
            prefill_matmuls,
            stream: *stream,
            sequences: self.table.address(),
            tokens,
            prompt,
            narrow: self.narrow,
            group: None,
            sent_columns: None,
        }
    }

    fn capture(&self, stage: &Stage, group: &Group, rows: usize) -> Result<DecodeGraph> {
        // A capture cannot take back what the allocator has cached.
        stage.device.release_cached_memory()?;
        let kernels = CudaKernels { group: Some(group), ..self.pass(stage, rows, None) };
        let capture = group.begin_capture(self.graphs.values().next().map(|step| &step.graph))?;
        let sampled = match pass::run(stage, group, &kernels, None)? {
            Some(logits) => Some(SampledBatch {
                tokens: kernels.sample(&logits, &self.sampler_scratch)?,
                logits,
            }),
            None => None,
        };
        let (graph, collectives) = group.end_capture(capture)?;
        Ok(DecodeGraph { graph, collectives, sampled })
    }
}

impl Backend for Cuda {
    type State = RowState;

    fn new(stage: &Stage) -> Result<Self> {
        let Device::Cuda { card, stream } = stage.device else {
            return Err(Error::fault("CUDA kernels need a card"));
        };
        let scratch = if stage.shard.samples { BATCH_ROWS * stage.model.vocab } else { 0 };
        Ok(Self {
            sampler_scratch: Tensor::f_empty(
                [scratch as i64],
                (Kind::Float, stage.device.torch()),
            )?,
            graphs: BTreeMap::new(),
            longest_chunk: 0,
            stream,
            narrow: Scheduler::new(card)?,
            programs: Programs::load(card, &stage.model, stage.kind, stage.paging.dtype)?,
            packed: PackedPrograms::load(card, stage, stage.packed_layouts())?,
            prefill_matmuls: PrefillMatmuls::new(stream)?,
            table: SequenceTable::new(stage.device, stream, stage.model.vocab)?,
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
        positions: &Range<usize>,
        images: Option<PassImages>,
    ) -> Result<Option<Tensor>> {
        let chunk = stage.device.upload(row.job.prompt[positions.clone()].iter().copied())?;
        let tokens = positions.len().next_multiple_of(PAGE_TOKENS);
        if tokens > self.longest_chunk {
            // The allocator would keep the shorter chunks' activations, which are now too small.
            stage.device.release_cached_memory()?;
            self.longest_chunk = tokens;
        }
        self.table.write_chunk(row, positions)?;
        pass::run(stage, group, &self.pass(stage, tokens, Some(&chunk)), images)
    }

    fn sample(
        &mut self,
        stage: &Stage,
        logits: &Tensor,
        spans: &mut [RowSpan<RowState>],
    ) -> Result<Tensor> {
        let positions = logits.size2()?.0 as usize;
        self.table.write_spans(spans, positions)?;
        self.pass(stage, positions, None).sample(logits, &self.sampler_scratch)
    }

    fn decode(
        &mut self,
        stage: &Stage,
        group: &Group,
        spans: &mut [RowSpan<RowState>],
    ) -> Result<Option<SampledBatch>> {
        let positions: usize = spans.iter().map(|span| span.positions.len()).sum();
        let rows = positions.next_power_of_two();
        if !self.graphs.contains_key(&rows) {
            let step = self.capture(stage, group, rows)?;
            self.graphs.insert(rows, step);
        }
        let DecodeGraph { graph, collectives, sampled } = &self.graphs[&rows];
        self.table.write_spans(spans, rows)?;
        group.before_replay(collectives)?;
        graph.replay()?;
        let Some(SampledBatch { logits, tokens }) = sampled else { return Ok(None) };
        let unpadded = |all: &Tensor| all.f_narrow(0, 0, positions as i64);
        Ok(Some(SampledBatch { logits: unpadded(logits)?, tokens: unpadded(tokens)? }))
    }

    fn end_generation(&mut self) {
        self.graphs.clear();
        self.longest_chunk = 0;
    }
}
