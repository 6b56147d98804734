//! Starts the stock worker, keeps it running, and sends it tasks.

use std::fs;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use super::listener::{Event, Listener};
use super::{DelegateError, DelegateSettings, orphans};
use crate::crynux::wire::frames::{Outcome, Role, TaskFrame};
use crate::crynux::wire::socket::Writer;
use crate::util::process::Child;

/// The node gives its workers 120 s, and ours should say what is wrong before that.
const START_TIMEOUT: Duration = Duration::from_secs(110);
/// Stock comes back at once from a dropped socket, and after 10 s from other errors.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
/// While no task needs it, a delegate that keeps dying is started no more often than this.
const RESTART_INTERVAL: Duration = Duration::from_secs(10);
const CANCEL_POLL: Duration = Duration::from_millis(20);

/// Dropping it ends the stock worker and all that it has started.
pub struct Delegate {
    command: String,
    role: Role,
    settings: DelegateSettings,
    version: String,
    process: Option<Process>,
    started: Instant,
    folder: PathBuf,
    _temporary: Option<TempDir>,
}

/// One run of the delegate's command. Each has its own port, so that an earlier one cannot connect.
struct Process {
    child: Child,
    events: mpsc::Receiver<Event>,
    _listener: Listener,
    connection: Option<(i64, Box<Writer>)>,
    /// When it must have connected, and how long it was given.
    connect_deadline: (Instant, Duration),
    /// Whether it has had a task since its memory was last known to be free.
    may_hold_memory: bool,
    has_exited: bool,
}

impl Delegate {
    /// Runs the shell command line, and waits until the worker has connected.
    pub fn start(
        command: &str,
        role: Role,
        settings: &DelegateSettings,
    ) -> Result<Self, DelegateError> {
        let (folder, temporary) = match &settings.log_dir {
            Some(folder) => (folder.clone(), None),
            None => {
                let temporary = tempfile::tempdir().map_err(DelegateError::Start)?;
                (temporary.path().into(), Some(temporary))
            }
        };
        fs::create_dir_all(&folder).map_err(DelegateError::Start)?;
        let mut delegate = Self {
            command: command.into(),
            role,
            settings: settings.clone(),
            version: String::new(),
            process: None,
            started: Instant::now(),
            folder,
            _temporary: temporary,
        };
        delegate.await_connection(&|| false)?;
        Ok(delegate)
    }

    /// The version that it reported at its latest connection. A self-update changes it.
    pub fn version(&self) -> &str {
        &self.version
    }

    pub fn run(&mut self, task: &TaskFrame) -> Result<Outcome, DelegateError> {
        self.run_unless(task, &|| false)
    }

