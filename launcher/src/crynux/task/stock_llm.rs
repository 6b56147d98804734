//! A language model as the stock worker runs it, and its tasks on the engine.

use std::sync::Arc;
use std::task::{Context, Poll};

use crynux_protocol::description::DType;
use crynux_protocol::job::Sampling;

use super::{
    Executor, LlmResult, LlmTask, PreparedLlmTask, Quantization, RunError, TaskError, prepare,
    prepare_with_processor,
};
use crate::crynux::release::Release;
use crate::devices::Machine;
use crate::engine::{Completion, Engine, Finish, OpenError, Task, TaskEvent};
use crate::models::ModelConfig;
use crate::models::hub::HubOptions;
use crate::planner::{self, PlanOptions};
use crate::text::generation::GenerationDefaults;
use crate::text::llm::{Llm, Preprocessor};
use crate::text::prompt::{Tokenizer, TokenizerMode};

/// All of a task that decides which model is opened for it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ModelKey {
    pub name: String,
    pub revision: Option<String>,
    /// `None` is the checkpoint's dtype.
    pub dtype: Option<DType>,
    pub quantization: Option<Quantization>,
    pub release: &'static Release,
}

impl ModelKey {
    pub fn hub_options(&self, hub: &HubOptions) -> HubOptions {
        HubOptions { revision: self.revision.clone().or(hub.revision.clone()), ..hub.clone() }
    }
}

pub struct StockLlm {
    /// Its weights and plan can also serve other front ends. Its tokenizer is not used here.
    pub base: Arc<Llm>,
    /// As the task that it was opened for spelled it.
    pub quantization: Option<Quantization>,
    /// Whether it is quantised, and the stock worker would still try tensor parallel.
    pub(super) stock_splits_quantized: bool,
    preprocessor: Preprocessor,
}

impl StockLlm {
    pub fn new(base: impl Into<Arc<Llm>>) -> Self {
        let base = base.into();
        // transformers builds the tokenizer class that the model names, even a wrong one.
        let preprocessor = Preprocessor::new(TokenizerMode::AutoTokenizer(base.transformers));
        Self { base, quantization: None, stock_splits_quantized: false, preprocessor }
    }

