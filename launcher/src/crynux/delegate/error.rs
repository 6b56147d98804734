//! Why the delegate gave no reply.

use std::io;
use std::time::Duration;

use crate::util::process::Exit;

/// The delegate's own output may quote a task, so only `Display` shows it.
#[derive(Debug, thiserror::Error)]
pub enum DelegateError {
    #[error("cannot start the delegate: {0}")]
    Start(io::Error),
    #[error("the delegate {0}{words}", words = .0.last_output())]
    Exited(Exit),
    #[error(
        "the delegate did not connect within {} s; check that --delegate runs the stock worker",
        .0.as_secs()
    )]
    NeverConnected(Duration),
    #[error("the delegate's connection broke: {0}")]
    Disconnected(String),
    #[error("process {0} of the delegate was killed and is still there, with its memory")]
    StillRunning(u32),
    #[error("the task was cancelled")]
    Cancelled,
}

impl DelegateError {
    /// The message with nothing in it that the delegate has printed.
    pub fn without_output(&self) -> String {
        match self {
            Self::Exited(exit) => format!("the delegate {exit}"),
            error => error.to_string(),
        }
    }
}
