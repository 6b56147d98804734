//! The inference role's own side: its devices, its replays, and what it reports.

use std::sync::Arc;
use std::time::Duration;

use super::devices::Devices;
use super::examine::{Candidate, Examiner, StockVersion};
use super::native::{self, Answer, Context, Output};
use super::placement::{Placement, Run};
use super::replay::{Answered, IdleWorker, Replayer, StockText};
use super::route::Parity;
use super::statistics::{Side, Statistics};
use super::status_page::StatusPage;
use super::{NodeOptions, results};
use crate::crynux::delegate::Delegate;
use crate::crynux::task::TaskError;
use crate::crynux::verify::{Records, Tally};
use crate::crynux::wire::{Outcome, Reply, TaskFrame};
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

pub enum NativeOutcome {
    Answered(Reply),
    /// The task belongs with the delegate after all.
    HandedOver(Parity),
}

pub struct InferenceWorker {
    examiner: Arc<Examiner>,
    devices: Devices,
    placement: Placement,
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
            placement: Placement::new(options.replay.max_cold_start),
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
    }

    /// The delegate may load something that we know nothing of.
    pub fn give_way(&mut self) {
        self.devices.release();
        self.placement.delegate.on_unknown_work();
    }

    pub fn expire_kept_tasks(&mut self) {
        if self.replayer.expire() {
            self.publish();
        }
    }

    pub fn begin(&mut self, task: &TaskFrame) {
        self.placement.on_task_start();
        self.model = task.model_name();
        self.entry = self.status_page.as_ref().map(|page| page.begin(task, &self.model));
    }

    pub fn end(&mut self) -> Option<TaskRecorder> {
        self.placement.on_task_end();
        self.replayer.on_task_end();
        self.entry.take()
    }

    pub fn examine(
        &mut self,
        task: &TaskFrame,
        delegate: Option<&Delegate>,
        stock: Option<&StockVersion>,
    ) -> Result<Candidate, TaskError> {
        if let Some(halt) = self.devices.halt().filter(|_| delegate.is_some()) {
            return Err(TaskError::execution(format_args!("the engine has halted: {halt}")));
        }
        self.devices.measure_if_unused(delegate);
        self.examiner.examine(task, self.devices.roomiest()?, stock)
    }

    pub fn run(
        &mut self,
        task: &TaskFrame,
        candidate: &mut Candidate,
        delegate: Option<&mut Delegate>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<NativeOutcome, TaskError> {
        let may_unload_delegate = self.placement.may_unload_for_task(task);
        let context =
            Context { devices: &mut self.devices, delegate, may_unload_delegate, cancelled };
        let Some(Answer { output, features, loading, running }) = native::run(candidate, context)?
        else {
            return Ok(NativeOutcome::HandedOver(Parity::LoadedOnDelegate));
        };
        let mut speed_up = None;
        if let Some((conditions, agreement)) = &mut candidate.comparable {
            let records = Records::load(&self.examiner.options.records);
            agreement.features = features;
            if let uncovered @ Err(_) = records.covers_task(conditions, agreement) {
                return Ok(NativeOutcome::HandedOver(Parity::from_records(uncovered)));
            }
            speed_up = records.tally(conditions).and_then(Tally::speed_up);
            self.placement.on_native_task(conditions, candidate.work.model(), loading);
        }
        let folder = task.output_dir.as_deref().expect("an examined task has a folder");
        match output {
            Output::Text(result, completion) => {
                results::write(folder, &result.to_json())?;
                if let Some(entry) = &self.entry {
                    entry.prompt_tokens(result.usage.prompt_tokens);
                    let rows = completion.rows.len();
                    completion.token_times.iter().for_each(|&time| entry.tokens_at(rows, time));
                }
            }
            Output::Images(images) => results::write_images(folder, &images)?,
        }
        self.count(Side::Native { time: running, speed_up });
        Ok(NativeOutcome::Answered(candidate.reply.clone()))
    }

    pub fn count_delegated(&mut self, parity: &Parity) {
        self.entry.iter().for_each(TaskRecorder::delegated);
        self.count(Side::Delegate { reason: parity.summary() });
    }

    pub fn count_passed_on(&mut self, task: &TaskFrame, reason: String) {
        self.model = task.model_name();
        self.count(Side::Delegate { reason });
    }

    /// Gives the delegate all the memory, and no model whose files have changed since it was loaded.
    pub fn make_way(
        &mut self,
        task: &TaskFrame,
        candidate: Option<&Candidate>,
        delegate: &mut Delegate,
    ) -> Result<(), TaskError> {
        self.devices.release();
        self.placement.on_delegated_task();
        if files(candidate)
            .is_some_and(|files| self.placement.delegate.holds_other_files(task, files))
        {
            delegate.unload().map_err(TaskError::execution)?;
        }
        Ok(())
    }

    /// `delegated` is `None` if the delegate gave no answer.
    pub fn learn_from(
        &mut self,
        task: &TaskFrame,
        parity: &Parity,
        candidate: Option<&Candidate>,
        delegated: Option<&Delegated>,
    ) {
        let Self { placement, replayer, devices, .. } = self;
        if let Some((candidate, Delegated { reply, .. })) = candidate.zip(delegated)
            && replayer.judge_reply(candidate, reply, devices)
        {
            candidate.comparable.iter().for_each(|it| placement.on_difference(&it.0));
        }
        match delegated.filter(|it| it.reply.outcome == Outcome::Success) {
            Some(&Delegated { time, was_empty, .. }) => {
                let text = StockText::read(task);
                let tokens = text.as_ref().map_or(0, |text| text.tokens);
                let is_covered = *parity == Parity::LoadedOnDelegate;
                let run = Run { time, tokens, was_empty, is_covered };
                let observation = placement.delegate.on_success(task, files(candidate), run);
                if let Some(candidate) = candidate {
                    replayer.on_success(Answered { task, candidate, time, text, observation });
                }
            }
            None => placement.delegate.on_failure(task),
        }
        self.publish();
    }

    /// Replays kept tasks until none may run, or a real task comes.
    pub fn use_idle_time(
        &mut self,
        delegate: &mut Delegate,
        stock: &StockVersion,
        interrupted: &dyn Fn() -> bool,
    ) {
        while !interrupted() && self.devices.halt().is_none() {
            let Self { examiner, devices, placement, replayer, .. } = self;
            let mut worker = IdleWorker { examiner, devices, placement, delegate, stock };
            if !replayer.use_idle_time(&mut worker, interrupted) {
                return placement.prepare_for_next_task(devices, delegate);
            }
            self.publish();
        }
    }

    pub fn stop_replaying(&mut self) {
        self.devices.release();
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

fn files(candidate: Option<&Candidate>) -> Option<&str> {
    Some(&candidate?.comparable.as_ref()?.0.files)
}
