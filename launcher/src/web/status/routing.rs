//! How a node's tasks are divided between our engine and the stock worker.

use std::fmt;

use serde::Serialize;

/// How many reasons fit in a line of the log.
const LOGGED_REASONS: usize = 3;

/// The figures are of the latest inference tasks.
#[derive(Clone, Debug, Serialize)]
pub struct Routing {
    pub tasks: usize,
    pub native_tasks: usize,
    /// The stock worker's time for the native tasks over ours, without loading.
    pub speed_up: Option<f64>,
    /// The most frequent first.
    pub delegated: Vec<DelegatedTasks>,
    pub verifying: Vec<Verification>,
}

#[derive(Clone, Debug, Serialize)]
pub struct DelegatedTasks {
    pub model: String,
    pub reason: String,
    pub tasks: usize,
}

#[derive(Clone, Debug, Serialize)]
pub struct Verification {
    pub model: String,
    pub agreed_tokens: usize,
    pub needed_tokens: usize,
    pub kept_tasks: usize,
    /// What holds it up, other than a lack of tasks.
    pub obstacle: Option<String>,
}

impl Routing {
    pub(super) fn native_share(&self) -> Option<f64> {
        (self.tasks > 0).then(|| self.native_tasks as f64 / self.tasks as f64)
    }
}

impl fmt::Display for Routing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tasks, native_tasks, speed_up, delegated, verifying } = self;
        let percent = 100.0 * self.native_share().unwrap_or(0.0);
        write!(f, "{native_tasks} of the last {tasks} tasks ran natively ({percent:.0}%)")?;
        if let Some(speed_up) = speed_up {
            write!(f, ", {speed_up:.1} times as fast as the stock worker once loaded")?;
        }
        for DelegatedTasks { model, reason, tasks } in delegated.iter().take(LOGGED_REASONS) {
            let model = if model.is_empty() { "no named model" } else { model };
            write!(f, "; {tasks} of {} went to the delegate: {reason}", model.escape_debug())?;
        }
        let held_up = verifying.iter().filter_map(|it| Some((&it.model, it.obstacle.as_ref()?)));
        held_up
            .take(LOGGED_REASONS)
            .try_for_each(|(model, why)| write!(f, "; {model} waits: {why}"))
    }
}
