//! A task's errors, in the words that a node searches for.

use std::fmt::Display;

use crate::crynux::release;
use crate::engine::EngineError;
use crate::ranks::supervisor::HaltReason;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TaskErrorKind {
    /// Counts as a vote on the network, so it is only for what the stock schema surely refuses.
    #[error("Task args invalid")]
    ArgsInvalid,
    #[error("Task model not downloaded")]
    ModelNotDownloaded,
    #[error("Task execution error")]
    Execution,
}

/// `Display` is for a person, and may show the model's name and paths but never the
/// conversation. A node gets [`Self::traceback`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{kind}: {detail}")]
pub struct TaskError {
    pub kind: TaskErrorKind,
    pub detail: String,
    /// The model's files are damaged, which the stock worker would not notice.
    pub is_damaged_model: bool,
    /// What a node is told instead of a detail that may hold text of the task.
    summary: Option<&'static str>,
}

impl TaskError {
    pub fn execution(detail: impl Display) -> Self {
        Self::new(TaskErrorKind::Execution, detail)
    }

    pub fn model_not_downloaded(detail: impl Display) -> Self {
        Self::new(TaskErrorKind::ModelNotDownloaded, detail)
    }

    pub fn damaged_model(detail: impl Display) -> Self {
        Self { is_damaged_model: true, ..Self::model_not_downloaded(detail) }
    }

    /// Gives a node `summary` in place of a detail that may hold the model's name, a path or a
    /// template's message.
    pub fn summarised(self, summary: &'static str) -> Self {
        Self { summary: Some(summary), ..self }
    }

    /// The text for a node, which searches all of it for the kinds' words. It has this kind's, no
    /// other kind's, and nothing of the task's text.
    pub fn traceback(&self) -> String {
        Self::new(self.kind, self.public_detail()).to_string()
    }

    /// The detail, or its summary if it may hold text of the task.
    pub fn public_detail(&self) -> &str {
        self.summary.unwrap_or(&self.detail)
    }

    pub(super) fn invalid(detail: impl Display) -> Self {
        Self::new(TaskErrorKind::ArgsInvalid, detail)
    }

    /// The error for something that the stock worker may run but we cannot.
    pub(super) fn unsupported(what: impl Display) -> Self {
        Self::execution(format_args!("{what} is not supported"))
    }

    pub(super) fn newer_release() -> Self {
        let newest = release::NEWEST.version;
        Self::unsupported(format_args!("a task for a newer stock worker than {newest}"))
    }

    fn new(kind: TaskErrorKind, detail: impl Display) -> Self {
        let mut detail = detail.to_string();
        // A path or a model's file could still carry another kind's words.
        for other in [
            TaskErrorKind::ArgsInvalid,
            TaskErrorKind::ModelNotDownloaded,
            TaskErrorKind::Execution,
        ] {
            let words = other.to_string();
            detail = detail.replace(&words, &words.to_lowercase());
        }
        Self { kind, detail, is_damaged_model: false, summary: None }
    }
}

/// Why a task has no result. Both variants display as a [`TaskError`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RunError {
    /// The engine can take the next task.
    #[error(transparent)]
    Task(#[from] TaskError),
    /// The engine will run no further task.
    #[error("{}", TaskError::execution(.0))]
    Halted(HaltReason),
}

impl From<EngineError> for RunError {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::Halted(halt) => Self::Halted(halt),
            // A rank's message may hold the paths of the model's files.
            EngineError::Refused(_)
            | EngineError::FilesChanged(_)
            | EngineError::RepeatedCrash(_) => {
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
