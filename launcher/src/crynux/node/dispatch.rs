//! Runs each task natively or on the delegate, and hands the devices between the two.

use std::panic::{self, AssertUnwindSafe};

use super::native::{self, Native};
use super::results;
use super::route::{Parity, Route, route};
use super::status_page::{self, StatusPage};
use crate::crynux::delegate::{Delegate, DelegateError};
use crate::crynux::task::{PreparedLlmTask, TaskError};
use crate::crynux::wire::frames::{Outcome, TaskFrame, TaskKind};
use crate::imagegen::PreparedImageTask;
use crate::models::hub::HubOptions;
use crate::web::status::TaskRecorder;

/// The release of the stock worker whose behaviour we follow.
const FOLLOWED_VERSION: &str = "3.5.0";

/// A task that is ready for our engine.
enum PreparedTask {
    Text(Box<PreparedLlmTask>),
    Images(Box<PreparedImageTask>),
}

pub struct Dispatcher {
    /// `None` in the download role, which leaves the devices alone.
    native: Option<Native>,
    delegate: Option<Delegate>,
    status_page: Option<StatusPage>,
    /// The running task's entry on the status page.
    entry: Option<TaskRecorder>,
    hub: HubOptions,
}

impl Dispatcher {
    pub fn new(
        native: Option<Native>,
        delegate: Option<Delegate>,
        status_page: Option<StatusPage>,
        hub: HubOptions,
    ) -> Self {
        Self { native, delegate, status_page, entry: None, hub }
    }

    /// The version to report to the node now. This also keeps the delegate alive.
    pub fn version(&mut self) -> &str {
        self.delegate.as_mut().map_or(FOLLOWED_VERSION, |delegate| {
            delegate.poll();
            delegate.version()
        })
    }

    /// Frees our engine's device memory.
    pub fn release_devices(&mut self) {
        self.native.iter_mut().for_each(Native::release_devices);
    }

    /// `None` if the task was cancelled. Only a success leaves results in the task's folder.
    pub fn run(&mut self, task: &TaskFrame, cancelled: &dyn Fn() -> bool) -> Option<Outcome> {
        self.entry = self.status_page.as_ref().map(|status_page| status_page.begin(task));
        let attempt = self.attempt(task, cancelled);
        if let Some(entry) = self.entry.take().filter(|_| !cancelled()) {
            status_page::finish_task(entry, &attempt);
        }
        let outcome = attempt.unwrap_or_else(|error| Outcome::Error {
            traceback: error.traceback(),
            gpu_count: Some(self.native.as_ref().map_or(0, Native::gpu_count)),
        });
        let outcome = (!cancelled()).then_some(outcome);
        if let Some(folder) = task.output_dir().filter(|_| outcome != Some(Outcome::Success)) {
            // The node hashes nothing after a failure, and a later attempt checks for itself.
            let _ = results::clear(folder);
        }
        outcome
    }

