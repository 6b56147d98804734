//! The read-only status page of `node --listen`.

use super::NodeOptions;
use crate::crynux::task::TaskError;
use crate::crynux::wire::{Outcome, Reply, TaskFrame, TaskKind};
use crate::devices::Machine;
use crate::web::http::{Running, Server};
use crate::web::status::{self, StatusTracker, TaskRecorder};

pub struct StatusPage {
    pub tracker: StatusTracker,
    _server: Running,
}

impl StatusPage {
    /// Only the inference role opens it, since a node gives both roles one command line. A port
    /// that is taken costs only the page, since a node would not notice our exit.
    pub fn open(options: &NodeOptions, machine: Option<&Machine>) -> Option<Self> {
        let server = Server::bind(options.listen.as_ref()?, &options.access)
            .inspect_err(|error| tracing::warn!("going on without a status page: {error}"))
            .ok()?;
        let tracker = StatusTracker::new(&options.devices, &options.plan, machine, Vec::new());
        Some(Self { _server: server.spawn(status::routes(tracker.clone())), tracker })
    }

    pub fn begin(&self, task: &TaskFrame, model: &str) -> TaskRecorder {
        let kind = match task.kind {
            TaskKind::Llm(_) => "llm",
            TaskKind::Images(_) => "image",
            _ => "other",
        };
        self.tracker.begin(model, kind)
    }
}

pub fn finish_task(entry: TaskRecorder, attempt: &Result<Reply, TaskError>) {
    match attempt.as_ref().map(|reply| &reply.outcome) {
        Ok(Outcome::Success) => entry.succeed(),
        // Its traceback may quote the task.
        Ok(_) => entry.fail("the stock worker reported an error; see the log"),
        Err(error) => entry.fail(&error.traceback()),
    }
}
