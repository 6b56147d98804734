//! Failures in the words that a node looks for.

use std::fmt::Display;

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

/// A node searches the whole message for the kinds' words, so `detail` never quotes task text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{kind}: {detail}")]
pub struct TaskError {
    pub kind: TaskErrorKind,
    pub detail: String,
}

impl TaskError {
    pub fn execution(detail: impl Display) -> Self {
        Self::new(TaskErrorKind::Execution, detail)
    }

    pub fn model_not_downloaded(detail: impl Display) -> Self {
        Self::new(TaskErrorKind::ModelNotDownloaded, detail)
    }

    /// The text for a node, which finds this kind's words in it and no other kind's.
    pub fn traceback(&self) -> String {
        Self::new(self.kind, &self.detail).to_string()
    }

    pub(super) fn invalid(detail: impl Display) -> Self {
        Self::new(TaskErrorKind::ArgsInvalid, detail)
    }

    /// For what the stock worker may run but we cannot.
    pub(super) fn unsupported(what: impl Display) -> Self {
        Self::execution(format_args!("{what} is not supported"))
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
        Self { kind, detail }
    }
}
