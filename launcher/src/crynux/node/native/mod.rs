//! Runs a node's tasks on our engine, which holds device memory only until the delegate needs it.

mod images;

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crynux_protocol::description::DType;
use crynux_protocol::plan::Mode;

pub use images::download_images;

use super::NodeOptions;
use super::route::Parity;
use crate::crynux::task::{LlmTask, PreparedLlmTask, RunError, StockLlm, TaskError};
use crate::crynux::verify::{Conditions, Features, Records, RunContext, check_transport};
use crate::devices::Machine;
use crate::engine::Engine;
use crate::imagegen::ImageModel;
use crate::models::hub::{self, FetchScope, HubOptions};
use crate::ranks::supervisor::HaltReason;
use crate::text::llm::Llm;
use crate::util::digests::UnreadableFile;
use crate::web::status::{StatusTracker, TaskRecorder};

const CANCEL_POLL: Duration = Duration::from_millis(20);

pub struct Native {
    options: NodeOptions,
    /// The machine as it was while neither side held memory, so that a task can be routed without
    /// disturbing the delegate's model.
    machine: Result<Machine, TaskError>,
    /// The measurement with the most free memory. One low reading must not send a model to the
    /// delegate for good.
    best_machine: Option<Machine>,
    /// Whether the devices have been ours since their memory was measured.
    has_devices: bool,
    model: Option<(String, Option<DType>, StockLlm)>,
    image_model: Option<ImageModel>,
    engine: Option<Engine>,
    tracker: Option<StatusTracker>,
    halt: Option<HaltReason>,
    /// Whether there was a delegate when the last task was examined.
    has_delegate: bool,
}

impl Native {
    /// Nothing may hold memory yet.
    pub fn new(options: NodeOptions) -> Self {
        let machine = Machine::discover(&options.devices).map_err(TaskError::execution);
        let best_machine = machine.clone().ok();
        Self {
            options,
            machine,
            best_machine,
            has_devices: true,
            model: None,
            image_model: None,
            engine: None,
            tracker: None,
            halt: None,
            has_delegate: false,
        }
    }

    pub fn machine(&self) -> Result<&Machine, TaskError> {
        self.machine.as_ref().map_err(Clone::clone)
    }

    /// Shows on the status page every engine and model from now on.
    pub fn show_on(&mut self, tracker: StatusTracker) {
        self.tracker = Some(tracker);
    }

    pub fn has_devices(&self) -> bool {
        self.has_devices
    }

    /// Measures free memory again. Neither side may hold any.
    pub fn measure_memory(&mut self) {
        (self.model, self.image_model, self.has_devices) = (None, None, true);
        self.machine = Machine::discover(&self.options.devices).map_err(TaskError::execution);
        let free = |machine: &Machine| machine.slots.iter().map(|it| it.free_bytes).sum::<u64>();
        self.best_machine =
            self.best_machine.take().into_iter().chain(self.machine.clone()).max_by_key(free);
    }

    /// Returns once the ranks are gone.
    pub fn release_devices(&mut self) {
        (self.engine, self.has_devices) = (None, false);
        if let Some(best_machine) =
            self.best_machine.clone().filter(|it| self.machine.as_ref() != Ok(it))
        {
            (self.machine, self.model, self.image_model) = (Ok(best_machine), None, None);
        }
    }

    /// Prepares a task and decides whether we may run it, without touching a device.
    /// `stock_version` is the delegate's, if there is one.
    pub fn examine(
        &mut self,
        args: &str,
        stock_version: Option<&str>,
    ) -> Result<(Parity, PreparedLlmTask), TaskError> {
        self.begin_task(stock_version)?;
        let task = LlmTask::parse(args)?;
        let (machine, options) = (self.machine_for_task()?, &self.options);
        // A download may have moved the model's name to another revision, or replaced a file.
        let folder = hub::fetch(&task.model, FetchScope::Config, &options.hub).ok();
        let wanted = (&task.model, task.dtype, folder.as_deref());
        let llm = match &mut self.model {
            Some((name, dtype, llm))
                if (&*name, *dtype, Some(llm.base.folder())) == wanted
                    && llm.base.files.check().is_ok() =>
            {
                &*llm
            }
            slot => {
                let llm = StockLlm::new(Llm::open(
                    &task.model,
                    task.dtype,
                    &machine,
                    &options.plan,
                    &options.hub,
                )?);
                self.tracker
                    .iter()
                    .for_each(|tracker| tracker.name_model(&llm.base.model, &task.model));
                &slot.insert((task.model.clone(), task.dtype, llm)).2
            }
        };
        if stock_version.is_none() {
            // No one else needs the memory, so the model can load while its prompt is made.
            ensure_engine(&mut self.engine, &machine, options, self.tracker.as_ref())
                .preload(&llm.base.model);
        }
        // A task's own template is untrusted code, and the task would go to the delegate in any
        // case.
        if let Some(why) = llm
            .differs_from_stock(&task)
            .filter(|_| task.has_custom_template() && self.has_delegate)
        {
            return Err(TaskError::execution(why));
        }
        let prepared = llm.prepare(&task)?;
        let beyond_stock = llm.beyond_stock(&task);
        let parity = match (llm.differs_from_stock(&task), beyond_stock, stock_version) {
            (_, Some(why), _) => Parity::BeyondStock(why),
            (Some(why), None, _) => Parity::Differs(why),
            (None, None, None) => Parity::Unverified("--unverified is given".into()),
            (None, None, Some(stock_version)) => {
                let NodeOptions { plan, engine, records, .. } = options;
                let context = RunContext { machine: &machine, plan, engine, stock_version };
                let conditions = Conditions::of_llm(&task.model, &llm.base, context);
                parity_from_records(records, conditions, &Features::of(&task, prepared.job()))
            }
        };
        Ok((parity, prepared))
    }

