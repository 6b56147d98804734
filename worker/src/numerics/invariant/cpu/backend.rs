//! The CPU backend: runs prefills and decode steps in the best instruction set that there is.

use std::ops::Range;

use crynux_protocol::job::{Job, Token};
use half::{bf16, f16};
use tch::{Kind, Tensor};

use super::super::backend::{Backend, PassOptions, PassOutput, Row, RowSpan, SampledBatch};
use super::super::pass;
use super::super::stage::Stage;
use super::avx2::Avx2;
use super::element::elements;
use super::input::{Input, Span};
use super::kernels::CpuKernels;
use super::linear_attention::UnconfirmedInputs;
use super::sampler::{SampleInput, Sampler};
use super::simd::{Portable, Simd};
use super::thread_pool::ThreadPool;
use crate::collective::Group;
use crate::device::Device;
use crate::error::Result;

pub struct Cpu {
    avx2: Option<Avx2>,
    threads: ThreadPool,
    cores: usize,
}

pub struct RowState {
    sampler: Sampler,
    unconfirmed: UnconfirmedInputs,
}

impl Cpu {
    fn run(&self, stage: &Stage, group: &Group, input: &Input) -> Result<Option<PassOutput>> {
        self.threads.allow_spinning(group.world_size() * self.threads.count() <= self.cores);
        match self.avx2 {
            Some(avx2) => self.run_in(avx2, stage, group, input),
            None => self.run_in(Portable, stage, group, input),
        }
    }

    fn run_in<S: Simd>(
        &self,
        simd: S,
        stage: &Stage,
        group: &Group,
        input: &Input,
    ) -> Result<Option<PassOutput>> {
        let threads = &self.threads;
        match stage.kind {
            Kind::BFloat16 => pass::run(
                stage,
                group,
                &CpuKernels::<S, bf16>::new(simd, threads, stage, input),
                input.options,
            ),
            Kind::Half => pass::run(
                stage,
                group,
                &CpuKernels::<S, f16>::new(simd, threads, stage, input),
                input.options,
            ),
            _ => pass::run(
                stage,
                group,
                &CpuKernels::<S, f32>::new(simd, threads, stage, input),
                input.options,
            ),
        }
    }
}

impl Backend for Cpu {
    type State = RowState;

    fn new(stage: &Stage) -> Result<Self> {
        let avx2 = Avx2::detect();
        if avx2.is_none() {
            tracing::warn!("without AVX2, FMA and F16C, invariant numerics are slow");
        }
        Ok(Self { avx2, threads: ThreadPool::new(stage.device.threads())?, cores: Device::cores() })
    }

    fn state(&self, stage: &Stage, job: &Job) -> Result<RowState> {
        let sampler = Sampler::new(job, stage.model.vocab);
        Ok(RowState { sampler, unconfirmed: UnconfirmedInputs::default() })
    }

    fn prefill(
        &mut self,
        stage: &Stage,
        group: &Group,
        row: &mut Row<RowState>,
        positions: &Range<usize>,
        options: PassOptions,
    ) -> Result<Option<PassOutput>> {
        let (tokens, spans) =
            (&row.job.prompt[positions.clone()], &[Span::of(row, positions.clone())]);
        self.run(stage, group, &Input { is_prefill: true, tokens, spans, options })
    }

    fn sample(
        &mut self,
        stage: &Stage,
        logits: &Tensor,
        spans: &mut [RowSpan<RowState>],
    ) -> Result<Tensor> {
        let mut logits = elements::<f32>(logits).chunks(stage.model.vocab);
        let rows = spans.iter_mut().map(|span| {
            let RowSpan { row, positions, tokens, constraints, draw, has_drafts } = span;
            let Row { job, index, state, .. } = &mut **row;
            let (job, row): (&Job, _) = (job, *index);
            let inputs = positions.clone().zip(&*constraints).zip(&mut logits);
            let inputs = inputs.map(|((position, constraints), logits)| SampleInput {
                job,
                row,
                position,
                constraints,
                logits,
            });
            let drafts = if *has_drafts { &tokens[1..] } else { &[] };
            ((&mut state.sampler, *draw, drafts, Vec::from_iter(inputs)), Vec::new())
        });
        let mut rows: Vec<_> = rows.collect();
        self.threads.for_each_mut(&mut rows, |((sampler, draw, drafts, inputs), tokens)| {
            *tokens = match self.avx2 {
                Some(avx2) => sampler.sample_span(avx2, *draw, inputs, drafts),
                None => sampler.sample_span(Portable, *draw, inputs, drafts),
            };
        });
        let sampled = rows.iter().flat_map(|(_, tokens)| tokens);
        stage.device.upload(sampled.map(|token| token.map_or(-1, i64::from)))
    }

    fn decode(
        &mut self,
        stage: &Stage,
        group: &Group,
        row_spans: &mut [RowSpan<RowState>],
        options: PassOptions,
    ) -> Result<Option<SampledBatch>> {
        let inputs = row_spans.iter().flat_map(|RowSpan { row, tokens, .. }| {
            tokens.iter().copied().chain(tokens.is_empty().then(|| row.state.sampler.last()))
        });
        // A pad token need not be in the vocabulary, and nobody reads what follows it.
        let tokens = Vec::from_iter(inputs.map(|token| token.min(stage.model.vocab as Token - 1)));
        let spans = Vec::from_iter(row_spans.iter().map(|it| Span {
            has_drafts: it.has_drafts,
            unconfirmed: Some(&it.row.state.unconfirmed),
            ..Span::of(it.row, it.positions.clone())
        }));
        let input = Input { is_prefill: false, tokens: &tokens, spans: &spans, options };
        let Some(output) = self.run(stage, group, &input)? else { return Ok(None) };
        Ok(Some(SampledBatch { tokens: self.sample(stage, &output.logits, row_spans)?, output }))
    }
}
