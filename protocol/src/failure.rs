//! The errors that a rank reports to the supervisor.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

/// Failures are classified by what the supervisor does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// A file, library or setting is wrong, so trying again cannot help.
    Configuration,
    /// An allocation failed. The rank itself is healthy.
    OutOfMemory,
    /// A collective failed or was aborted, usually because of a peer. The rank itself is healthy.
    Collective,
    /// A link delivered different values than were sent.
    Corruption,
    /// The device or the rank's own state can no longer be trusted.
    Fault,
}

impl FailureKind {
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { kind: self, message: message.into() }
    }
}
