//! Exit codes, which tell a service manager whether starting again can help.

use std::io::{self, Write};
use std::process::ExitCode;

use crate::crynux::task::RunError;
use crate::engine::EngineError;
use crate::frontends::bench::ServeBenchError;
use crate::frontends::exec::ExecError;
use crate::ranks::cluster::{self, ClusterError};
use crate::ranks::supervisor::HaltReason;
use crate::web::http::AccessError;

const FAILED: u8 = 1;
/// The code that clap gives for a usage error.
const USAGE: u8 = 2;
const RESTARTS_SPENT: u8 = 3;
const DEVICE_LOST: u8 = 4;
const BROKEN_LINKS: u8 = 5;
/// These two are the codes that a shell gives.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
/// As if SIGPIPE had ended us.
const BROKEN_PIPE: u8 = 141;

/// An error that carries its exit code.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: u8,
    pub message: String,
}

impl Failure {
    pub fn usage(message: impl Into<String>) -> Self {
        Self { code: USAGE, message: message.into() }
    }
}

impl From<RunError> for Failure {
    fn from(error: RunError) -> Self {
        let message = error.to_string();
        match error {
            RunError::Task(_) => Self { code: FAILED, message },
            RunError::Halted(halt) => Self { message, ..EngineError::Halted(halt).into() },
        }
    }
}

impl From<EngineError> for Failure {
    fn from(error: EngineError) -> Self {
        let code = match error {
            EngineError::Halted(HaltReason::RestartsSpent(_)) => RESTARTS_SPENT,
            EngineError::Halted(HaltReason::DeviceLost(_)) | EngineError::MachineLost(_) => {
                DEVICE_LOST
            }
            EngineError::Halted(HaltReason::BrokenLinks(_)) => BROKEN_LINKS,
            _ => FAILED,
        };
        Self { code, message: error.to_string() }
    }
}

impl From<ExecError> for Failure {
    fn from(error: ExecError) -> Self {
        let code = match &error {
            ExecError::Failed(failure) => failure.code.try_into().unwrap_or(FAILED),
            ExecError::NotFound { .. } => NOT_FOUND,
            ExecError::CannotRun { .. } => CANNOT_RUN,
            ExecError::NoPort(_)
            | ExecError::PortTaken(..)
            | ExecError::Stdout(_)
            | ExecError::Elsewhere(_) => FAILED,
            ExecError::MachineLost(_) => DEVICE_LOST,
        };
        Self { code, message: error.to_string() }
    }
}

impl From<AccessError> for Failure {
    fn from(error: AccessError) -> Self {
        Self { code: USAGE, message: error.to_string() }
    }
}

impl From<ServeBenchError> for Failure {
    fn from(error: ServeBenchError) -> Self {
        let code = if error.is_about_the_key() { USAGE } else { FAILED };
        Self { code, message: error.to_string() }
    }
}

impl From<ClusterError> for Failure {
    fn from(error: ClusterError) -> Self {
        let code = if let ClusterError::LeaderFailed(code, _) = error { code } else { FAILED };
        Self { code, message: error.to_string() }
    }
}

/// Prints any error and gives the exit code. Other machines of the job repeat both.
pub fn exit_code(outcome: anyhow::Result<()>) -> ExitCode {
    let Err(error) = outcome else {
        cluster::shut_down_followers(None);
        return ExitCode::SUCCESS;
    };
    if error.downcast_ref::<io::Error>().is_some_and(|io| io.kind() == io::ErrorKind::BrokenPipe) {
        cluster::shut_down_followers(None);
        return BROKEN_PIPE.into();
    }
    let _ = writeln!(io::stderr(), "error: {error:#}");
    let code = error.downcast_ref::<Failure>().map_or(FAILED, |failure| failure.code);
    cluster::shut_down_followers(Some((code, format!("{error:#}"))));
    code.into()
}