    fn attempt(
        &mut self,
        task: &TaskFrame,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Outcome, TaskError> {
        let (mut parity, mut prepared) = self.examine(task);
        let lacks_devices = self.native.as_ref().is_some_and(|native| !native.has_devices());
        if lacks_devices && self.route(&parity) == Route::Native {
            (parity, prepared) = match self.reclaim_devices() {
                Ok(()) => self.examine(task),
                Err(error) => (Parity::Failing(error), None),
            };
        }
        loop {
            let route = self.route(&parity);
            tracing::info!("task {:?} {route}: {parity}", task.id);
            let error = match route {
                Route::Delegate => return self.run_on_delegate(task, cancelled),
                Route::Refuse(error) => return Err(error),
                Route::Native => {
                    match catch_panic(|| self.run_natively(task, prepared.take(), cancelled)) {
                        Ok(()) => return Ok(Outcome::Success),
                        Err(error) => error,
                    }
                }
            };
            if cancelled() {
                return Err(error);
            }
            if self.delegate.is_none() {
                // The node may be told less than this.
                tracing::warn!("task {:?} could not be run: {}", task.id, error.detail);
                return Err(error);
            }
            let failed = format_args!("it failed here: {}", error.detail);
            parity = Parity::Failing(TaskError::execution(failed));
        }
    }

    fn route(&self, parity: &Parity) -> Route {
        route(parity, self.delegate.is_some())
    }

    fn examine(&mut self, task: &TaskFrame) -> (Parity, Option<PreparedTask>) {
        self.delegate.iter_mut().for_each(Delegate::poll);
        let stock_version = self.delegate.as_ref().map(Delegate::version);
        let examined = match (&task.kind, &mut self.native) {
            (TaskKind::LlmDownload { .. }, _) => return (Parity::Download, None),
            (TaskKind::Llm { args, .. }, Some(native)) => {
                catch_panic(|| native.examine(args, stock_version))
                    .map(|(parity, prepared)| (parity, PreparedTask::Text(prepared.into())))
            }
            (TaskKind::Images { args, .. }, Some(native)) => {
                catch_panic(|| native.examine_images(args, stock_version))
                    .map(|(parity, prepared)| (parity, PreparedTask::Images(prepared.into())))
            }
            // We fetch only what we read, and the stock worker may need more.
            (TaskKind::ImageDownload(_), _) => {
                return (Parity::Unverified("it downloads an image model".into()), None);
            }
            _ => Err(TaskError::execution("only the stock worker takes tasks of this type")),
        };
        match examined {
            Ok((parity, prepared)) => (parity, Some(prepared)),
            Err(error) => (Parity::Failing(error), None),
        }
    }

    /// Takes the devices back, so that the plan is made from memory that is really free.
    fn reclaim_devices(&mut self) -> Result<(), TaskError> {
        self.delegate.iter_mut().try_for_each(Delegate::release).map_err(TaskError::execution)?;
        self.native.iter_mut().for_each(Native::measure_memory);
        Ok(())
    }

    fn run_natively(
        &mut self,
        task: &TaskFrame,
        prepared: Option<PreparedTask>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<(), TaskError> {
        match (&task.kind, &mut self.native, prepared) {
            (TaskKind::LlmDownload { model }, ..) => native::download(model, &self.hub, cancelled),
            (TaskKind::ImageDownload(model), ..) => {
                native::download_images(model, &self.hub, cancelled)
            }
            (
                TaskKind::Llm { output_dir, .. },
                Some(native),
                Some(PreparedTask::Text(prepared)),
            ) => {
                results::write(output_dir, &native.run(*prepared, self.entry.as_ref(), cancelled)?)
            }
            (
                TaskKind::Images { output_dir, .. },
                Some(native),
                Some(PreparedTask::Images(prepared)),
            ) => results::write_images(output_dir, &native.generate_images(*prepared, cancelled)?),
            _ => unreachable!("only examined tasks are routed here"),
        }
    }

    fn run_on_delegate(
        &mut self,
        task: &TaskFrame,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Outcome, TaskError> {
        self.release_devices();
        self.entry.iter().for_each(TaskRecorder::delegated);
        let delegate = self.delegate.as_mut().expect("the route has checked for one");
        // A self-update interrupts it as a crash does, and neither is the task's fault.
        let mut retries = 1;
        loop {
            task.output_dir().map(results::clear).transpose()?;
            match delegate.run_unless(task, cancelled) {
                Ok(outcome) => return Ok(outcome),
                Err(error @ DelegateError::Cancelled) => return Err(TaskError::execution(error)),
                Err(error) if retries > 0 => tracing::warn!("{error}; trying the task once more"),
                Err(error) => {
                    tracing::warn!("{error}");
                    return Err(TaskError::execution(error.without_output()));
                }
            }
            retries -= 1;
        }
    }
}

/// A panic in one task must not end the worker, whose exit the node would not notice.
fn catch_panic<T>(work: impl FnOnce() -> Result<T, TaskError>) -> Result<T, TaskError> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(native::panicked()))
}
