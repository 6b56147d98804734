//! A language model by name: its files, its plan and its text side, ready for tasks.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crynux_protocol::description::DType;
use crynux_protocol::job::Sampling;
use crynux_protocol::plan::{Mode, Numerics};
use crynux_protocol::weights::Weights;

use crate::crynux::{self, Executor, GenerationDefaults, LlmTask, Origin, Prepared, TaskError};
use crate::devices::Machine;
use crate::engine::Model;
use crate::hub::{self, HubError, HubOptions, Need};
use crate::models::{CheckpointError, ConfigError, ModelConfig};
use crate::planner::{self, PlanError, PlanOptions};
use crate::prompt::Tokenizer;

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
        match error {
            OpenError::Hub(error) if error.is_absent() => Self::model_not_downloaded(error),
            error => Self::execution(error),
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
    /// Read on first use, by when the ranks are already starting.
    text: OnceLock<Result<(Tokenizer, GenerationDefaults), TaskError>>,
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
        let model = Model::new(config.description, weights, dtype, machine, options)?;
        Ok(Self { model, folder, text: OnceLock::new() })
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer, TaskError> {
        Ok(&self.text()?.0)
    }

    pub fn prepare(&self, task: &LlmTask) -> Result<Prepared, TaskError> {
        let (tokenizer, defaults) = self.text()?;
        let executor = match (self.model.plan().numerics, self.model.plan().mode) {
            (Numerics::Reference, Mode::TensorParallel) => Executor::TensorParallel,
            // Under `invariant` the mode must not change the prompt either.
            _ => Executor::Classic,
        };
        let prepared = crynux::prepare(task, tokenizer, defaults, executor)?;
        let copies_head =
            executor == Executor::TensorParallel && self.model.description().tied_head;
        if copies_head
            && task.origin == Origin::Crynux
            && prepared.job.sampling != Sampling::default()
        {
            tracing::warn!(
                "with a tied head under tensor parallel, the stock worker fails or gives other \
                 bytes for anything but plain greedy; --mode device-map matches it"
            );
        }
        Ok(prepared)
    }

    fn text(&self) -> Result<&(Tokenizer, GenerationDefaults), TaskError> {
        let load = || {
            let tokenizer = Tokenizer::load(&self.folder).map_err(TaskError::execution)?;
            Ok((tokenizer, GenerationDefaults::load(&self.folder)?))
        };
        self.text.get_or_init(load).as_ref().map_err(Clone::clone)
    }
}
