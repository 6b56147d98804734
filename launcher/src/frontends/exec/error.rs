//! Why a program did not run to its end.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use super::Program;
use crate::ranks::supervisor::program::Failure;

#[derive(Debug, thiserror::Error)]
pub enum ExecError {
    #[error(transparent)]
    Failed(Failure),
    #[error("cannot start {program:?}: {why}")]
    NotFound { program: OsString, why: &'static str },
    #[error("cannot start {program:?}: {why}")]
    CannotRun { program: OsString, why: String },
    #[error("cannot find a free port for MASTER_PORT: {0}")]
    NoPort(io::Error),
    #[error("cannot use --master-port {0}: {1}; leave it out, and a free port is chosen")]
    PortTaken(u16, io::Error),
    #[error("cannot write to stdout: {0}")]
    Stdout(io::Error),
    /// The error happened on another machine.
    #[error("{0}")]
    Elsewhere(String),
    #[error("{0}, and it has not come back; --rendezvous-timeout sets how long to wait")]
    MachineLost(String),
}

pub fn explain(program: &Program, error: &io::Error) -> ExecError {
    let program = program.name.clone();
    let (is_file, is_path) =
        (Path::new(&program).is_file(), program.as_encoded_bytes().contains(&b'/'));
    let is_command_line = program.as_encoded_bytes().contains(&b' ');
    let is_script = is_file && Path::new(&program).extension() == Some("py".as_ref());
    match error.kind() {
        io::ErrorKind::NotFound => {
            let why = match (is_path, is_file) {
                (true, true) => "its interpreter is missing; check its #! line and line endings",
                (_, false) if is_command_line => {
                    "there is no such program; give its arguments as separate words, or use sh -c"
                }
                (true, false) => "there is no such file",
                (false, true) if is_script => {
                    "it is not on PATH; to run it with Python, drop the -- (or --no-python) before it"
                }
                (false, true) => "it is not on PATH; put ./ or an interpreter (python) before it",
                (false, false) => "it is not on PATH",
            };
            ExecError::NotFound { program, why }
        }
        io::ErrorKind::PermissionDenied if is_script => {
            let why = "it is not executable; to run it with Python, drop the -- (or --no-python) \
                       before it";
            ExecError::CannotRun { program, why: why.into() }
        }
        io::ErrorKind::PermissionDenied if is_file => {
            let why = "it is not executable; put an interpreter (python) before it".into();
            ExecError::CannotRun { program, why }
        }
        io::ErrorKind::PermissionDenied if Path::new(&program).is_dir() => {
            ExecError::CannotRun { program, why: "it is a folder".into() }
        }
        _ => ExecError::CannotRun { program, why: error.to_string() },
    }
}
