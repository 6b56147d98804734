//! One run of the delegate's command, and its current connection.

use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::listener::{Event, Listener};
use super::{DelegateError, orphans};
use crate::crynux::wire::socket::{Frame, Writer};
use crate::crynux::wire::{Hello, Welcome};
use crate::util::process::Child;

/// The node gives its workers 120 s, and ours should say what is wrong before that.
const START_TIMEOUT: Duration = Duration::from_secs(110);
/// Stock comes back at once from a dropped socket, and after 10 s from other errors.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// Each has its own port, so that an earlier one cannot connect.
pub struct Process {
    child: Child,
    events: mpsc::Receiver<Event>,
    _listener: Listener,
    connection: Option<(i64, Box<Writer>)>,
    /// When it must have connected, and how long it was given.
    connect_deadline: (Instant, Duration),
    /// Whether it has had work since its memory was last known to be free.
    may_hold_memory: bool,
    has_exited: bool,
}

pub enum Update {
    Connected(Hello),
    Sent(Frame),
    Disconnected(String),
    /// It is about an earlier connection.
    Stale,
}

impl Process {
    /// `command` gets the address of the port that stands in for the node.
    pub fn spawn(command: impl FnOnce(&str) -> Command) -> Result<Self, DelegateError> {
        let (sender, events) = mpsc::channel();
        let listener = Listener::start(sender.clone()).map_err(DelegateError::Start)?;
        let child = Child::spawn(
            command(&listener.address()),
            &[],
            |_, line| tracing::debug!("delegate: {}", String::from_utf8_lossy(line).trim_end()),
            move |exit| drop(exit.map(|exit| sender.send(Event::Exited(exit)))),
        );
        Ok(Self {
            child: child.map_err(DelegateError::Start)?,
            events,
            _listener: listener,
            connection: None,
            connect_deadline: (Instant::now() + START_TIMEOUT, START_TIMEOUT),
            may_hold_memory: false,
            has_exited: false,
        })
    }

    pub fn is_connected(&self) -> bool {
        self.connection.is_some()
    }

    pub fn may_hold_memory(&self) -> bool {
        self.may_hold_memory
    }

    pub fn send(&mut self, frame: Frame) -> Result<(), DelegateError> {
        let broken = |why: &dyn ToString| DelegateError::Disconnected(why.to_string());
        let (_, writer) = self.connection.as_mut().ok_or_else(|| broken(&"it has disconnected"))?;
        self.may_hold_memory = true;
        writer.send(frame).map_err(|error| broken(&error))
    }

    /// Stock then ends the process that holds its model, and connects again.
    pub fn disconnect(&mut self) {
        if self.connection.take().is_some() {
            self.connect_deadline = (Instant::now() + RECONNECT_TIMEOUT, RECONNECT_TIMEOUT);
        }
    }

    /// Call it once the process has connected again.
    pub fn free_memory(&mut self) -> Result<(), DelegateError> {
        orphans::kill_orphans(self.child.pid())?;
        self.may_hold_memory = false;
        Ok(())
    }

    /// A new connection is sent `welcome`. After an error the process is of no more use.
    pub fn next_update(
        &mut self,
        timeout: Duration,
        welcome: &Welcome,
    ) -> Result<Option<Update>, DelegateError> {
        let current = self.connection.as_ref().map(|(connection, _)| *connection);
        Ok(Some(match self.events.recv_timeout(timeout) {
            Ok(Event::Connected { connection, mut writer, hello }) => {
                tracing::debug!("the delegate has connected, as version {}", hello.version);
                // If this fails, the connection's own thread reports that it has ended.
                let _ = writer.send(serde_json::json!(welcome).to_string());
                self.connection = Some((connection, writer));
                Update::Connected(hello)
            }
            Ok(Event::Sent { connection, frame }) if current == Some(connection) => {
                Update::Sent(frame)
            }
            Ok(Event::Disconnected { connection, why }) if current == Some(connection) => {
                self.disconnect();
                Update::Disconnected(why)
            }
            Ok(Event::Sent { .. } | Event::Disconnected { .. }) => Update::Stale,
            Ok(Event::Exited(exit)) => {
                self.has_exited = true;
                return Err(DelegateError::Exited(exit));
            }
            Err(_) if current.is_none() && Instant::now() > self.connect_deadline.0 => {
                return Err(DelegateError::NeverConnected(self.connect_deadline.1));
            }
            Err(_) => return Ok(None),
        }))
    }

    /// Kills it and all that it has started, and waits until they are gone.
    pub fn stop(mut self) -> Result<(), DelegateError> {
        self.child.kill();
        let deadline = Instant::now() + KILL_TIMEOUT;
        while !self.has_exited {
            let event =
                self.events.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            let event = event.map_err(|_| DelegateError::StillRunning(self.child.pid()))?;
            self.has_exited = matches!(event, Event::Exited(_));
        }
        orphans::kill_orphans(self.child.pid())
    }
}
