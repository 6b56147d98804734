//! Starts and stops this machine's processes, and passes their output on.

use std::io::{self, Stderr, Stdout};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::ExecError;
use super::console::Console;
use super::environment::Environment;
use super::error::explain;
use crate::ranks::cluster::{Attempt, RoleSender};
use crate::util::process::{Child, Exit, GRACE, Output};

pub enum Event {
    Exited(usize, Exit),
    StdoutFailed(io::Error),
}

/// Dropping this ends the children's process groups as SIGTERM would.
pub struct Processes<'a> {
    environment: Environment<'a>,
    relay: Arc<Relay>,
    children: Vec<Child>,
}

impl<'a> Processes<'a> {
    pub fn new(environment: Environment<'a>, send_event: RoleSender<Event>) -> Self {
        let stdout = Mutex::new(Console::new(io::stdout()));
        let stderr = Mutex::new(Console::new(io::stderr()));
        Self {
            environment,
            relay: Arc::new(Relay { stdout, stderr, send_event }),
            children: Vec::new(),
        }
    }

    pub fn start(&mut self, attempt: &Attempt) -> Result<(), ExecError> {
        self.children.clear();
        for rank in self.environment.cluster.own.clone() {
            let command = self.environment.command(rank, attempt);
            let child = self.relay.spawn(rank, command, self.environment.shows_output(rank));
            self.children.push(child.map_err(|error| explain(self.environment.program, &error))?);
        }
        Ok(())
    }

    pub fn terminate(&self) {
        self.children.iter().for_each(Child::terminate);
    }

    pub fn kill(&self) {
        self.children.iter().for_each(Child::kill);
    }
}

impl Drop for Processes<'_> {
    fn drop(&mut self) {
        self.terminate();
        let deadline = Instant::now() + GRACE;
        self.children.iter().for_each(|child| child.await_exit(deadline));
        self.kill();
    }
}

/// What the children's threads share. A slow reader holds the ranks up, as it would any program.
struct Relay {
    stdout: Mutex<Console<Stdout>>,
    stderr: Mutex<Console<Stderr>>,
    send_event: RoleSender<Event>,
}

impl Relay {
    fn spawn(self: &Arc<Self>, rank: usize, command: Command, is_shown: bool) -> io::Result<Child> {
        let relay = self.clone();
        let on_line = move |output, line: &[u8]| match output {
            _ if !is_shown => {}
            Output::Stdout => relay.check(lock(&relay.stdout).write(rank, line)),
            Output::Stderr => drop(lock(&relay.stderr).write(rank, line)),
        };
        let relay = self.clone();
        let on_exit = move |exit: Option<Exit>| {
            relay.check(lock(&relay.stdout).finish(rank));
            let _ = lock(&relay.stderr).finish(rank);
            let _ = exit.map(|exit| (relay.send_event)(Event::Exited(rank, exit)));
        };
        let child = Child::spawn(command, &[], on_line, on_exit)?;
        tracing::debug!(rank, pid = child.pid(), "started");
        Ok(child)
    }

    fn check(&self, written: io::Result<()>) {
        let _ = written.map_err(|error| (self.send_event)(Event::StdoutFailed(error)));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
