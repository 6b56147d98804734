//! The CPU backend: runs prefills and decode steps in the best instruction set that there is.

use crynux_protocol::job::{Job, Token};
use half::{bf16, f16};
use tch::{Kind, Tensor};

use super::super::backend::{Backend, Row, SampledBatch};
use super::super::images::PassImages;
use super::super::pass;
use super::super::stage::Stage;
use super::avx2::Avx2;
use super::element::elements;
use super::input::{Input, Span};
use super::kernels::CpuKernels;
use super::sampler::{SampleInput, Sampler};
use super::simd::{Portable, Simd};
use super::thread_pool::ThreadPool;
use crate::collective::Group;
use crate::device::Device;
use crate::error::Result;
use crate::nn::ImageFeatures;

/// The chunk size of a prefill. Chunking does not change the result. It bounds the memory and the
/// time between signs of progress, and lets the stages of a device map work at once.
const PASS_TOKENS: usize = 512;

pub struct Cpu {
    avx2: Option<Avx2>,
    threads: ThreadPool,
    cores: usize,
}

impl Cpu {
    fn run(&self, stage: &Stage, group: &Group, input: &Input) -> Result<Option<Tensor>> {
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
    ) -> Result<Option<Tensor>> {
        let threads = &self.threads;
        match stage.kind {
            Kind::BFloat16 => pass::run(
                stage,
                group,
                &CpuKernels::<S, bf16>::new(simd, threads, stage, input),
                input.images,
            ),
            Kind::Half => pass::run(
                stage,
                group,
                &CpuKernels::<S, f16>::new(simd, threads, stage, input),
                input.images,
            ),
            _ => pass::run(
                stage,
                group,
                &CpuKernels::<S, f32>::new(simd, threads, stage, input),
                input.images,
            ),
        }
    }
}

impl Backend for Cpu {
    type State = Sampler;

    fn new(stage: &Stage) -> Result<Self> {
        let avx2 = Avx2::detect();
        if avx2.is_none() {
            tracing::warn!("without AVX2, FMA and F16C, invariant numerics are slow");
        }
        Ok(Self { avx2, threads: ThreadPool::new(stage.device.threads())?, cores: Device::cores() })
    }

    fn state(&self, stage: &Stage, job: &Job) -> Result<Sampler> {
        Ok(Sampler::new(job, stage.model.vocab))
    }

    fn prefill(
        &mut self,
        stage: &Stage,
        group: &Group,
        row: &mut Row<Sampler>,
        features: Option<&ImageFeatures>,
    ) -> Result<Option<Tensor>> {
        let mut logits = None;
        for (tokens, first) in row.job.prompt.chunks(PASS_TOKENS).zip((0..).step_by(PASS_TOKENS)) {
            let spans = &[Span::of(row, first..first + tokens.len())];
            let images = features.map(|features| PassImages { features, first });
            logits = self.run(stage, group, &Input { is_prefill: true, tokens, spans, images })?;
        }
        Ok(logits)
    }

    fn sample(
        &mut self,
        stage: &Stage,
        logits: &Tensor,
        rows: &mut [&mut Row<Sampler>],
    ) -> Result<Tensor> {
        let logits = elements::<f32>(logits).chunks(stage.model.vocab);
        let inputs = rows.iter_mut().zip(logits).map(|(row, logits)| {
            let Row { job, index, position, constraints, state, .. } = &mut **row;
            (
                state,
                SampleInput { job, row: *index, position: *position, constraints, logits },
                None,
            )
        });
        let mut inputs: Vec<_> = inputs.collect();
        self.threads.for_each_mut(&mut inputs, |(sampler, input, token)| {
            *token = match self.avx2 {
                Some(avx2) => sampler.choose(avx2, input),
                None => sampler.choose(Portable, input),
            };
        });
        stage.device.upload(inputs.iter().map(|(_, _, token)| token.map_or(-1, i64::from)))
    }

    fn decode(
        &mut self,
        stage: &Stage,
        group: &Group,
        rows: &mut [&mut Row<Sampler>],
    ) -> Result<Option<SampledBatch>> {
        // A pad token need not be in the vocabulary, and nobody reads what follows it.
        let last_known = stage.model.vocab as Token - 1;
        let tokens =
            rows.iter().map(|row| row.input_token.unwrap_or(row.state.last()).min(last_known));
        let spans = rows.iter().map(|row| Span::of(row, row.position..row.position + 1));
        let (tokens, spans): (Vec<_>, Vec<_>) = tokens.zip(spans).unzip();
        let input = Input { is_prefill: false, tokens: &tokens, spans: &spans, images: None };
        let Some(logits) = self.run(stage, group, &input)? else { return Ok(None) };
        Ok(Some(SampledBatch { tokens: self.sample(stage, &logits, rows)?, logits }))
    }
}
