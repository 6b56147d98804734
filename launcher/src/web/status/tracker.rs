//! Collects a front end's engine state and tasks for the status routes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::fault::FaultView;
use super::hardware::Hardware;
use super::snapshot::{PlanView, Snapshot, State};
use super::task_stats::{TaskStats, truncated};
use super::{Routing, TaskRecorder, lock};
use crate::devices::{DeviceOptions, Machine};
use crate::engine::{
    DraftCounts, Engine, EngineMonitor, Model, MonitorError, PlannedModel, Status,
};
use crate::planner::PlanOptions;
use crate::ranks::supervisor::Deployment;

/// How long the engine's thread may take to answer.
const ENGINE_TIMEOUT: Duration = Duration::from_secs(2);

/// A shared handle. Its memory is bounded, and it keeps neither an engine nor a model alive.
#[derive(Clone)]
pub struct StatusTracker(Arc<Shared>);

struct Shared {
    created_at: Instant,
    hardware: Hardware,
    models: Vec<String>,
    pipelines: Mutex<Vec<String>>,
    is_draining: AtomicBool,
    is_failing: AtomicBool,
    names: Mutex<Vec<(Weak<PlannedModel>, String)>>,
    monitor: Mutex<Option<(u64, EngineMonitor)>>,
    /// Held while the engine is polled, so that it gets one status request at a time.
    poll: Mutex<EnginePoll>,
    stats: Arc<Mutex<TaskStats>>,
    routing: Mutex<Option<Routing>>,
}

#[derive(Clone)]
struct EnginePoll {
    polled_at: Instant,
    status: Result<Status, MonitorError>,
    /// Counts the engines that have been watched: a node starts one after another.
    engine_number: u64,
    earlier_restarts: u32,
    restarts: u32,
    earlier_drafts: DraftCounts,
    drafts: DraftCounts,
}

impl StatusTracker {
    /// `models` are what the page's chat offers. With none the page is read-only.
    pub fn new(
        devices: &DeviceOptions,
        plan: &PlanOptions,
        machine: Option<&Machine>,
        models: Vec<String>,
    ) -> Self {
        let created_at = Instant::now();
        let status = Err(MonitorError::Stopped);
        let poll = EnginePoll {
            polled_at: created_at,
            status,
            engine_number: 0,
            earlier_restarts: 0,
            restarts: 0,
            earlier_drafts: DraftCounts::default(),
            drafts: DraftCounts::default(),
        };
        Self(Arc::new(Shared {
            created_at,
            hardware: Hardware::discover(devices, machine, plan.allows_tensor_parallel()),
            models,
            pipelines: Mutex::default(),
            is_draining: AtomicBool::new(false),
            is_failing: AtomicBool::new(false),
            names: Mutex::default(),
            monitor: Mutex::default(),
            poll: Mutex::new(poll),
            stats: Arc::new(Mutex::new(TaskStats::new())),
            routing: Mutex::default(),
        }))
    }

    /// Shows this engine in place of any earlier one.
    pub fn watch(&self, engine: &Engine) {
        let mut monitor = lock(&self.0.monitor);
        let number = monitor.as_ref().map_or(0, |(number, _)| number + 1);
        *monitor = Some((number, engine.monitor()));
    }

    /// Sets the name that is shown for the model while it is loaded.
    pub fn name_model<D>(&self, model: &Model<D>, name: &str) {
        let (mut names, model) = (lock(&self.0.names), Arc::downgrade(model.planned()));
        names.retain(|(other, _)| other.strong_count() > 0 && !other.ptr_eq(&model));
        names.push((model, truncated(name)));
    }

    /// Marks one of the offered models as an image pipeline.
    pub fn offer_images(&self, model: &str) {
        let mut pipelines = lock(&self.0.pipelines);
        if !pipelines.iter().any(|known| known == model) {
            pipelines.push(model.into());
        }
    }

    pub fn set_routing(&self, routing: Routing) {
        *lock(&self.0.routing) = Some(routing);
    }

    pub fn set_draining(&self) {
        self.0.is_draining.store(true, Ordering::Relaxed);
    }

