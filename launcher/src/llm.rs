//! A language model by name: its files, its plan and its text side, ready for tasks.

mod differences;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use crynux_protocol::description::DType;
use crynux_protocol::job::{Job, Token};
use crynux_protocol::plan::{Mode, Numerics};
use crynux_protocol::weights::Weights;

use crate::crynux::{
    self, Executor, GenerationConfig, GenerationDefaults, LlmResult, LlmTask, Origin, Prepared,
    TaskError,
};
use crate::devices::Machine;
use crate::engine::{Completion, Engine, EngineError, Finish, Model, Task, TaskEvent};
use crate::hub::{self, HubError, HubOptions, Need};
use crate::images::Processor;
use crate::models::{CheckpointError, ConfigError, ModelConfig, Quirks};
use crate::planner::{self, PlanError, PlanOptions};
use crate::prompt::Tokenizer;
use crate::supervisor::Halt;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Hub(#[from] HubError),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
}

impl From<OpenError> for TaskError {
    fn from(error: OpenError) -> Self {
        let summary = match &error {
            OpenError::Hub(absent) if absent.is_absent() => {
                return Self::model_not_downloaded(error).summarised("its files are not available");
            }
            OpenError::Hub(_) => "the model's files cannot be fetched",
            OpenError::Config(_) => "the model's configuration is unreadable or not supported",
            OpenError::Plan(_) => "the model cannot be placed on these devices",
            OpenError::Checkpoint(_) => "the model's weights cannot be used",
        };
        Self::execution(error).summarised(summary)
    }
}

/// Why a task has no result. Either way it reads as a [`TaskError`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RunError {
    /// The engine can take the next task.
    #[error(transparent)]
    Task(#[from] TaskError),
    /// The engine will run no further task.
    #[error("{}", TaskError::execution(.0))]
    Halted(Halt),
}

impl From<EngineError> for RunError {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::Halted(halt) => Self::Halted(halt),
            // A rank's own words may hold the paths of the model's files.
            EngineError::Refused(_) | EngineError::Poisoned(_) => {
                TaskError::execution(error).summarised("a rank could not run the task").into()
            }
            error => Self::Task(TaskError::execution(error)),
        }
    }
}

impl From<RunError> for TaskError {
    fn from(error: RunError) -> Self {
        match error {
            RunError::Task(error) => error,
            RunError::Halted(halt) => Self::execution(halt).summarised("the engine has halted"),
        }
    }
}

/// A model's configuration, with no more fetched than `need` says.
pub fn describe(
    name: &str,
    need: Need,
    hub: &HubOptions,
) -> Result<(PathBuf, ModelConfig), OpenError> {
    let folder = hub::fetch(name, need, hub)?;
    let mut config = ModelConfig::load(&folder)?;
    config.untie_stored_head(&folder);
    Ok((folder, config))
}

pub struct Llm {
    pub model: Arc<Model>,
    folder: PathBuf,
    has_own_code: bool,
    quirks: Quirks,
    is_on_cards: bool,
    /// Read on first use, by when the ranks are already starting.
    text: OnceLock<Result<(Tokenizer, GenerationDefaults), TaskError>>,
    processor: OnceLock<Result<Processor, TaskError>>,
}

impl Llm {
    /// Plans the model and checks its files. `None` is the checkpoint's own dtype.
    pub fn open(
        name: &str,
        dtype: Option<DType>,
        machine: &Machine,
        options: &PlanOptions,
        hub: &HubOptions,
    ) -> Result<Self, OpenError> {
        // What is not supported or cannot fit is refused before any weights are downloaded.
        let (_, mut config) = describe(name, Need::Config, hub)?;
        let likely = dtype.or(config.dtype).unwrap_or(DType::Float16);
        planner::plan(&config.description, likely, machine, options)?;

        let folder = hub::fetch(name, Need::Model, hub)?;
        config.untie_stored_head(&folder);
        let weights = Weights::Checkpoint(config.checkpoint(&folder)?);
        let dtype = dtype.unwrap_or_else(|| config.auto_dtype(&folder));
        Self::new(folder, config, weights, dtype, machine, options)
    }

