//! The read-only status page of `node --listen`.

use serde::Deserialize;
use serde_json::Value;

use super::NodeOptions;
use super::native::Native;
use crate::crynux::task::TaskError;
use crate::crynux::wire::frames::{Outcome, TaskFrame, TaskKind};
use crate::web::http::{Running, Server};
use crate::web::status::{self, StatusTracker, TaskRecorder};

pub struct StatusPage {
    tracker: StatusTracker,
    _server: Running,
}

impl StatusPage {
    /// A port that is taken costs only the page, since a node would not notice our exit.
    pub fn open(options: &NodeOptions, native: &mut Native) -> Option<Self> {
        let server = Server::bind(options.listen.as_ref()?, &options.access)
            .inspect_err(|error| tracing::warn!("going on without a status page: {error}"))
            .ok()?;
        let machine = native.machine().ok();
        let tracker = StatusTracker::new(&options.devices, &options.plan, machine, Vec::new());
        native.show_on(tracker.clone());
        Some(Self { _server: server.spawn(status::routes(tracker.clone())), tracker })
    }

    pub fn begin(&self, task: &TaskFrame) -> TaskRecorder {
        #[derive(Deserialize)]
        struct Named {
            model: String,
        }
        match &task.kind {
            TaskKind::Llm { args, .. } => {
                let model = serde_json::from_str(args).map(|Named { model }| model);
                self.tracker.begin(&model.unwrap_or_default(), "llm")
            }
            TaskKind::Images { args, .. } => {
                let task: Value = serde_json::from_str(args).unwrap_or_default();
                let model = task["base_model"].as_str().or(task["base_model"]["name"].as_str());
                self.tracker.begin(model.unwrap_or_default(), "image")
            }
            _ => self.tracker.begin("", "other"),
        }
    }
}

pub fn finish_task(entry: TaskRecorder, attempt: &Result<Outcome, TaskError>) {
    match attempt {
        Ok(Outcome::Success) => entry.succeed(),
        // Its traceback may quote the task.
        Ok(Outcome::Error { .. }) => entry.fail("the stock worker reported an error; see the log"),
        Err(error) => entry.fail(&error.traceback()),
    }
}
