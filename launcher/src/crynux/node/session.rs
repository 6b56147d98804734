//! One connection to the node.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::dispatch::Dispatcher;
use crate::crynux::delegate::{DelegateError, Upstream};
use crate::crynux::wire::socket::{self, Frame, Reader, SocketError, Writer};
use crate::crynux::wire::{Hello, MalformedFrame, Outcome, TaskFrame, Welcome, final_exception};

/// Why a session is over. The node then cancels its pending tasks.
#[derive(Debug, thiserror::Error)]
pub enum SessionEnd {
    #[error(transparent)]
    Socket(#[from] SocketError),
    #[error("the node sent {0}")]
    Malformed(#[from] MalformedFrame),
    #[error("{0}")]
    Lost(String),
    #[error("the stock worker has updated itself to {0}")]
    NewVersion(String),
    #[error(transparent)]
    Delegate(#[from] DelegateError),
    /// The node would have seen the stock worker do the same.
    #[error("the delegate has dropped its socket after a frame that we passed on")]
    Dropped,
}

enum Incoming {
    Task(TaskFrame),
    /// A task that we cannot read, which may need the devices. Its id is empty if it shows none.
    UnknownTask(Frame, String),
    /// Any other frame. It may be about the running task, so it does not wait for its end.
    Message(Frame),
}

pub struct Session {
    pub hello: Hello,
    writer: RefCell<Writer>,
    frames: mpsc::Receiver<Incoming>,
    /// The frames that have been received and not yet handled.
    waiting: RefCell<VecDeque<Incoming>>,
    /// Set as soon as the socket fails, even while a task runs.
    lost: Arc<OnceLock<String>>,
}

impl Session {
    pub fn open(url: &str, dispatcher: &mut Dispatcher) -> Result<Self, SessionEnd> {
        let hello = dispatcher.hello();
        let (mut reader, mut writer) = socket::connect(url)?;
        writer.send(hello.frame.as_str())?;
        let welcome = Welcome::parse(&reader.read_text()?)?;
        reader.clear_read_timeout()?;
        let (role, id, version) = (dispatcher.role(), &welcome.worker_id, &hello.version);
        tracing::info!("connected to the node as {role} worker {id}, version {version}");
        dispatcher.on_connected(welcome);

        let ((sender, frames), lost) = (mpsc::channel(), Arc::new(OnceLock::new()));
        let (has_delegate, loss) = (dispatcher.has_delegate(), lost.clone());
        thread::spawn(move || {
            if let Err(why) = read_frames(&mut reader, has_delegate, &sender) {
                let _ = loss.set(why.to_string());
            }
        });
        Ok(Self { hello, writer: writer.into(), frames, waiting: RefCell::default(), lost })
    }

    /// Answers tasks in order, for as long as the connection lasts.
    pub fn serve(self, dispatcher: &mut Dispatcher) -> SessionEnd {
        let ended = loop {
            if let Err(ended) = self.step(dispatcher) {
                break ended;
            }
        };
        for incoming in self.waiting.take().into_iter().chain(self.frames.try_iter()) {
            if let Incoming::Task(task) = incoming {
                report_cancelled(&task);
            }
        }
        dispatcher.on_disconnected();
        ended
    }

    fn step(&self, dispatcher: &mut Dispatcher) -> Result<(), SessionEnd> {
        if let Some(why) = self.lost.get() {
            return Err(SessionEnd::Lost(why.clone()));
        }
        let incoming = self.next(dispatcher.poll_interval());
        dispatcher.poll(self);
        match incoming {
            Some(Incoming::Task(task)) if dispatcher.relays_everything() => {
                dispatcher.pass_on_task(&task, self)?;
            }
            Some(Incoming::Task(task)) => self.run_and_reply(&task, dispatcher),
            Some(Incoming::UnknownTask(frame, id)) => dispatcher.pass_on(frame, Some(&id), self)?,
            Some(Incoming::Message(frame)) => dispatcher.pass_on(frame, None, self)?,
            None if dispatcher.take_dropped_work() => return Err(SessionEnd::Dropped),
            // The node learns a version only from a new connection.
            None => match dispatcher.hello().version {
                version if version != self.hello.version => {
                    return Err(SessionEnd::NewVersion(version));
                }
                _ => dispatcher.use_idle_time(&|| self.is_cancelled() || self.has_frame_waiting()),
            },
        }
        Ok(())
    }

    fn next(&self, timeout: Duration) -> Option<Incoming> {
        let waiting = self.waiting.borrow_mut().pop_front();
        waiting.or_else(|| match self.frames.recv_timeout(timeout) {
            Ok(incoming) => Some(incoming),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => {
                self.lose(&SocketError::Closed);
                None
            }
        })
    }

    fn has_frame_waiting(&self) -> bool {
        let mut waiting = self.waiting.borrow_mut();
        waiting.extend(self.frames.try_iter());
        !waiting.is_empty()
    }

    fn lose(&self, why: &SocketError) {
        self.lost.get_or_init(|| why.to_string());
    }

    fn run_and_reply(&self, task: &TaskFrame, dispatcher: &mut Dispatcher) {
        let (id, start) = (&task.id, Instant::now());
        if task.role != dispatcher.role() {
            return tracing::warn!(
                "task {id:?} is for the {} worker, and gets no reply",
                task.role
            );
        }
        let Some(reply) = dispatcher.run(task, self) else { return report_cancelled(task) };
        let seconds = start.elapsed().as_secs_f64();
        match &reply.outcome {
            Outcome::Success => tracing::info!("task {id:?} succeeded in {seconds:.2} s"),
            Outcome::Error(traceback) => {
                let cause = final_exception(traceback);
                tracing::error!("task {id:?} failed in {seconds:.2} s: {cause}");
            }
            Outcome::Other(status) => tracing::info!("task {id:?} ended as {status:?}"),
        }
        self.relay(reply.frame.into());
        if self.is_cancelled() {
            report_cancelled(task);
        }
    }
}

impl Upstream for Session {
    fn is_cancelled(&self) -> bool {
        self.lost.get().is_some()
    }

    fn next_frame(&self) -> Option<Frame> {
        let mut waiting = self.waiting.borrow_mut();
        waiting.extend(self.frames.try_iter());
        match waiting.pop_front_if(|next| matches!(next, Incoming::Message(_)))? {
            Incoming::Message(frame) => Some(frame),
            _ => None,
        }
    }

    fn relay(&self, frame: Frame) {
        self.writer.borrow_mut().send(frame).unwrap_or_else(|error| self.lose(&error));
    }
}

fn report_cancelled(task: &TaskFrame) {
    tracing::warn!("task {:?} is cancelled, since its connection has ended", task.id);
}

fn read_frames(
    reader: &mut Reader,
    has_delegate: bool,
    frames: &mpsc::Sender<Incoming>,
) -> Result<(), SessionEnd> {
    loop {
        let frame = reader.read()?;
        let task = match &frame {
            Frame::Text(text) => TaskFrame::parse(text).map_err(SessionEnd::from),
            _ => Err(SocketError::Binary.into()),
        };
        let incoming = match task {
            Ok(task) => Incoming::Task(task),
            Err(unreadable) if !has_delegate => return Err(unreadable),
            Err(_) => match task_id(&frame) {
                Some(id) => Incoming::UnknownTask(frame, id),
                None => Incoming::Message(frame),
            },
        };
        if frames.send(incoming).is_err() {
            return Ok(());
        }
    }
}

/// `None` if the frame holds no task.
fn task_id(frame: &Frame) -> Option<String> {
    let fields: Value = serde_json::from_str(frame.to_text().ok()?).ok()?;
    Some(fields.get("task")?["task_id"].as_str().unwrap_or_default().into())
}
