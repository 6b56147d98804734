//! Runs each task natively or on the delegate.

use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};

use super::examine::{Candidate, StockVersion};
use super::inference::{Delegated, InferenceWorker, NativeOutcome};
use super::route::{Parity, Route, route};
use super::status_page;
use super::{downloads, results};
use crate::crynux::delegate::{Delegate, DelegateError, Upstream};
use crate::crynux::task::{TaskError, TaskErrorKind};
use crate::crynux::wire::socket::Frame;
use crate::crynux::wire::{Hello, Outcome, Reply, Role, TaskFrame, Welcome};
use crate::models::hub::HubOptions;
use crate::util::cancel::{CANCEL_POLL, Unfinished};

/// How often an idle worker polls its delegate.
const IDLE_POLL: Duration = Duration::from_millis(250);

pub struct Dispatcher {
    /// `None` in the download role, which leaves the devices alone.
    inference: Option<InferenceWorker>,
    delegate: Option<Delegate>,
    /// What is announced without a delegate.
    version: String,
    hub: HubOptions,
}

impl Dispatcher {
    pub fn new(
        inference: Option<InferenceWorker>,
        delegate: Option<Delegate>,
        version: String,
        hub: HubOptions,
    ) -> Self {
        Self { inference, delegate, version, hub }
    }

    pub fn role(&self) -> Role {
        if self.inference.is_some() { Role::Inference } else { Role::Download }
    }

    pub fn has_delegate(&self) -> bool {
        self.delegate.is_some()
    }

    /// The greeting to give the node now. This also keeps the delegate alive.
    pub fn hello(&mut self) -> Hello {
        self.delegate.iter_mut().for_each(Delegate::keep_alive);
        let relayed = self.delegate.as_ref().map(|delegate| delegate.hello().clone());
        relayed.unwrap_or_else(|| Hello::new(&self.version, self.role()))
    }

    pub fn on_connected(&mut self, welcome: Welcome) {
        let Some(delegate) = &mut self.delegate else { return };
        delegate.set_welcome(welcome);
        if delegate.release().is_none() {
            tracing::warn!("every task will go to the delegate: {}", unknown_release(delegate));
        }
    }

    pub fn on_disconnected(&mut self) {
        self.delegate.iter_mut().for_each(Delegate::on_node_lost);
    }

    /// Frees our engine's device memory.
    pub fn release_devices(&mut self) {
        self.inference.iter_mut().for_each(InferenceWorker::release_devices);
    }

    pub fn poll_interval(&self) -> Duration {
        if self.delegate.as_ref().is_some_and(Delegate::is_busy) { CANCEL_POLL } else { IDLE_POLL }
    }

    /// Relays the delegate's frames, and deletes the tasks that have been kept too long.
    pub fn poll(&mut self, node: &dyn Upstream) {
        self.delegate.iter_mut().for_each(|delegate| delegate.poll(node));
        self.inference.iter_mut().for_each(InferenceWorker::expire_kept_tasks);
    }

    /// Whether the delegate has dropped its socket over a frame of the node's, since the last call.
    pub fn take_dropped_work(&mut self) -> bool {
        self.delegate.as_mut().is_some_and(Delegate::take_dropped_work)
    }

    pub fn use_idle_time(&mut self, interrupted: &dyn Fn() -> bool) {
        if let (Some(stock), Some(inference), Some(delegate)) =
            (self.stock(), &mut self.inference, self.delegate.as_mut().filter(|it| !it.is_busy()))
        {
            let replay = || {
                inference.use_idle_time(delegate, &stock, interrupted);
                Ok(())
            };
            catch_panic(replay).unwrap_or_else(|_| inference.stop_replaying());
        }
    }

    /// With a release that is not described, not even a reply can be recognised for sure. And a
    /// task that we could not read keeps the devices until it is answered.
    pub fn relays_everything(&self) -> bool {
        self.delegate.as_ref().is_some_and(|it| it.release().is_none() || it.is_busy())
    }

    pub fn pass_on_task(
        &mut self,
        task: &TaskFrame,
        node: &dyn Upstream,
    ) -> Result<(), DelegateError> {
        let reason = match self.delegate.as_ref().filter(|it| it.release().is_none()) {
            Some(delegate) => unknown_release(delegate),
            None => "it is busy with a task of a kind that is not known".into(),
        };
        tracing::info!("task {:?} {}: {reason}", task.id, Route::Delegate);
        self.inference.iter_mut().for_each(|it| it.count_passed_on(task, reason.clone()));
        self.pass_on(task.frame().into(), Some(&task.id), node)
    }

    pub fn pass_on(
        &mut self,
        frame: Frame,
        task_id: Option<&str>,
        node: &dyn Upstream,
    ) -> Result<(), DelegateError> {
        tracing::debug!("a frame of {} bytes is passed on to the delegate", frame.len());
        if task_id.is_some() {
            self.inference.iter_mut().for_each(InferenceWorker::give_way);
        }
        self.delegate.as_mut().map_or(Ok(()), |delegate| delegate.pass_on(frame, task_id, node))
    }

