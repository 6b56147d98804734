//! The inference role's own side: its devices, its replays, and what it reports.

use std::sync::Arc;
use std::time::Duration;

use super::devices::Devices;
use super::examine::{Candidate, Examiner, Stock};
use super::native::{self, Answer, Context, Output};
use super::replay::{Replayer, Sides};
use super::route::Parity;
use super::statistics::{Side, Statistics};
use super::status_page::StatusPage;
use super::{NodeOptions, results};
use crate::crynux::delegate::Delegate;
use crate::crynux::task::TaskError;
use crate::crynux::verify::{Records, Tally};
use crate::crynux::wire::{Reply, TaskFrame};
use crate::web::status::{Routing, TaskRecorder};

/// The log has a summary after this many tasks.
const SUMMARY_INTERVAL: usize = 10;

/// The delegate's answer to a task.
pub struct Delegated {
    pub reply: Reply,
    pub time: Duration,
    /// Whether the delegate had no model, and had not yet imported its libraries.
    pub was_empty: bool,
}

pub struct InferenceWorker {
    examiner: Arc<Examiner>,
    devices: Devices,
    replayer: Replayer,
    statistics: Statistics,
    status_page: Option<StatusPage>,
    /// The running task's model, and its entry on the status page.
    model: String,
    entry: Option<TaskRecorder>,
}

impl InferenceWorker {
    pub fn new(options: NodeOptions, mut devices: Devices) -> Self {
        let status_page = StatusPage::open(&options, devices.roomiest().ok());
        let tracker = status_page.as_ref().map(|page| page.tracker.clone());
        tracker.iter().for_each(|tracker| devices.show_on(tracker.clone()));
        let worker = Self {
            replayer: Replayer::new(&options),
            examiner: Examiner::new(options, tracker).into(),
            devices,
            statistics: Statistics::default(),
            status_page,
            model: String::new(),
            entry: None,
        };
        worker.publish();
        worker
    }

    pub fn holds_devices(&self) -> bool {
        self.devices.model().is_some()
    }

    pub fn gpu_count(&self) -> usize {
        self.devices.gpu_count()
    }

    pub fn release_devices(&mut self) {
        self.devices.release();
        self.replayer.on_released();
    }

    /// The delegate may load something that we know nothing of.
    pub fn give_way(&mut self) {
        self.release_devices();
        self.replayer.on_unknown_work();
    }

    pub fn begin(&mut self, task: &TaskFrame) {
        self.replayer.on_task_start();
        self.model = task.model_name();
        self.entry = self.status_page.as_ref().map(|page| page.begin(task, &self.model));
    }

    pub fn end(&mut self) -> Option<TaskRecorder> {
        self.replayer.on_task_end();
        self.entry.take()
    }

    pub fn examine(
        &mut self,
        task: &TaskFrame,
        delegate: Option<&Delegate>,
        stock: Option<&Stock>,
    ) -> Result<Candidate, TaskError> {
        if let Some(halt) = self.devices.halt().filter(|_| delegate.is_some()) {
            return Err(TaskError::execution(format_args!("the engine has halted: {halt}")));
        }
        self.devices.measure_if_unused(delegate);
        self.examiner.examine(task, self.devices.roomiest()?, stock)
    }

    /// The inner error is why the task belongs with the delegate after all.
    pub fn run(
        &mut self,
        task: &TaskFrame,
        candidate: &mut Candidate,
        delegate: Option<&mut Delegate>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Result<Reply, Parity>, TaskError> {
        // Taking turns with one model would have both sides load it again and again.
        let may_unload_delegate =
            !self.replayer.delegate_holds(task) || self.statistics.is_mostly_covered(&self.model);
        let context =
            Context { devices: &mut self.devices, delegate, may_unload_delegate, cancelled };
        let Some(Answer { output, features, loading, running }) = native::run(candidate, context)?
        else {
            return Ok(Err(Parity::LoadedOnDelegate));
        };
        let mut speed_up = None;
        if let Some((conditions, agreement)) = &mut candidate.claim {
            let records = Records::load(&self.examiner.options.records);
            agreement.features = features;
            if let uncovered @ Err(_) = records.covers_task(conditions, agreement) {
                return Ok(Err(Parity::from_records(uncovered)));
            }
            speed_up = records.tally(conditions).and_then(Tally::speed_up);
            self.replayer.on_native_task(conditions, candidate.work.model(), loading);
        }
        let folder = task.output_dir.as_deref().expect("an examined task has a folder");
        match output {
            Output::Text(result, completion) => {
                results::write(folder, &result.to_json())?;
                if let Some(entry) = &self.entry {
                    entry.prompt_tokens(result.usage.prompt_tokens);
                    completion
                        .token_times
                        .iter()
                        .for_each(|&at| entry.tokens_at(completion.rows.len(), at));
                }
            }
            Output::Images(images) => results::write_images(folder, &images)?,
        }
        self.count(Side::Native { time: running, speed_up });
        Ok(Ok(candidate.reply.clone()))
    }

    pub fn count_delegated(&mut self, parity: &Parity) {
        self.entry.iter().for_each(TaskRecorder::delegated);
        let is_covered = *parity == Parity::LoadedOnDelegate;
        self.count(Side::Delegate { reason: parity.summary(), is_covered });
    }

    pub fn count_passed_on(&mut self, task: &TaskFrame, reason: String) {
        self.model = task.model_name();
        self.count(Side::Delegate { reason, is_covered: false });
    }

    /// `delegated` is `None` if the delegate gave no answer.
    pub fn learn_from(
        &mut self,
        task: &TaskFrame,
        candidate: Option<Candidate>,
        delegated: Option<&Delegated>,
        delegate: &Delegate,
    ) {
        self.replayer.on_delegated_task(task, candidate, delegated, &delegate.hello().version);
        self.publish();
    }

    pub fn replay(
        &mut self,
        delegate: &mut Delegate,
        stock: &Stock,
        interrupted: &dyn Fn() -> bool,
    ) {
        let Self { examiner, devices, replayer, .. } = self;
        if replayer.use_idle_time(Sides { examiner, devices, delegate, stock }, interrupted) {
            self.publish();
        }
    }

    pub fn stop_replaying(&mut self) {
        self.release_devices();
        self.replayer.stop();
    }

    fn count(&mut self, side: Side) {
        self.statistics.add(&self.model, side);
        self.publish();
        if self.statistics.total.is_multiple_of(SUMMARY_INTERVAL) {
            tracing::info!("{}", self.summary());
        }
    }

    fn summary(&self) -> Routing {
        Routing { verifying: self.replayer.progress(), ..self.statistics.summary() }
    }

    fn publish(&self) {
        self.status_page.iter().for_each(|page| page.tracker.set_routing(self.summary()));
    }
}