    fn begin_task(&mut self, stock_version: Option<&str>) -> Result<(), TaskError> {
        self.has_delegate = stock_version.is_some();
        match self.halt.as_ref().filter(|_| self.has_delegate) {
            Some(halt) => Err(TaskError::execution(format_args!("the engine has halted: {halt}"))),
            None => Ok(()),
        }
    }

    fn machine_for_task(&mut self) -> Result<Machine, TaskError> {
        if !self.has_delegate && !self.has_devices {
            self.measure_memory();
        }
        self.machine().cloned()
    }

    /// Runs the task that was examined last, and gives the result's JSON.
    pub fn run(
        &mut self,
        prepared: PreparedLlmTask,
        entry: Option<&TaskRecorder>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<String, TaskError> {
        let machine = self.machine()?.clone();
        let (_, _, llm) = self.model.as_ref().ok_or(TaskError::execution("no model is open"))?;
        entry.inspect(|entry| entry.prompt_tokens(prepared.job().prompt.len()));
        let engine =
            ensure_engine(&mut self.engine, &machine, &self.options, self.tracker.as_ref());
        let running = llm.submit(engine, prepared);
        let outcome = running.and_then(|running| run_cancellable(cancelled, || running.finish())?);
        let outcome = outcome.and_then(|done| match self.has_delegate {
            true => {
                check_transport(llm.base.model.plan().mode, done.1.status.transport).map(|()| done)
            }
            false => Ok(done),
        });
        if let (Ok((_, done)), Some(entry)) = (&outcome, entry) {
            done.token_times.iter().for_each(|&time| entry.tokens_at(done.rows.len(), time));
        }
        Ok(self.finish_task(outcome, cancelled)?.0.to_json())
    }

    fn finish_task<T>(
        &mut self,
        outcome: Result<T, RunError>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<T, TaskError> {
        if let Err(RunError::Halted(halt)) = &outcome {
            self.halt = Some(halt.clone());
        }
        // Ending the engine is what ends a task that another thread waits for.
        if cancelled() || matches!(outcome, Err(RunError::Halted(_))) {
            self.release_devices();
        }
        Ok(outcome?)
    }

    /// How many GPUs a failed task has used.
    pub fn gpu_count(&self) -> usize {
        let plan = self.model.as_ref().map(|(_, _, llm)| llm.base.model.plan());
        let world_size = plan.filter(|it| it.mode == Mode::TensorParallel).map(|it| it.ranks.len());
        let cards = self.machine.as_ref().ok().filter(|machine| machine.is_cuda());
        cards.map_or(0, |machine| world_size.unwrap_or(machine.slots.len()))
    }
}

fn ensure_engine<'a>(
    engine: &'a mut Option<Engine>,
    machine: &Machine,
    options: &NodeOptions,
    tracker: Option<&StatusTracker>,
) -> &'a Engine {
    engine.get_or_insert_with(|| {
        let engine = Engine::start(machine.clone(), &options.engine);
        tracker.inspect(|tracker| tracker.watch(&engine));
        engine
    })
}

/// The records are read for each task, so that a new or withdrawn pass needs no restart.
fn parity_from_records(
    path: &Path,
    conditions: Result<Conditions, UnreadableFile>,
    features: &Features,
) -> Parity {
    match conditions.map(|conditions| Records::load(path).covers(&conditions, features)) {
        Ok(Ok(())) => Parity::Verified,
        Ok(Err(uncovered)) => Parity::Unverified(uncovered.to_string()),
        Err(unreadable) => Parity::Unverified(unreadable.to_string()),
    }
}

/// A download that is cancelled goes on in the background, since the node will ask again.
pub fn download(
    model: &str,
    options: &HubOptions,
    cancelled: &dyn Fn() -> bool,
) -> Result<(), TaskError> {
    let (model, options) = (model.to_owned(), options.clone());
    let fetch = move || hub::download_top_level(&model, &options).map_err(TaskError::execution);
    run_cancellable(cancelled, fetch)?.map(drop)
}

/// Does `work` on another thread, and stops waiting for it once `cancelled` turns true.
fn run_cancellable<T: Send + 'static>(
    cancelled: &dyn Fn() -> bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, TaskError> {
    let (sender, result) = mpsc::channel();
    thread::spawn(move || drop(sender.send(work())));
    while !cancelled() {
        match result.recv_timeout(CANCEL_POLL) {
            Ok(result) => return Ok(result),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Err(panicked()),
        }
    }
    Err(TaskError::execution("the task was cancelled"))
}

pub fn panicked() -> TaskError {
    TaskError::execution("the launcher met an internal error, which stderr shows")
}