    /// `None` if the task was cancelled. Only a success leaves results in the task's folder.
    pub fn run(&mut self, task: &TaskFrame, node: &dyn Upstream) -> Option<Reply> {
        self.inference.iter_mut().for_each(|inference| inference.begin(task));
        let attempt = self.attempt(task, node);
        let entry = self.inference.as_mut().and_then(InferenceWorker::end);
        if let Some(entry) = entry.filter(|_| !node.is_cancelled()) {
            status_page::finish_task(entry, &attempt);
        }
        let gpu_count = self.inference.as_ref().map_or(0, InferenceWorker::gpu_count);
        let reply =
            attempt.unwrap_or_else(|error| Reply::of_error(task, error.traceback(), gpu_count));
        let reply = (!node.is_cancelled()).then_some(reply);
        let has_failed = reply.as_ref().is_none_or(|it| matches!(it.outcome, Outcome::Error(_)));
        if let Some(folder) = task.output_dir.as_ref().filter(|_| has_failed) {
            // The node hashes nothing after a failure, and a later attempt checks for itself.
            let _ = results::clear(folder);
        }
        reply
    }

    fn attempt(&mut self, task: &TaskFrame, node: &dyn Upstream) -> Result<Reply, TaskError> {
        let (mut parity, mut candidate) = self.examine(task);
        loop {
            let route = route(&parity, self.has_delegate());
            tracing::info!("task {:?} {route}: {parity}", task.id);
            parity = match route {
                Route::Delegate => return self.run_on_delegate(task, &parity, candidate, node),
                Route::Refuse(error) => return Err(error),
                Route::Native => {
                    match catch_panic(|| self.run_natively(task, &mut candidate, node)) {
                        Ok(NativeOutcome::Answered(reply)) => return Ok(reply),
                        Ok(NativeOutcome::HandedOver(parity)) => parity,
                        Err(error) if node.is_cancelled() => return Err(error),
                        Err(error) if !self.has_delegate() => {
                            // The node may be told less than this.
                            tracing::warn!("task {:?} could not be run: {}", task.id, error.detail);
                            return Err(error);
                        }
                        Err(error) => {
                            let failed = TaskError::execution(format_args!(
                                "it failed here: {}",
                                error.detail
                            ));
                            Parity::Failing(failed.summarised("it failed here; see the log"))
                        }
                    }
                }
            };
        }
    }

    fn stock(&self) -> Option<StockVersion> {
        let delegate = self.delegate.as_ref()?;
        Some(StockVersion {
            version: delegate.hello().version.clone(),
            release: delegate.release()?,
        })
    }

    fn examine(&mut self, task: &TaskFrame) -> (Parity, Option<Candidate>) {
        let stock = self.stock();
        if let Some(key) = stock.as_ref().and_then(|stock| task.unknown_key(stock.release)) {
            return (Parity::Unverified(format!("its frame's key {key:.80} is not known")), None);
        }
        let Some(inference) = &mut self.inference else { return (downloads::parity(task), None) };
        match catch_panic(|| inference.examine(task, self.delegate.as_ref(), stock.as_ref())) {
            Ok(candidate) => (candidate.parity.clone(), Some(candidate)),
            Err(error) => (Parity::Failing(error), None),
        }
    }

    fn run_natively(
        &mut self,
        task: &TaskFrame,
        candidate: &mut Option<Candidate>,
        node: &dyn Upstream,
    ) -> Result<NativeOutcome, TaskError> {
        let cancelled = &|| node.is_cancelled();
        match (&mut self.inference, candidate) {
            (Some(inference), Some(candidate)) => {
                inference.run(task, candidate, self.delegate.as_mut(), cancelled)
            }
            _ => downloads::run(task, &self.hub, cancelled).map(NativeOutcome::Answered),
        }
    }

    fn run_on_delegate(
        &mut self,
        task: &TaskFrame,
        parity: &Parity,
        candidate: Option<Candidate>,
        node: &dyn Upstream,
    ) -> Result<Reply, TaskError> {
        let Self { inference, delegate, .. } = self;
        let delegate = delegate.as_mut().expect("the route has checked for one");
        let Some(inference) = inference else {
            return ask(delegate, task, node).map(|it| it.reply);
        };
        inference.count_delegated(parity);
        // Stock needs no memory to reject a task, so our model stays unless stock disagrees.
        if let Parity::Failing(TaskError { kind, .. }) = parity
            && *kind != TaskErrorKind::Execution
            && inference.holds_devices()
        {
            let reply = ask(delegate, task, node)?.reply;
            match &reply.outcome {
                Outcome::Error(traceback) if traceback.contains(&kind.to_string()) => {
                    return Ok(reply);
                }
                Outcome::Error(_) => {}
                _ => {
                    inference.give_way();
                    return Ok(reply);
                }
            }
        }
        inference.make_way(task, candidate.as_ref(), delegate)?;
        let version = delegate.hello().version.clone();
        let delegated = ask(delegate, task, node);
        // After a self-update, the answer is another release's than the task was examined for.
        let candidate = candidate.filter(|_| delegate.hello().version == version);
        inference.learn_from(task, parity, candidate.as_ref(), delegated.as_ref().ok());
        Ok(delegated?.reply)
    }
}

fn ask(
    delegate: &mut Delegate,
    task: &TaskFrame,
    node: &dyn Upstream,
) -> Result<Delegated, TaskError> {
    // A self-update interrupts it as a crash does, and neither is the task's fault.
    let mut retries = 1;
    loop {
        task.output_dir.as_deref().map(results::clear).transpose()?;
        let (started, was_empty) = (Instant::now(), !delegate.may_hold_memory());
        match delegate.run(task, node) {
            Ok(reply) => return Ok(Delegated { reply, time: started.elapsed(), was_empty }),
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

fn unknown_release(delegate: &Delegate) -> String {
    format!("this build does not know the stock worker's release {}", delegate.hello().version)
}

/// A panic in one task must not end the worker, whose exit the node would not notice.
fn catch_panic<T>(work: impl FnOnce() -> Result<T, TaskError>) -> Result<T, TaskError> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(Unfinished::Panicked.into()))
}
