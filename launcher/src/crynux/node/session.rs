//! One connection to the node.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::dispatch::Dispatcher;
use crate::crynux::wire::frames::{
    Hello, MalformedFrame, Outcome, Reply, Role, TaskFrame, Welcome,
};
use crate::crynux::wire::socket::{self, Reader, SocketError, Writer};

/// How often an idle worker polls its delegate.
const IDLE_POLL: Duration = Duration::from_millis(250);

/// Why a session is over. The node then cancels its pending tasks.
#[derive(Debug, thiserror::Error)]
pub enum SessionEnd {
    #[error(transparent)]
    Socket(#[from] SocketError),
    #[error("the node sent {0}")]
    Malformed(#[from] MalformedFrame),
    #[error("{0}")]
    Reading(String),
    #[error("the stock worker has updated itself to {0}")]
    NewVersion(String),
}

pub struct Session {
    pub hello: Hello,
    writer: Writer,
    tasks: mpsc::Receiver<TaskFrame>,
    /// Set as soon as the socket fails, even while a task runs.
    lost: Arc<OnceLock<String>>,
}

impl Session {
    pub fn open(url: &str, hello: Hello) -> Result<Self, SessionEnd> {
        let (mut reader, mut writer) = socket::connect(url)?;
        writer.send(&hello)?;
        let Welcome { worker_id } = Welcome::parse(&reader.read()?)?;
        reader.clear_read_timeout()?;
        let Hello { role, version } = &hello;
        tracing::info!("connected to the node as {role} worker {worker_id}, version {version}");

        let ((sender, tasks), lost) = (mpsc::channel(), Arc::new(OnceLock::new()));
        let (role, loss) = (*role, lost.clone());
        thread::spawn(move || {
            if let Err(why) = read_tasks(&mut reader, role, &sender) {
                let _ = loss.set(why.to_string());
            }
        });
        Ok(Self { hello, writer, tasks, lost })
    }

    /// Answers tasks in order, for as long as the connection lasts.
    pub fn serve(mut self, dispatcher: &mut Dispatcher) -> SessionEnd {
        let ended = loop {
            if let Some(why) = self.lost.get() {
                break SessionEnd::Reading(why.clone());
            }
            match self.tasks.recv_timeout(IDLE_POLL) {
                Ok(task) => match self.run_and_reply(&task, dispatcher) {
                    Ok(()) => {}
                    Err(error) => break error.into(),
                },
                // The node learns a version only from a new connection.
                Err(RecvTimeoutError::Timeout) => match dispatcher.version() {
                    version if version == self.hello.version => {}
                    version => break SessionEnd::NewVersion(version.into()),
                },
                Err(RecvTimeoutError::Disconnected) => {
                    self.lost.get_or_init(|| SocketError::Closed.to_string());
                }
            }
        };
        self.tasks.try_iter().for_each(|task| report_cancelled(&task));
        ended
    }

    fn run_and_reply(
        &mut self,
        task: &TaskFrame,
        dispatcher: &mut Dispatcher,
    ) -> Result<(), SocketError> {
        let start = Instant::now();
        let Some(result) = dispatcher.run(task, &|| self.lost.get().is_some()) else {
            report_cancelled(task);
            return Ok(());
        };
        let (id, seconds) = (&task.id, start.elapsed().as_secs_f64());
        match &result {
            Outcome::Success => tracing::info!("task {id:?} succeeded in {seconds:.2} s"),
            Outcome::Error { traceback, .. } => {
                let cause = traceback.lines().rfind(|line| !line.is_empty()).unwrap_or_default();
                tracing::error!("task {id:?} failed in {seconds:.2} s: {cause}");
            }
        }
        let reply = Reply { task_name: task.role(), task_id: id.clone(), result };
        self.writer.send(&reply).inspect_err(|_| report_cancelled(task))
    }
}

fn report_cancelled(task: &TaskFrame) {
    tracing::warn!("task {:?} is cancelled, since its connection has ended", task.id);
}

fn read_tasks(
    reader: &mut Reader,
    role: Role,
    tasks: &mpsc::Sender<TaskFrame>,
) -> Result<(), SessionEnd> {
    loop {
        let task = TaskFrame::parse(reader.read()?)?;
        if task.role() != role {
            tracing::warn!(
                "task {:?} is for the {} worker, and gets no reply",
                task.id,
                task.role()
            );
        } else if tasks.send(task).is_err() {
            return Ok(());
        }
    }
}