    /// Whether none of the offered models can be loaded.
    pub fn set_failing(&self, is_failing: bool) {
        self.0.is_failing.store(is_failing, Ordering::Relaxed);
    }

    /// Counts a request that never became a task, by its HTTP status.
    pub fn refused(&self, status: u16) {
        lock(&self.0.stats).refused(status);
    }

    /// `kind` is a word such as `chat`, which labels the task on the page and in the metrics.
    pub fn begin(&self, model: &str, kind: &'static str) -> TaskRecorder {
        TaskRecorder::begin(&self.0.stats, model, kind)
    }

    /// Blocks while the engine is polled.
    pub(super) fn state(&self) -> State {
        self.state_of(&self.poll_engine())
    }

    /// Blocks while the engine is polled.
    pub(super) fn snapshot(&self) -> Snapshot {
        let poll = self.poll_engine();
        let (state, status) = (self.state_of(&poll), poll.status.as_ref().ok());
        let plan_of = |status: &Status| {
            let deployment = status.deployment.as_ref()?;
            Some(PlanView::new(status, deployment, self.name_of(deployment)))
        };
        let other_models = status.map(Status::other_models).unwrap_or_default();
        let groups = status.iter().flat_map(|status| &status.groups);
        Snapshot {
            version: env!("CARGO_PKG_VERSION"),
            uptime_seconds: self.0.created_at.elapsed().as_secs(),
            state,
            ready: state.is_ready(),
            restarts: poll.restarts,
            last_fault: status.and_then(FaultView::newest),
            models: self.0.models.clone(),
            image_models: lock(&self.0.pipelines).clone(),
            machine: self.0.hardware.view(),
            plan: status.and_then(plan_of),
            other_plans: other_models.iter().filter_map(plan_of).collect(),
            replicas: groups.map(|group| State::of(Ok(group.state), false)).collect(),
            tasks: lock(&self.0.stats).view(),
            drafts: poll.drafts,
            replay: status.and_then(|status| status.replay),
            cache: status.and_then(|status| status.cache),
            preemptions: status.map_or(0, |status| status.preemptions),
            routing: lock(&self.0.routing).clone(),
        }
    }

    fn state_of(&self, poll: &EnginePoll) -> State {
        let group = poll.status.as_ref().map(|status| status.state).map_err(|&why| why);
        match State::of(group, self.0.is_draining.load(Ordering::Relaxed)) {
            State::Idle | State::Starting | State::Serving | State::Swapping | State::Vacant
                if self.0.is_failing.load(Ordering::Relaxed) =>
            {
                State::Failing
            }
            state => state,
        }
    }

    /// Callers that wait together share the next poll, which is still newer than their call.
    fn poll_engine(&self) -> EnginePoll {
        let called = Instant::now();
        let mut poll = lock(&self.0.poll);
        let monitor = lock(&self.0.monitor).clone();
        if let Some((number, monitor)) = monitor.filter(|_| poll.polled_at <= called) {
            if number != poll.engine_number {
                (poll.engine_number, poll.earlier_restarts) = (number, poll.restarts);
                poll.earlier_drafts = poll.drafts;
            }
            (poll.polled_at, poll.status) = (Instant::now(), monitor.status(ENGINE_TIMEOUT));
            if let Ok(status) = &poll.status {
                (poll.restarts, poll.drafts) = (
                    poll.earlier_restarts + status.restarts,
                    poll.earlier_drafts.plus(status.drafts),
                );
            }
        }
        poll.clone()
    }

    fn name_of(&self, deployment: &Deployment) -> Option<String> {
        let names = lock(&self.0.names);
        let find = |matches: &dyn Fn(&Deployment) -> bool| {
            names
                .iter()
                .find(|(model, _)| model.upgrade().is_some_and(|model| matches(&model.deployment)))
        };
        // After the loss of a card the plan is no longer the model's own.
        let found = find(&|model| std::ptr::eq(model, deployment))
            .or_else(|| find(&|model| model.weights == deployment.weights));
        found.map(|(_, name)| name.clone())
    }
}