    fn new(
        folder: PathBuf,
        config: ModelConfig,
        weights: Weights,
        dtype: DType,
        machine: &Machine,
        options: &PlanOptions,
    ) -> Result<Self, OpenError> {
        Ok(Self {
            folder,
            has_own_code: config.has_own_code,
            quirks: config.quirks(),
            model: Model::new(config.description, weights, dtype, machine, options)?,
            is_on_cards: machine.is_cuda(),
            text: OnceLock::new(),
            processor: OnceLock::new(),
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer, TaskError> {
        Ok(&self.text()?.0)
    }

    /// `None` for a model that reads only text.
    pub fn processor(&self) -> Option<Result<&Processor, TaskError>> {
        let description = self.model.description();
        let vision = description.vision.as_ref()?;
        let load =
            || Ok(Processor::load(&self.folder, &description.family, vision, self.tokenizer()?)?);
        Some(self.processor.get_or_init(load).as_ref().map_err(Clone::clone))
    }

    /// The processor, if a conversation of the user's own should go through it even without images:
    /// a vision model's tokenizer may have no template, or one that drops plain text.
    pub fn chat_processor(&self) -> Option<&Processor> {
        self.processor()?.ok().filter(|processor| processor.chat_templates().is_some())
    }

    pub fn prepare(&self, task: &LlmTask) -> Result<Prepared, TaskError> {
        let mut prepared = self.encode(task)?;
        // The engine would choose the same, but `verify` must know first.
        self.model.choose_rotation(&mut prepared.job);
        Ok(prepared)
    }

    fn encode(&self, task: &LlmTask) -> Result<Prepared, TaskError> {
        let (tokenizer, defaults) = self.text()?;
        let processor = match (task.has_images(), task.origin) {
            (true, _) => self.processor().transpose()?,
            (false, Origin::Prompt) => self.chat_processor(),
            (false, Origin::Crynux) => None,
        };
        if let Some(processor) = processor {
            let context = self.model.plan().context;
            return crynux::prepare_with_processor(task, tokenizer, defaults, processor, context);
        }
        let prepared = crynux::prepare(task, tokenizer, defaults, self.executor())?;
        match &self.model.description().vision {
            Some(vision) => prepared.on_vision_model(vision.image_token),
            None => Ok(prepared),
        }
    }

    /// See [`crynux::sampling_job`].
    pub fn sampling_job(
        &self,
        config: GenerationConfig,
        prompt: Vec<Token>,
    ) -> Result<Job, TaskError> {
        crynux::sampling_job(config, &self.text()?.1, prompt)
    }

    /// Queues a task. The model loads while its prompt is made.
    pub fn start(&self, engine: &Engine, task: &LlmTask) -> Result<Running, RunError> {
        engine.preload(&self.model);
        self.submit(engine, self.prepare(task)?)
    }

    /// The second half of [`Self::start`], for a caller that adjusts the job.
    pub fn submit(&self, engine: &Engine, prepared: Prepared) -> Result<Running, RunError> {
        let tokenizer = self.tokenizer()?.clone();
        let task = engine.submit_until(&self.model, prepared.job.clone(), prepared.enough())?;
        Ok(Running { prepared, tokenizer, task })
    }

    fn executor(&self) -> Executor {
        match (self.model.plan().numerics, self.model.plan().mode) {
            (Numerics::Reference, Mode::TensorParallel) => Executor::TensorParallel,
            // Under `invariant` the mode must not change the prompt either.
            _ => Executor::Classic,
        }
    }

    fn text(&self) -> Result<&(Tokenizer, GenerationDefaults), TaskError> {
        let load = || {
            let tokenizer = Tokenizer::load(&self.folder).map_err(|error| {
                TaskError::execution(error).summarised("the model's tokenizer cannot be used")
            })?;
            Ok((tokenizer, GenerationDefaults::load(&self.folder)?))
        };
        self.text.get_or_init(load).as_ref().map_err(Clone::clone)
    }
}

/// A task on the engine. Dropping it cancels the task.
pub struct Running {
    prepared: Prepared,
    tokenizer: Tokenizer,
    task: Task,
}

impl Running {
    pub fn prepared(&self) -> &Prepared {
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

    pub fn result(&self, completion: &Completion) -> Result<LlmResult, RunError> {
        result(&self.prepared, &self.tokenizer, completion)
    }
}

fn result(
    prepared: &Prepared,
    tokenizer: &Tokenizer,
    completion: &Completion,
) -> Result<LlmResult, RunError> {
    if completion.finish == Finish::Context {
        // The stock worker would have gone on, so these are not its bytes.
        let tokens = completion.rows[0].len();
        return Err(RunError::Task(TaskError::execution(format_args!(
            "the context was full after {tokens} new tokens; lower max_new_tokens or raise --context"
        ))));
    }
    Ok(prepared.result(&completion.rows, tokenizer)?)
}