    /// Waits for as long as the task takes, unless `cancelled` turns true. After an error the
    /// delegate has stopped working on the task, and the next call gets a fresh one.
    pub fn run_unless(
        &mut self,
        task: &TaskFrame,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Outcome, DelegateError> {
        self.poll();
        self.await_connection(cancelled)?;
        let outcome = self.exchange(task, cancelled);
        if outcome.is_err() {
            self.release()?;
        }
        outcome
    }

    /// Makes the delegate drop its model, and waits until the memory is free. It stays up, and goes
    /// on updating itself.
    pub fn release(&mut self) -> Result<(), DelegateError> {
        let Some(process) = self.process.as_mut().filter(|it| it.may_hold_memory) else {
            return Ok(());
        };
        process.disconnect();
        // Stock connects again only once the process that held the model has ended.
        match self.await_connection(&|| false) {
            Err(error @ DelegateError::StillRunning(_)) => return Err(error),
            // It is gone, and so is its memory.
            Err(error) => tracing::warn!("{error}; it will be started again"),
            Ok(()) => {}
        }
        self.process.as_mut().map_or(Ok(()), |process| {
            orphans::kill_orphans(process.child.pid())?;
            process.may_hold_memory = false;
            Ok(())
        })
    }

    /// Handles the delegate's pending events, and restarts it if it has died. Call
    /// it often while there is no task.
    pub fn poll(&mut self) {
        while self.process.is_some() {
            match self.next_event(Duration::ZERO) {
                Ok(None) => return,
                Ok(Some(_)) => {}
                Err(error) => tracing::warn!("{error}; it will be started again"),
            }
        }
        if self.started.elapsed() > RESTART_INTERVAL
            && let Err(error) = self.spawn()
        {
            tracing::warn!("{error}");
        }
    }

    fn exchange(
        &mut self,
        task: &TaskFrame,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Outcome, DelegateError> {
        let broken = |why: &str| DelegateError::Disconnected(why.into());
        let process = self.process.as_mut().ok_or_else(|| broken("it has ended"))?;
        let (_, writer) =
            process.connection.as_mut().ok_or_else(|| broken("it has disconnected"))?;
        process.may_hold_memory = true;
        writer.send_text(task.frame()).map_err(|error| broken(&error.to_string()))?;
        while !cancelled() {
            match self.next_event(CANCEL_POLL)? {
                Some(Update::Reply(id, outcome)) if id == task.id => return Ok(outcome),
                Some(Update::Reply(..)) => return Err(broken("it answered another task")),
                Some(Update::Disconnected(why)) => return Err(broken(&why)),
                Some(Update::Connected) => return Err(broken("it connected anew")),
                Some(Update::Stale) | None => {}
            }
        }
        Err(DelegateError::Cancelled)
    }

    fn await_connection(&mut self, cancelled: &dyn Fn() -> bool) -> Result<(), DelegateError> {
        if self.process.is_none() {
            self.spawn()?;
        }
        while self.process.as_ref().is_some_and(|process| process.connection.is_none()) {
            if cancelled() {
                return Err(DelegateError::Cancelled);
            }
            self.next_event(CANCEL_POLL)?;
        }
        Ok(())
    }

    /// After an error there is no process.
    fn next_event(&mut self, timeout: Duration) -> Result<Option<Update>, DelegateError> {
        let Some(process) = &mut self.process else { return Ok(None) };
        let current = process.connection.as_ref().map(|(connection, _)| *connection);
        let error = match process.events.recv_timeout(timeout) {
            Ok(Event::Connected { connection, writer, version }) => {
                tracing::debug!("the delegate has connected, as version {version}");
                (process.connection, self.version) = (Some((connection, writer)), version);
                return Ok(Some(Update::Connected));
            }
            Ok(Event::Replied { connection, reply }) if current == Some(connection) => {
                return Ok(Some(Update::Reply(reply.task_id, reply.result)));
            }
            Ok(Event::Disconnected { connection, why }) if current == Some(connection) => {
                process.disconnect();
                return Ok(Some(Update::Disconnected(why)));
            }
            Ok(Event::Replied { .. } | Event::Disconnected { .. }) => {
                return Ok(Some(Update::Stale));
            }
            Ok(Event::Exited(exit)) => {
                process.has_exited = true;
                DelegateError::Exited(exit)
            }
            Err(_) if current.is_none() && Instant::now() > process.connect_deadline.0 => {
                DelegateError::NeverConnected(process.connect_deadline.1)
            }
            Err(_) => return Ok(None),
        };
        self.stop()?;
        Err(error)
    }

    fn spawn(&mut self) -> Result<(), DelegateError> {
        self.started = Instant::now();
        let (sender, events) = mpsc::channel();
        let listener = Listener::start(sender.clone()).map_err(DelegateError::Start)?;
        let child = Child::spawn(
            self.settings.command(&self.command, self.role, &listener.address(), &self.folder),
            &[],
            |_, line| tracing::debug!("delegate: {}", String::from_utf8_lossy(line).trim_end()),
            move |exit| drop(exit.map(|exit| sender.send(Event::Exited(exit)))),
        );
        self.process = Some(Process {
            child: child.map_err(DelegateError::Start)?,
            events,
            _listener: listener,
            connection: None,
            connect_deadline: (self.started + START_TIMEOUT, START_TIMEOUT),
            may_hold_memory: false,
            has_exited: false,
        });
        Ok(())
    }

    fn stop(&mut self) -> Result<(), DelegateError> {
        let Some(mut process) = self.process.take() else { return Ok(()) };
        process.child.kill();
        let deadline = Instant::now() + KILL_TIMEOUT;
        while !process.has_exited {
            let left = deadline.saturating_duration_since(Instant::now());
            let event = process.events.recv_timeout(left);
            let event = event.map_err(|_| DelegateError::StillRunning(process.child.pid()))?;
            process.has_exited = matches!(event, Event::Exited(_));
        }
        orphans::kill_orphans(process.child.pid())
    }
}

impl Drop for Delegate {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            tracing::warn!("{error}");
        }
    }
}

/// What an event means for a task in flight.
enum Update {
    Connected,
    Reply(String, Outcome),
    Disconnected(String),
    Stale,
}

impl Process {
    fn disconnect(&mut self) {
        if self.connection.take().is_some() {
            self.connect_deadline = (Instant::now() + RECONNECT_TIMEOUT, RECONNECT_TIMEOUT);
        }
    }
}
