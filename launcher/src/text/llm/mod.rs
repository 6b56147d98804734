//! A language model by name: its files, its plan and its text side, ready for tasks.

mod preprocessor;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::{Context, Poll};

use crynux_protocol::description::{DType, Vision};
use crynux_protocol::job::{Job, Token};
use crynux_protocol::weights::Weights;

use self::preprocessor::{TextSide, TextSides};
use crate::crynux::task::{
    self as crynux, Executor, GenerationConfig, LlmResult, LlmTask, Origin, Prepared, TaskError,
};
use crate::devices::Machine;
use crate::engine::{Completion, Engine, EngineError, Finish, Model, Task, TaskEvent};
use crate::models::hub::{self, HubError, HubOptions, Need};
use crate::models::{AbsentTower, CheckpointError, ConfigError, FileSet, ModelConfig, Quirks};
use crate::planner::{self, PlanError, PlanOptions};
use crate::ranks::supervisor::Halt;
use crate::text::prompt::Tokenizer;
use crate::util::digests::UnreadableFile;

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
    #[error(transparent)]
    Changed(#[from] UnreadableFile),
}

impl From<OpenError> for TaskError {
    fn from(error: OpenError) -> Self {
        let summary = match &error {
            OpenError::Hub(HubError::Damaged { .. }) => {
                return Self::damaged_model(error).summarised("its files are damaged");
            }
            OpenError::Hub(absent) if absent.is_absent() => {
                return Self::model_not_downloaded(error).summarised("its files are not available");
            }
            OpenError::Hub(_) => "the model's files cannot be fetched",
            OpenError::Config(_) => "the model's configuration is unreadable or not supported",
            OpenError::Plan(_) => "the model cannot be placed on these devices",
            OpenError::Checkpoint(_) => "the model's weights cannot be used",
            OpenError::Changed(_) => "the model's files have changed",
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
            EngineError::Refused(_) | EngineError::FilesChanged(_) | EngineError::Poisoned(_) => {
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
    let config = read_config(&folder)?;
    Ok((folder, config))
}

fn read_config(folder: &Path) -> Result<ModelConfig, OpenError> {
    let mut config = ModelConfig::load(folder)?;
    config.fit_to_checkpoint(folder);
    Ok(config)
}

pub struct Llm {
    pub model: Arc<Model>,
    pub files: FileSet,
    /// The checkpoint's own, which `auto` stands for.
    pub auto_dtype: DType,
    pub absent_tower: Option<AbsentTower>,
    folder: PathBuf,
    pub has_own_code: bool,
    pub quirks: Quirks,
    pub is_on_cards: bool,
    text: TextSides,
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
        let (_, config) = describe(name, Need::Config, hub)?;
        let likely = dtype.or(config.dtype).unwrap_or(DType::Float16);
        planner::plan(&config.description, likely, machine, options)?;

        let folder = hub::fetch(name, Need::Model, hub)?;
        let listed = folder.clone();
        let files = FileSet::of_settings(move || hub::settings_files(&listed));
        // Again, since the download may have brought another revision.
        let config = read_config(&folder)?;
        let weights = Weights::Checkpoint(config.checkpoint(&folder)?);
        Self::new(folder, files, config, weights, dtype, machine, options)
    }

    pub(crate) fn new(
        folder: PathBuf,
        settings: FileSet,
        config: ModelConfig,
        weights: Weights,
        dtype: Option<DType>,
        machine: &Machine,
        options: &PlanOptions,
    ) -> Result<Self, OpenError> {
        let auto_dtype = config.auto_dtype(&folder);
        let dtype = dtype.unwrap_or(auto_dtype);
        Ok(Self {
            files: settings.with_weights(&weights),
            auto_dtype,
            folder,
            has_own_code: config.has_own_code,
            quirks: config.quirks(),
            absent_tower: config.absent_tower,
            model: Model::new(config.description, weights, dtype, machine, options)?,
            is_on_cards: machine.is_cuda(),
            text: TextSides::default(),
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// What the configuration describes, whether or not the checkpoint has it.
    fn vision(&self) -> Option<&Vision> {
        let absent = self.absent_tower.as_ref().map(|tower| &tower.vision);
        self.model.description().vision.as_ref().or(absent)
    }

    /// For a task that runs at once.
    pub fn prepare(&self, task: &LlmTask) -> Result<Prepared, TaskError> {
        self.encode(task)?.with_decoded_images()
    }

    /// For a task that may wait behind others.
    pub fn prepare_for_queue(&self, task: &LlmTask) -> Result<Prepared, TaskError> {
        self.encode(task)?.with_checked_images()
    }

    fn encode(&self, task: &LlmTask) -> Result<Prepared, TaskError> {
        if let Some(tower) = self.absent_tower.as_ref().filter(|_| task.has_images()) {
            return Err(TaskError::execution(tower));
        }
        let TextSide { tokenizer, defaults, .. } = self.text(task.origin)?;
        let processor = match (task.has_images(), task.origin) {
            (true, origin) => self.processor(origin)?,
            (false, Origin::Prompt) => self.chat_processor(),
            (false, Origin::Crynux) => None,
        };
        let mut prepared = if let Some(processor) = processor {
            let context = self.model.plan().context;
            crynux::prepare_with_processor(task, tokenizer, defaults, processor, context)?
        } else {
            let prepared = crynux::prepare(task, tokenizer, defaults, self.executor())?;
            match self.vision() {
                Some(vision) => prepared.on_vision_model(vision.image_token)?,
                None => prepared,
            }
        };
        // The engine would choose the same, but `verify` must know first.
        self.model.choose_rope_scaling(&mut prepared.job);
        Ok(prepared)
    }

    /// See [`crynux::sampling_job`].
    pub fn sampling_job(
        &self,
        config: GenerationConfig,
        prompt: Vec<Token>,
    ) -> Result<Job, TaskError> {
        crynux::sampling_job(config, &self.text(Origin::Prompt)?.defaults, prompt)
    }

    /// Queues a task. The model loads while its prompt is made.
    pub fn start(&self, engine: &Engine, task: &LlmTask) -> Result<Running, RunError> {
        engine.preload(&self.model);
        self.submit(engine, self.prepare(task)?)
    }

    /// The second half of [`Self::start`], for a caller that adjusts the job.
    pub fn submit(&self, engine: &Engine, mut prepared: Prepared) -> Result<Running, RunError> {
        let tokenizer = self.tokenizer(prepared.origin)?.clone();
        let task = engine.submit(&self.model, prepared.take_request())?;
        Ok(Running { prepared, tokenizer, task })
    }

    pub(crate) fn executor(&self) -> Executor {
        match self.model.plan().all_reduces() {
            true => Executor::TensorParallel,
            // Under `invariant` the mode must not change the prompt either.
            false => Executor::Classic,
        }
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