    pub fn open(
        key: &ModelKey,
        machine: &Machine,
        plan: &PlanOptions,
        hub: &HubOptions,
    ) -> Result<Self, OpenError> {
        let plan = PlanOptions { transformers: key.release.transformers, ..plan.clone() };
        let &ModelKey { ref name, dtype, quantization, .. } = key;
        let quantize = |mut config: ModelConfig| {
            config.description.bitsandbytes = quantization.map(|it| it.for_model(&config));
            config
        };
        let llm =
            Llm::open_safetensors(name, dtype, machine, &plan, &key.hub_options(hub), quantize)?;
        let stock_splits_quantized = quantization.is_some()
            && planner::calls_for_tensor_parallel(llm.model.description(), machine, &plan);
        Ok(Self { quantization, stock_splits_quantized, ..Self::new(llm) })
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer, TaskError> {
        Ok(self.preprocessor.tokenizer(&self.base)?)
    }

    pub(super) fn generation_defaults(&self) -> Result<&GenerationDefaults, TaskError> {
        Ok(self.preprocessor.generation_defaults(&self.base)?)
    }

    pub(super) fn executor(&self) -> Executor {
        match self.base.model.plan().all_reduces() {
            true => Executor::TensorParallel,
            // Under `invariant` the mode must not change the prompt either.
            false => Executor::Classic,
        }
    }

    /// Prepares a task that runs at once.
    pub fn prepare(&self, task: &LlmTask) -> Result<PreparedLlmTask, TaskError> {
        let mut prepared = self.encode(task)?;
        prepared.request.decode_images()?;
        Ok(prepared)
    }

    /// Prepares a task that may wait behind others. Its images stay encoded until its turn.
    pub fn prepare_for_queue(&self, task: &LlmTask) -> Result<PreparedLlmTask, TaskError> {
        let prepared = self.encode(task)?;
        prepared.request.check_images()?;
        Ok(prepared)
    }

    fn encode(&self, task: &LlmTask) -> Result<PreparedLlmTask, TaskError> {
        let (llm, mut processor) = (&self.base, None);
        // The stock worker would compute with the quantiser's own kernels.
        if llm.is_quantized {
            return Err(TaskError::unsupported("a quantised checkpoint"));
        }
        if task.has_images() {
            llm.check_has_tower()?;
            processor = self.preprocessor.image_processor(llm)?;
        }
        let (tokenizer, defaults) = (self.tokenizer()?, self.generation_defaults()?);
        let mut prepared = if let Some(processor) = processor {
            prepare_with_processor(task, tokenizer, defaults, processor, llm.model.plan().context)?
        } else {
            let prepared = prepare(task, tokenizer, defaults, self.executor())?;
            llm.check_no_image_tokens(&prepared.job().prompt)?;
            if llm.vision().is_some() { prepared.on_vision_model() } else { prepared }
        };
        // The engine would choose the same, but `verify` must know first.
        llm.model.choose_rope_scaling(&mut prepared.request.job);
        let sampling = &mut prepared.request.job.sampling;
        // The largest logit is the same on any device.
        sampling.on_host = self.samples_on_host(task) && *sampling != Sampling::default();
        Ok(prepared)
    }

    /// Whether stock leaves the prompt's ids on the CPU, so that transformers moves the logits to
    /// them.
    pub(super) fn samples_on_host(&self, task: &LlmTask) -> bool {
        task.release.samples_on_host
            && self.base.is_on_gpus
            && self.base.model.plan().numerics.matches_transformers()
            && (self.executor() == Executor::TensorParallel || task.has_images())
    }

    /// Prepares and queues a task. The model loads while the prompt is tokenised.
    pub fn start(&self, engine: &Engine, task: &LlmTask) -> Result<RunningLlmTask, RunError> {
        engine.preload(&self.base.model);
        self.submit(engine, self.prepare(task)?)
    }

    pub fn submit(
        &self,
        engine: &Engine,
        mut prepared: PreparedLlmTask,
    ) -> Result<RunningLlmTask, RunError> {
        let tokenizer = self.tokenizer()?.clone();
        let task = engine.submit(&self.base.model, prepared.request.take_request())?;
        Ok(RunningLlmTask { prepared, tokenizer, task })
    }

    /// The result of a job that the caller has submitted itself.
    pub fn result(
        &self,
        prepared: &PreparedLlmTask,
        completion: &Completion,
    ) -> Result<LlmResult, TaskError> {
        result(prepared, self.tokenizer()?, completion)
    }
}

/// A task on the engine. Dropping it cancels the task.
pub struct RunningLlmTask {
    prepared: PreparedLlmTask,
    tokenizer: Tokenizer,
    task: Task,
}

impl RunningLlmTask {
    pub fn prepared(&self) -> &PreparedLlmTask {
        &self.prepared
    }

    pub fn poll_event(&mut self, context: &mut Context) -> Poll<TaskEvent> {
        self.task.poll_event(context)
    }

    /// Blocks until the task ends, so it must not be called from async code.
    pub fn finish(self) -> Result<(LlmResult, Completion), RunError> {
        let completion = self.task.wait()?;
        Ok((result(&self.prepared, &self.tokenizer, &completion)?, completion))
    }

    pub fn result(&self, completion: &Completion) -> Result<LlmResult, TaskError> {
        result(&self.prepared, &self.tokenizer, completion)
    }
}

fn result(
    prepared: &PreparedLlmTask,
    tokenizer: &Tokenizer,
    completion: &Completion,
) -> Result<LlmResult, TaskError> {
    if completion.finish == Finish::Context {
        // The stock worker would have gone on, so these are not its bytes.
        let tokens = completion.rows[0].len();
        return Err(TaskError::execution(format_args!(
            "the context was full after {tokens} new tokens; lower max_new_tokens or raise --context"
        )));
    }
    prepared.result(&completion.rows, tokenizer)
}
