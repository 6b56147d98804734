//! Counts tasks and remembers the latest. It holds none of their text.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::Serialize;

use super::lock;
use super::metrics::TaskMetrics;

/// How many running tasks are listed, and how many ended ones are kept.
pub(super) const LISTED_TASKS: usize = 20;
pub(super) const MAX_TEXT_CHARS: usize = 300;
const RATE_SECONDS: u64 = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Succeeded,
    Failed,
    Cancelled,
}

impl Outcome {
    const ALL: [Self; 3] = [Self::Succeeded, Self::Failed, Self::Cancelled];

    pub fn name(self) -> &'static str {
        match self {
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct TaskView {
    id: u64,
    model: String,
    kind: &'static str,
    /// `running`, or an outcome.
    state: &'static str,
    error: Option<String>,
    delegated: bool,
    /// In milliseconds since 1970.
    started_at: i64,
    seconds: f64,
    prompt_tokens: Option<usize>,
    /// How many of them came from the prefix cache.
    cached_tokens: usize,
    tokens: usize,
    first_token_seconds: Option<f64>,
    /// The decode rate, which leaves out the first token.
    tokens_per_s: Option<f64>,
}

#[derive(Debug, Serialize)]
pub(super) struct TasksView {
    pub in_flight: usize,
    succeeded: u64,
    failed: u64,
    cancelled: u64,
    refused: u64,
    /// The tokens generated in each of the last whole seconds, oldest first.
    tokens_by_second: Vec<u64>,
    /// Running ones, then ended ones, each newest first.
    recent: Vec<TaskView>,
    #[serde(skip)]
    pub metrics: TaskMetrics,
}

struct RunningTask {
    view: TaskView,
    started: Instant,
    /// When the first tokens came, and how many.
    first: Option<(Instant, usize)>,
}

impl RunningTask {
    fn view(&self) -> TaskView {
        TaskView { seconds: self.started.elapsed().as_secs_f64(), ..self.view.clone() }
    }
}

pub(super) struct TaskStats {
    created_at: Instant,
    last_id: u64,
    running: BTreeMap<u64, RunningTask>,
    ended: VecDeque<TaskView>,
    /// Keyed by the seconds since `created_at`.
    tokens_by_second: BTreeMap<u64, u64>,
    /// Indexed by [`Outcome`].
    outcome_counts: [u64; 3],
    refused: u64,
    metrics: TaskMetrics,
}

impl TaskStats {
    pub fn new() -> Self {
        Self {
            created_at: Instant::now(),
            last_id: 0,
            running: BTreeMap::new(),
            ended: VecDeque::new(),
            tokens_by_second: BTreeMap::new(),
            outcome_counts: [0; 3],
            refused: 0,
            metrics: TaskMetrics::new(),
        }
    }

    pub fn refused(&mut self, status: u16) {
        self.refused += 1;
        self.metrics.refused(status).inc();
    }

    pub fn view(&self) -> TasksView {
        let [succeeded, failed, cancelled] = self.outcome_counts;
        let now = self.created_at.elapsed().as_secs();
        let generated = |ago| self.tokens_by_second.get(&now.checked_sub(ago)?).copied();
        let running = self.running.values().rev().take(LISTED_TASKS).map(RunningTask::view);
        TasksView {
            in_flight: self.running.len(),
            succeeded,
            failed,
            cancelled,
            refused: self.refused,
            tokens_by_second: (1..=RATE_SECONDS)
                .rev()
                .map(|ago| generated(ago).unwrap_or(0))
                .collect(),
            recent: running.chain(self.ended.iter().cloned()).collect(),
            metrics: self.metrics.clone(),
        }
    }

    fn begin(&mut self, model: &str, kind: &'static str) -> u64 {
        // Prometheus sees a counter's first step only if it has seen the zero before it.
        for outcome in Outcome::ALL {
            self.metrics.ended(kind, outcome.name());
        }
        self.last_id += 1;
        let view = TaskView {
            id: self.last_id,
            model: truncated(model),
            kind,
            state: "running",
            error: None,
            delegated: false,
            started_at: chrono::Utc::now().timestamp_millis(),
            seconds: 0.0,
            prompt_tokens: None,
            cached_tokens: 0,
            tokens: 0,
            first_token_seconds: None,
            tokens_per_s: None,
        };
        self.running
            .insert(self.last_id, RunningTask { view, started: Instant::now(), first: None });
        self.last_id
    }

    fn add_tokens(&mut self, id: u64, count: usize, at: Instant) {
        let Some(task) = self.running.get_mut(&id) else { return };
        task.view.tokens += count;
        match task.first {
            None => {
                let wait = at - task.started;
                task.first = Some((at, count));
                task.view.first_token_seconds = Some(wait.as_secs_f64());
                self.metrics.first_token_seconds.observe(wait.as_secs_f64());
            }
            Some((first, early)) if at > first => {
                let later = (task.view.tokens - early) as f64;
                task.view.tokens_per_s = Some(later / (at - first).as_secs_f64());
            }
            Some(_) => {}
        }
        self.metrics.generated_tokens.inc_by(count as u64);
        *self.tokens_by_second.entry((at - self.created_at).as_secs()).or_default() += count as u64;
        // The second under way is kept too.
        if self.tokens_by_second.len() as u64 > RATE_SECONDS + 1 {
            self.tokens_by_second.pop_first();
        }
    }

    fn end(&mut self, id: u64, outcome: Outcome, error: Option<&str>) {
        let Some(task) = self.running.remove(&id) else { return };
        let view = TaskView { state: outcome.name(), error: error.map(truncated), ..task.view() };
        self.outcome_counts[outcome as usize] += 1;
        self.metrics.ended(view.kind, outcome.name()).inc();
        if outcome == Outcome::Succeeded {
            self.metrics.duration_seconds.observe(view.seconds);
        }
        self.ended.push_front(view);
        self.ended.truncate(LISTED_TASKS);
    }
}

pub fn truncated(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

/// Records one task's progress. If it is dropped before it has ended, it counts as cancelled.
pub struct TaskRecorder {
    stats: Arc<Mutex<TaskStats>>,
    id: u64,
}

impl TaskRecorder {
    pub(super) fn begin(stats: &Arc<Mutex<TaskStats>>, model: &str, kind: &'static str) -> Self {
        Self { id: lock(stats).begin(model, kind), stats: stats.clone() }
    }

    /// `count` more tokens have arrived. The first call marks the first token.
    pub fn tokens(&self, count: usize) {
        self.tokens_at(count, Instant::now());
    }

    /// Like [`Self::tokens`], for tokens that arrived at an earlier time.
    pub fn tokens_at(&self, count: usize, at: Instant) {
        lock(&self.stats).add_tokens(self.id, count, at);
    }

    /// Adds to the task's prompt tokens.
    pub fn prompt_tokens(&self, count: usize) {
        lock(&self.stats).metrics.prompt_tokens.inc_by(count as u64);
        self.update(|view| *view.prompt_tokens.get_or_insert(0) += count);
    }

    /// Adds to the prompt tokens that came from the prefix cache.
    pub fn cached_tokens(&self, count: usize) {
        lock(&self.stats).metrics.cached_tokens.inc_by(count as u64);
        self.update(|view| view.cached_tokens += count);
    }

    /// Marks the task as run by the stock worker, so its tokens are not counted.
    pub fn delegated(&self) {
        self.update(|view| view.delegated = true);
    }

    pub fn succeed(self) {
        lock(&self.stats).end(self.id, Outcome::Succeeded, None);
    }

    /// `why` is shown on the page, so it must not quote the task.
    pub fn fail(self, why: &str) {
        lock(&self.stats).end(self.id, Outcome::Failed, Some(why));
    }

    fn update(&self, change: impl FnOnce(&mut TaskView)) {
        if let Some(task) = lock(&self.stats).running.get_mut(&self.id) {
            change(&mut task.view);
        }
    }
}

impl Drop for TaskRecorder {
    fn drop(&mut self) {
        lock(&self.stats).end(self.id, Outcome::Cancelled, None);
    }
}
