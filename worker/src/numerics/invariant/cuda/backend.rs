//! The CUDA backend: runs prefills eagerly, and decode steps as captured graphs.

use std::collections::BTreeMap;
use std::ops::Range;

use crynux_protocol::job::Job;
use crynux_protocol::measure::HostReads;
use crynux_protocol::step::{BATCH_ROWS, PAGE_TOKENS};
use tch::{Kind, Tensor};

use super::attention::SpanLayout;
use super::host_experts::HostExperts;
use super::kernels::CudaKernels;
use super::narrow::Scheduler;
use super::packed::PackedPrograms;
use super::prefill_matmul::PrefillMatmuls;
use super::programs::Programs;
use super::rows::{RowState, SequenceTable};
use crate::collective::{CapturedCollectives, Group};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::numerics::invariant::attention::last_visible;
use crate::numerics::invariant::backend::{
    Backend, PassOptions, PassOutput, Row, RowSpan, SampledBatch,
};
use crate::numerics::invariant::pass;
use crate::numerics::invariant::stage::Stage;
use crate::sys::cuda::Stream;
use crate::sys::torch::Graph;

pub struct Cuda {
    /// They share one memory pool, and must be dropped before the kernels that they run.
    graphs: BTreeMap<GraphKey, DecodeGraph>,
    stream: Stream,
    narrow: Scheduler,
    programs: Programs,
    pub(super) packed: PackedPrograms,
    prefill_matmuls: PrefillMatmuls,
    host_experts: Option<HostExperts>,
    pub(super) table: SequenceTable,
    /// `[BATCH_ROWS, vocab]` floats on a rank that samples.
    sampler_scratch: Tensor,
    /// Where the graphs of a prediction head read [`PassOptions::hidden`].
    hidden_input: Option<Tensor>,
    longest_chunk: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct GraphKey {
    /// A power of two, since each graph takes time to capture and keeps its logits.
    rows: usize,
    spans: SpanLayout,
    only_fills_cache: bool,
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
            host_experts: self.host_experts.as_ref(),
            stream: *stream,
            sequences: self.table.address(),
            tokens,
            prompt,
            last_visible: None,
            spans: SpanLayout::Any,
            narrow: self.narrow,
            group: None,
            sent_columns: None,
        }
    }

    /// Queues what a decode pass of `rows` rows needs before its kernels.
    pub(super) fn begin_decode(
        &mut self,
        stage: &Stage,
        spans: &mut [RowSpan<RowState>],
        rows: usize,
    ) -> Result<()> {
        let kernels = self.pass(stage, rows, None);
        // The plan has memory for the old updates or the new, and not for both.
        spans.iter_mut().try_for_each(|span| kernels.confirm_updates(span))?;
        spans.iter_mut().try_for_each(|span| kernels.reserve_updates(span))?;
        self.table.write_spans(spans, rows)
    }

    fn capture(&self, stage: &Stage, group: &Group, key: GraphKey) -> Result<DecodeGraph> {
        let GraphKey { rows, spans, only_fills_cache } = key;
        let hidden = self.hidden_input.as_ref().map(|all| all.f_narrow(0, 0, rows as i64));
        let hidden = hidden.transpose()?;
        let options = PassOptions { images: None, hidden: hidden.as_ref(), only_fills_cache };
        // A capture cannot take back what the allocator has cached.
        stage.device.release_cached_memory()?;
        let kernels = CudaKernels { spans, group: Some(group), ..self.pass(stage, rows, None) };
        let capture = group.begin_capture(self.graphs.values().next().map(|step| &step.graph))?;
        let sampled = match pass::run(stage, group, &kernels, options)? {
            Some(output) => Some(SampledBatch {
                tokens: kernels.sample(&output.logits, &self.sampler_scratch)?,
                output,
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
        let scratch = if stage.draws_tokens() { BATCH_ROWS * stage.model.vocab } else { 0 };
        let hidden_input =
            || -> Result<_> { Ok(stage.matrix(BATCH_ROWS, stage.model.hidden)?.f_zero_()?) };
        Ok(Self {
            hidden_input: stage.model.is_prediction_head.then(hidden_input).transpose()?,
            sampler_scratch: Tensor::f_empty(
                [scratch as i64],
                (Kind::Float, stage.device.torch()),
            )?,
            graphs: BTreeMap::new(),
            longest_chunk: 0,
            stream,
            narrow: Scheduler::new(card)?,
            programs: Programs::load(card, stage)?,
            packed: PackedPrograms::load(card, stage, stage.packed_layouts())?,
            prefill_matmuls: PrefillMatmuls::new(stream)?,
            host_experts: HostExperts::new(card, stream, stage)?,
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
        options: PassOptions,
    ) -> Result<Option<PassOutput>> {
        let chunk = stage.device.upload(row.job.prompt[positions.clone()].iter().copied())?;
        let tokens = positions.len().next_multiple_of(PAGE_TOKENS);
        if tokens > self.longest_chunk {
            // The allocator would keep the shorter chunks' activations, which are now too small.
            stage.device.release_cached_memory()?;
            self.longest_chunk = tokens;
        }
        self.table.write_chunk(row, positions)?;
        let last = last_visible(&stage.model, &row.job, positions);
        let last =
            last.map(|all| stage.device.upload(all.into_iter().map(|it| it as i64))).transpose()?;
        let kernels = self.pass(stage, tokens, Some(&chunk));
        pass::run(stage, group, &CudaKernels { last_visible: last.as_ref(), ..kernels }, options)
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
        options: PassOptions,
    ) -> Result<Option<SampledBatch>> {
        let positions: usize = spans.iter().map(|span| span.positions.len()).sum();
        let rows = positions.next_power_of_two();
        let (layout, only_fills_cache) =
            (SpanLayout::of(spans.len(), positions), options.only_fills_cache);
        let key = GraphKey { rows, spans: layout, only_fills_cache };
        if !self.graphs.contains_key(&key) {
            let step = self.capture(stage, group, key)?;
            self.graphs.insert(key, step);
        }
        self.begin_decode(stage, spans, rows)?;
        let DecodeGraph { graph, collectives, sampled } = &self.graphs[&key];
        let unpadded = |all: &Tensor| all.f_narrow(0, 0, positions as i64);
        if let Some((input, hidden)) = self.hidden_input.as_ref().zip(options.hidden) {
            unpadded(input)?.f_copy_(hidden)?;
        }
        group.before_replay(collectives)?;
        graph.replay()?;
        let Some(SampledBatch { output, tokens }) = sampled else { return Ok(None) };
        let hidden = output.hidden.as_ref().map(unpadded).transpose()?;
        let output = PassOutput { logits: unpadded(&output.logits)?, hidden };
        Ok(Some(SampledBatch { output, tokens: unpadded(tokens)? }))
    }

    fn end_generation(&mut self) {
        self.graphs.clear();
        self.longest_chunk = 0;
        self.host_experts.iter().for_each(HostExperts::end_generation);
    }

    fn take_host_reads(&self) -> Result<HostReads> {
        self.host_experts.as_ref().map_or(Ok(HostReads::default()), HostExperts::take_reads)
    }
}
