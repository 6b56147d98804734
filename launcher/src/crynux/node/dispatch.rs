//! Runs each task on one side, and hands the devices from one side to the other.

use std::panic::{self, AssertUnwindSafe};

use super::native::{self, Native};
use super::results;
use super::route::{Route, Standing, route};
use super::status_page::{self, Page};
use crate::crynux::delegate::{Delegate, DelegateError};
use crate::crynux::task::{PreparedLlmTask, TaskError};
use crate::crynux::wire::frames::{Outcome, Task, Work};
use crate::imagegen::PreparedImageTask;
use crate::models::hub::HubOptions;
use crate::web::status::Entry;

/// The release of the stock worker whose behaviour we follow.
const FOLLOWED_VERSION: &str = "3.5.0";

/// What examining a task has made of it.
enum Ready {
    Text(Box<PreparedLlmTask>),
    Images(Box<PreparedImageTask>),
}

pub struct Dispatcher {
    /// `None` in the download role, which leaves the devices alone.
    native: Option<Native>,
    delegate: Option<Delegate>,
    page: Option<Page>,
    /// The running task's place on the page.
    entry: Option<Entry>,
    hub: HubOptions,
}

impl Dispatcher {
    pub fn new(
        native: Option<Native>,
        delegate: Option<Delegate>,
        page: Option<Page>,
        hub: HubOptions,
    ) -> Self {
        Self { native, delegate, page, entry: None, hub }
    }

    /// What the node should be told now. This also keeps the delegate alive.
    pub fn version(&mut self) -> &str {
        self.delegate.as_mut().map_or(FOLLOWED_VERSION, |delegate| {
            delegate.tend();
            delegate.version()
        })
    }

    /// Frees our side's memory.
    pub fn let_go(&mut self) {
        self.native.iter_mut().for_each(Native::let_go);
    }

    /// `None` if the task was cancelled. Only a success leaves results in the task's folder.
    pub fn run(&mut self, task: &Task, cancelled: &dyn Fn() -> bool) -> Option<Outcome> {
        self.entry = self.page.as_ref().map(|page| page.begin(task));
        let attempt = self.attempt(task, cancelled);
        if let Some(entry) = self.entry.take().filter(|_| !cancelled()) {
            status_page::conclude(entry, &attempt);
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

    fn attempt(&mut self, task: &Task, cancelled: &dyn Fn() -> bool) -> Result<Outcome, TaskError> {
        let (mut standing, mut prepared) = self.examine(task);
        let lacks_devices = self.native.as_ref().is_some_and(|native| !native.has_devices());
        if lacks_devices && self.route(&standing) == Route::Native {
            (standing, prepared) = match self.reclaim() {
                Ok(()) => self.examine(task),
                Err(error) => (Standing::Failing(error), None),
            };
        }
        loop {
            let route = self.route(&standing);
            tracing::info!("task {:?} {route}: {standing}", task.id);
            let error = match route {
                Route::Delegate => return self.run_on_delegate(task, cancelled),
                Route::Refuse(error) => return Err(error),
                Route::Native => {
                    match guarded(|| self.run_here(task, prepared.take(), cancelled)) {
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
            standing = Standing::Failing(TaskError::execution(failed));
        }
    }

    fn route(&self, standing: &Standing) -> Route {
        route(standing, self.delegate.is_some())
    }

    fn examine(&mut self, task: &Task) -> (Standing, Option<Ready>) {
        self.delegate.iter_mut().for_each(Delegate::tend);
        let stock_version = self.delegate.as_ref().map(Delegate::version);
        let examined = match (&task.work, &mut self.native) {
            (Work::LlmDownload { .. }, _) => return (Standing::Download, None),
            (Work::Llm { args, .. }, Some(native)) => {
                guarded(|| native.examine(args, stock_version))
                    .map(|(standing, prepared)| (standing, Ready::Text(prepared.into())))
            }
            (Work::Images { args, .. }, Some(native)) => {
                guarded(|| native.examine_images(args, stock_version))
                    .map(|(standing, commission)| (standing, Ready::Images(commission.into())))
            }
            // We fetch only what we read, and the stock worker may need more.
            (Work::ImageDownload(_), _) => {
                return (Standing::Unverified("it downloads an image model".into()), None);
            }
            _ => Err(TaskError::execution("only the stock worker takes tasks of this type")),
        };
        match examined {
            Ok((standing, prepared)) => (standing, Some(prepared)),
            Err(error) => (Standing::Failing(error), None),
        }
    }

    /// Takes the devices back, so that the plan is made from memory that is really free.
    fn reclaim(&mut self) -> Result<(), TaskError> {
        self.delegate.iter_mut().try_for_each(Delegate::release).map_err(TaskError::execution)?;
        self.native.iter_mut().for_each(Native::survey);
        Ok(())
    }

    fn run_here(
        &mut self,
        task: &Task,
        prepared: Option<Ready>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<(), TaskError> {
        match (&task.work, &mut self.native, prepared) {
            (Work::LlmDownload { model }, ..) => native::download(model, &self.hub, cancelled),
            (Work::ImageDownload(model), ..) => {
                native::download_images(model, &self.hub, cancelled)
            }
            (Work::Llm { output_dir, .. }, Some(native), Some(Ready::Text(prepared))) => {
                results::write(output_dir, &native.run(*prepared, self.entry.as_ref(), cancelled)?)
            }
            (Work::Images { output_dir, .. }, Some(native), Some(Ready::Images(commission))) => {
                results::write_images(output_dir, &native.paint(*commission, cancelled)?)
            }
            _ => unreachable!("only examined tasks are routed here"),
        }
    }

    fn run_on_delegate(
        &mut self,
        task: &Task,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Outcome, TaskError> {
        self.let_go();
        self.entry.iter().for_each(Entry::delegated);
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

/// A bug that one task meets must not end the worker, whose exit the node would not notice.
fn guarded<T>(work: impl FnOnce() -> Result<T, TaskError>) -> Result<T, TaskError> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(native::panicked()))
}
