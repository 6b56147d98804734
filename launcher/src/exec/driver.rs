//! Starts and stops the processes, and passes their output on.

use std::ffi::OsString;
use std::io::{self, Stderr, Stdout};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Instant;

use super::console::Console;
use super::environment::Environment;
use crate::devices::Machine;
use crate::host::{Child, Exit, Output};
use crate::supervisor::program::{Action, Failure, Group};

pub struct Program {
    pub name: OsString,
    pub arguments: Vec<OsString>,
    pub max_restarts: u32,
    /// For each rank, where the user has chosen.
    pub threads: Option<usize>,
}

#[derive(Debug, thiserror::Error)]
pub enum ExecError {
    #[error(transparent)]
    Failed(Failure),
    #[error("cannot start {program:?}: {why}")]
    NotFound { program: OsString, why: &'static str },
    #[error("cannot start {program:?}: {why}")]
    CannotRun { program: OsString, why: String },
    #[error("cannot find a free port on loopback for MASTER_PORT: {0}")]
    NoPort(io::Error),
    #[error("cannot write to stdout: {0}")]
    Stdout(io::Error),
}

enum Event {
    Exited(usize, Exit),
    StdoutFailed(io::Error),
}

/// Runs one process for each of the machine's slots, until all of one attempt have succeeded.
pub fn run(program: &Program, machine: &Machine) -> Result<(), ExecError> {
    let world_size = machine.slots.len();
    let (sender, events) = mpsc::channel();
    let relay = Arc::new(Relay {
        stdout: Mutex::new(Console::new(io::stdout())),
        stderr: Mutex::new(Console::new(io::stderr())),
        events: sender,
    });
    let mut environment = Environment::new(program, machine);
    let mut group = Group::new(world_size, program.max_restarts, Instant::now());
    let mut ranks = Ranks(Vec::new());
    loop {
        let event = match group.deadline() {
            Some(due) => events.recv_timeout(due.saturating_duration_since(Instant::now())).ok(),
            None => events.recv().ok(),
        };
        let actions = match event {
            Some(Event::Exited(rank, exit)) => group.exited(rank, &exit, Instant::now()),
            Some(Event::StdoutFailed(error)) => return Err(ExecError::Stdout(error)),
            None => group.tick(Instant::now()),
        };
        for action in actions {
            match action {
                Action::Start { restarts } => {
                    environment.start_attempt(restarts).map_err(ExecError::NoPort)?;
                    ranks.0.clear();
                    for rank in 0..world_size {
                        let child = relay.spawn(rank, environment.command(rank));
                        ranks.0.push(child.map_err(|error| explain(program, &error))?);
                    }
                }
                Action::Terminate => ranks.0.iter().for_each(Child::terminate),
                Action::Kill => ranks.0.iter().for_each(Child::kill),
                Action::Warn(text) => tracing::warn!("{text}"),
                Action::End(outcome) => return outcome.map_err(ExecError::Failed),
            }
        }
    }
}

/// An early return takes their process groups with it.
struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        self.0.iter().for_each(Child::kill);
    }
}

/// What the children's threads share. A slow reader holds the ranks up, as it would any program.
struct Relay {
    stdout: Mutex<Console<Stdout>>,
    stderr: Mutex<Console<Stderr>>,
    events: mpsc::Sender<Event>,
}

impl Relay {
    fn spawn(self: &Arc<Self>, rank: usize, command: Command) -> io::Result<Child> {
        let relay = self.clone();
        let on_line = move |output, line: &[u8]| match output {
            Output::Stdout => relay.check(lock(&relay.stdout).write(rank, line)),
            Output::Stderr => drop(lock(&relay.stderr).write(rank, line)),
        };
        let relay = self.clone();
        let on_exit = move |exit: Option<Exit>| {
            relay.check(lock(&relay.stdout).finish(rank));
            let _ = lock(&relay.stderr).finish(rank);
            let _ = exit.map(|exit| relay.events.send(Event::Exited(rank, exit)));
        };
        let child = Child::spawn(command, &[], on_line, on_exit)?;
        tracing::debug!(rank, pid = child.pid(), "started");
        Ok(child)
    }

    fn check(&self, written: io::Result<()>) {
        let _ = written.map_err(|error| self.events.send(Event::StdoutFailed(error)));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn explain(program: &Program, error: &io::Error) -> ExecError {
    let program = program.name.clone();
    let (is_file, is_path) =
        (Path::new(&program).is_file(), program.as_encoded_bytes().contains(&b'/'));
    let is_command_line = program.as_encoded_bytes().contains(&b' ');
    match error.kind() {
        io::ErrorKind::NotFound => {
            let why = match (is_path, is_file) {
                (true, true) => "its interpreter is missing; check its #! line and line endings",
                (_, false) if is_command_line => {
                    "there is no such program; give its arguments as separate words, or use sh -c"
                }
                (true, false) => "there is no such file",
                (false, true) => "it is not on PATH; put ./ or an interpreter (python) before it",
                (false, false) => "it is not on PATH",
            };
            ExecError::NotFound { program, why }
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
