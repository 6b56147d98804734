//! Keeps the stock worker running, and relays frames between it and the node.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, mem};

use tempfile::TempDir;

use super::process::{Process, Update};
use super::{DelegateError, DelegateSettings};
use crate::crynux::release::Release;
use crate::crynux::wire::socket::Frame;
use crate::crynux::wire::{Hello, Reply, Role, TaskFrame, Welcome};
use crate::util::cancel::CANCEL_POLL;

/// While no task needs it, a delegate that keeps dying is started no more often than this.
const RESTART_INTERVAL: Duration = Duration::from_secs(10);

/// Whoever the delegate works for.
pub trait Upstream {
    /// Whether the running task is no longer wanted.
    fn is_cancelled(&self) -> bool;

    /// A frame that has come for the delegate while it runs a task.
    fn next_frame(&self) -> Option<Frame> {
        None
    }

    /// Takes a frame of the delegate's that is not the awaited reply.
    fn relay(&self, _frame: Frame) {}
}

/// Dropping it ends the stock worker and all that it has started.
pub struct Delegate {
    command: String,
    role: Role,
    settings: DelegateSettings,
    hello: Hello,
    welcome: Welcome,
    process: Option<Process>,
    started: Instant,
    /// Its frames that no one was waiting for, until they are relayed.
    unsolicited: Vec<Frame>,
    /// If its current connection has carried frames that were [passed on](Self::pass_on), the ids
    /// of the unanswered tasks among them.
    passed_on: Option<Vec<String>>,
    has_dropped_work: bool,
    folder: PathBuf,
    _temporary: Option<TempDir>,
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
            hello: Hello::default(),
            welcome: Welcome { worker_id: 1.into(), ..Welcome::default() },
            process: None,
            started: Instant::now(),
            unsolicited: Vec::new(),
            passed_on: None,
            has_dropped_work: false,
            folder,
            _temporary: temporary,
        };
        delegate.await_connection(&|| false)?;
        Ok(delegate)
    }

    /// Its latest greeting. A self-update changes it.
    pub fn hello(&self) -> &Hello {
        &self.hello
    }

    /// `None` if its version is not described.
    pub fn release(&self) -> Option<&'static Release> {
        Release::of_worker(&self.hello.version)
    }

    pub fn may_hold_memory(&self) -> bool {
        self.process.as_ref().is_some_and(Process::may_hold_memory)
    }

    /// The delegate connects before we do, so it connects again if the node's welcome has news.
    pub fn set_welcome(&mut self, welcome: Welcome) {
        if mem::replace(&mut self.welcome, welcome).unknown != self.welcome.unknown {
            self.disconnect();
        }
    }

    /// Waits for as long as the task takes, unless it is cancelled. After an error the delegate has
    /// stopped working on the task, and the next call gets a fresh one.
    pub fn run(
        &mut self,
        task: &TaskFrame,
        upstream: &dyn Upstream,
    ) -> Result<Reply, DelegateError> {
        self.poll(upstream);
        self.await_connection(&|| upstream.is_cancelled())?;
        let reply = self.exchange(task, upstream);
        if reply.is_err() {
            self.unload()?;
        }
        reply
    }

    /// Sends a frame whose answer we would not recognise. [`Self::poll`] relays whatever comes.
    pub fn pass_on(
        &mut self,
        frame: Frame,
        task_id: Option<&str>,
        upstream: &dyn Upstream,
    ) -> Result<(), DelegateError> {
        self.poll(upstream);
        self.await_connection(&|| upstream.is_cancelled())?;
        self.passed_on.get_or_insert_default().extend(task_id.map(String::from));
        self.send(frame)
    }

    /// Whether a task that was passed on may still be running.
    pub fn is_busy(&self) -> bool {
        self.passed_on.as_ref().is_some_and(|unanswered| !unanswered.is_empty())
    }

    /// Whether it has dropped a connection that had carried such a frame, since the last call.
    pub fn take_dropped_work(&mut self) -> bool {
        mem::take(&mut self.has_dropped_work)
    }

    /// Makes the delegate drop its model, and waits until the memory is free. It stays up, and goes
    /// on updating itself.
    pub fn unload(&mut self) -> Result<(), DelegateError> {
        if !self.may_hold_memory() {
            return Ok(());
        }
        self.disconnect();
        // Stock connects again only once the process that held the model has ended.
        match self.await_connection(&|| false) {
            Err(error @ DelegateError::StillRunning(_)) => return Err(error),
            // It is gone, and so is its memory.
            Err(error) => tracing::warn!("{error}; it will be started again"),
            Ok(()) => {}
        }
        self.process.as_mut().map_or(Ok(()), Process::free_memory)
    }

    /// Relays the delegate's pending frames, and restarts it if it has died. Call it often while
    /// there is no task.
    pub fn poll(&mut self, upstream: &dyn Upstream) {
        self.keep_alive();
        self.unsolicited.drain(..).for_each(|frame| upstream.relay(frame));
    }

    /// [`Self::poll`] for while there is no node to relay to.
    pub fn keep_alive(&mut self) {
        while self.process.is_some() {
            match self.next_update(Duration::ZERO) {
                Ok(None) => return,
                Ok(Some(Update::Sent(frame))) => self.on_unsolicited(frame),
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

    /// The node has cancelled all that it had sent, and would refuse a late answer.
    pub fn on_node_lost(&mut self) {
        if self.is_busy() {
            self.unload().unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        (self.unsolicited, self.has_dropped_work) = (Vec::new(), false);
    }

    fn exchange(
        &mut self,
        task: &TaskFrame,
        upstream: &dyn Upstream,
    ) -> Result<Reply, DelegateError> {
        let broken = |why: &str| DelegateError::Disconnected(why.into());
        self.send(task.frame().into())?;
        while !upstream.is_cancelled() {
            while let Some(frame) = upstream.next_frame() {
                self.send(frame)?;
            }
            match self.next_update(CANCEL_POLL)? {
                Some(Update::Sent(frame)) => match frame.to_text().ok().and_then(Reply::parse) {
                    Some((id, reply)) if id == task.id => {
                        return reply.ok_or_else(|| broken("its result has no status"));
                    }
                    _ => {
                        self.on_unsolicited(frame);
                        self.unsolicited.drain(..).for_each(|frame| upstream.relay(frame));
                    }
                },
                Some(Update::Disconnected(why)) => return Err(broken(&why)),
                Some(Update::Connected(_)) => return Err(broken("it connected anew")),
                Some(Update::Stale) | None => {}
            }
        }
        Err(DelegateError::Cancelled)
    }

    fn on_unsolicited(&mut self, frame: Frame) {
        // Stock works in order, so it is also done with the earlier tasks, answered or not.
        if let Some((id, _)) = frame.to_text().ok().and_then(Reply::parse)
            && let Some(unanswered) = &mut self.passed_on
            && let Some(position) = unanswered.iter().position(|other| *other == id)
        {
            unanswered.drain(..=position);
        }
        self.unsolicited.push(frame);
    }

    fn send(&mut self, frame: Frame) -> Result<(), DelegateError> {
        let ended = || DelegateError::Disconnected("it has ended".into());
        self.process.as_mut().ok_or_else(ended)?.send(frame)
    }

    fn disconnect(&mut self) {
        self.passed_on = None;
        self.process.iter_mut().for_each(Process::disconnect);
    }

    fn await_connection(&mut self, cancelled: &dyn Fn() -> bool) -> Result<(), DelegateError> {
        if self.process.is_none() {
            self.spawn()?;
        }
        while self.process.as_ref().is_some_and(|process| !process.is_connected()) {
            if cancelled() {
                return Err(DelegateError::Cancelled);
            }
            self.next_update(CANCEL_POLL)?;
        }
        Ok(())
    }

    /// After an error there is no process.
    fn next_update(&mut self, timeout: Duration) -> Result<Option<Update>, DelegateError> {
        let Some(process) = &mut self.process else { return Ok(None) };
        let update = process.next_update(timeout, &self.welcome);
        if let Ok(Some(Update::Connected(_) | Update::Disconnected(_))) | Err(_) = &update {
            self.has_dropped_work |= self.passed_on.take().is_some();
        }
        match &update {
            Ok(Some(Update::Connected(hello))) => self.hello = hello.clone(),
            Err(_) => self.process.take().map_or(Ok(()), Process::stop)?,
            Ok(_) => {}
        }
        update
    }

    fn spawn(&mut self) -> Result<(), DelegateError> {
        self.started = Instant::now();
        let Self { command, role, settings, folder, .. } = self;
        let process = Process::spawn(|address| settings.command(command, *role, address, folder))?;
        self.process = Some(process);
        Ok(())
    }
}

impl Drop for Delegate {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.process.take().map(Process::stop) {
            tracing::warn!("{error}");
        }
    }
}
