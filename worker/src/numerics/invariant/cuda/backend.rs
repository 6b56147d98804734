use std::collections::BTreeMap;

use crynux_protocol::job::Job;
use crynux_protocol::step::PAGE_TOKENS;
use tch::Tensor;

use super::kernels::Pass;
use super::prefill_matmul::PromptProducts;
use super::programs::Programs;
use super::rows::{State, Table};
use crate::collective::{Group, Traffic};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::nn::Features;
use crate::numerics::invariant::backend::{Backend, Choices, Row};
use crate::numerics::invariant::images::Images;
use crate::numerics::invariant::pass;
use crate::numerics::invariant::stage::Stage;
use crate::sys::cuda::Stream;
use crate::sys::torch::{Capture, Graph};

pub struct Cuda {
    /// By number of rows. They share one memory pool, and go before the kernels that they run.
    steps: BTreeMap<usize, Step>,
    stream: Stream,
    programs: Programs,
    prompt_products: PromptProducts,
    pub(super) table: Table,
}

/// A whole decode step, sampling included.
struct Step {
    graph: Graph,
    traffic: Traffic,
    choices: Option<Choices>,
}

impl Cuda {
    pub(super) fn pass<'a>(
        &'a self,
        stage: &'a Stage,
        tokens: usize,
        prompt: Option<&'a Tensor>,
    ) -> Pass<'a> {
        let Self { programs, prompt_products, stream, .. } = self;
        Pass {
            stage,
            programs,
            prompt_products,
            stream: *stream,
            sequences: self.table.address(),
            tokens,
            prompt,
        }
    }

    fn capture(&self, stage: &Stage, group: &Group, rows: usize) -> Result<Step> {
        let kernels = self.pass(stage, rows, None);
        let capture = Capture::begin(self.steps.values().next().map(|step| &step.graph))?;
        group.begin_capture();
        let choices = match pass::run(stage, group, &kernels, None)? {
            Some(logits) => Some(Choices { tokens: kernels.sample(&logits)?, logits }),
            None => None,
        };
        Ok(Step { graph: capture.end()?, traffic: group.end_capture(), choices })
    }
}

impl Backend for Cuda {
    type State = State;

    fn new(stage: &Stage) -> Result<Self> {
        let Device::Cuda { card, stream } = stage.device else {
            return Err(Error::fault("CUDA kernels need a card"));
        };
        Ok(Self {
            steps: BTreeMap::new(),
            stream,
            programs: Programs::load(card, &stage.model, stage.kind)?,
            prompt_products: PromptProducts::new(stream)?,
            table: Table::new(stage.device, stream)?,
        })
    }

    fn state(&self, stage: &Stage, job: &Job) -> Result<State> {
        State::new(stage.device, job, stage.model.vocab)
    }

    fn prefill(
        &mut self,
        stage: &Stage,
        group: &Group,
        row: &mut Row<State>,
        features: Option<&Features>,
    ) -> Result<Option<Tensor>> {
        let prompt = stage.device.upload(row.job.prompt.iter().copied())?;
        let tokens = row.job.prompt.len().next_multiple_of(PAGE_TOKENS);
        self.table.write(&mut [row])?;
        let images = features.map(|features| Images { features, first: 0 });
        pass::run(stage, group, &self.pass(stage, tokens, Some(&prompt)), images)
    }

    fn sample(
        &mut self,
        stage: &Stage,
        logits: &Tensor,
        rows: &mut [&mut Row<State>],
    ) -> Result<Tensor> {
        self.table.write(rows)?;
        self.pass(stage, rows.len(), None).sample(logits)
    }

    fn decode(
        &mut self,
        stage: &Stage,
        group: &Group,
        rows: &mut [&mut Row<State>],
    ) -> Result<Option<Choices>> {
        if !self.steps.contains_key(&rows.len()) {
            let step = self.capture(stage, group, rows.len())?;
            self.steps.insert(rows.len(), step);
        }
        let Step { graph, traffic, choices } = &self.steps[&rows.len()];
        self.table.write(rows)?;
        group.before_replay(traffic)?;
        graph.replay()?;
        Ok(choices.as_ref().map(|Choices { logits, tokens }| Choices {
            logits: logits.shallow_clone(),
            tokens: tokens.shallow_clone(),
        }))
    }

    fn end_generation(&mut self) {
        self.steps.clear();
    }
}
