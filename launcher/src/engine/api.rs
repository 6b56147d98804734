//! The engine's handle and options: starting it, submitting jobs and asking for its status.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use crynux_protocol::diffusion::{ImageJob, Pipeline};
use crynux_protocol::job::{Job, Token};
use crynux_protocol::links::Transport;
use crynux_protocol::measure::{
    CollectiveResult, CollectiveTest, DeviceLimits, HostReads, MeasureRequest, Measurement,
    Timeline,
};
use crynux_protocol::step::TaskId;

use super::driver::{Driver, Input, Submission};
use super::model::LengthLimit;
use super::scheduler::{ImageTaskState, TaskState, TextTaskState};
use super::{
    EngineError, Model, PictureSource, PlannedModel, Status, StopCondition, Task, TokenMatcher,
};
use crate::devices::Machine;
use crate::ranks::cluster::Leader;
use crate::ranks::supervisor::{ExchangeChoice, HaltReason};
use crate::util::units::parse_seconds;

const WRONG_MEASUREMENT: &str =
    "a rank returned a different kind of measurement than was requested";

#[derive(clap::Args, Clone, Debug)]
pub struct EngineOptions {
    /// How long a step may go without progress before its rank is replaced
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_STEP_TIMEOUT",
        value_name = "SECONDS",
        default_value = "30",
        value_parser = parse_seconds
    )]
    pub step_timeout: Duration,

    /// How many restarts are allowed; each minute without a failure restores one
    #[arg(long, env = "CRYNUX_LAUNCH_MAX_RESTARTS", value_name = "N", default_value_t = 10)]
    pub max_restarts: u32,

    /// What carries bytes between GPUs, which changes no result. Reference tensor parallel and
    /// several machines always use NCCL
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_EXCHANGE",
        value_enum,
        default_value_t,
        hide_short_help = true
    )]
    pub exchange: ExchangeChoice,

    #[command(flatten)]
    pub rank_program: RankProgram,
}

#[derive(clap::Args, Clone, Debug)]
pub struct RankProgram {
    /// The program that ranks run [default: crynux-rank, beside this one or from `setup`]
    #[arg(long, env = "CRYNUX_LAUNCH_RANK_PROGRAM", value_name = "FILE", hide_short_help = true)]
    rank_program: Option<PathBuf>,
}

impl From<PathBuf> for RankProgram {
    fn from(path: PathBuf) -> Self {
        Self { rank_program: Some(path) }
    }
}

impl RankProgram {
    pub fn path(&self) -> PathBuf {
        self.rank_program.clone().unwrap_or_else(crate::ranks::install::find_rank_program)
    }
}

/// The devices that an engine runs on.
#[derive(Clone)]
pub struct EngineDevices {
    /// This machine's slots, and those of any followers.
    pub machine: Machine,
    pub leader: Option<Arc<Leader>>,
    /// For each replica whose links were measured, the transports that failed then, or would.
    pub failed_transports: Vec<Vec<Transport>>,
}

impl From<Machine> for EngineDevices {
    fn from(machine: Machine) -> Self {
        Self { machine, leader: None, failed_transports: Vec::new() }
    }
}

/// Called on the engine's thread with a rank's slot and its timeline of each step.
pub type TimelineObserver = Box<dyn FnMut(usize, Timeline) + Send>;

/// A job, with the parts of its task that stay in the launcher.
pub struct Request {
    pub job: Job,
    /// Ends the job for a reason that the ranks cannot see, such as a stop string.
    pub stop_condition: Option<StopCondition>,
    /// Decides which tokens each row may have next.
    pub grammar: Option<Box<dyn TokenMatcher>>,
    /// Decodes the job's images, if the job holds only their sizes.
    pub pictures: Option<PictureSource>,
    /// The job shares the prefix cache only with others of the same salt.
    pub cache_salt: Option<String>,
    /// Whether running tasks wait for its whole prefill. A benchmark's tasks then decode together.
    pub stalls_streams: bool,
    /// For a benchmark, the draft of each generated token, in place of any other source.
    pub scripted_drafts: Option<Vec<Token>>,
}

impl From<Job> for Request {
    fn from(job: Job) -> Self {
        let (stop_condition, grammar, pictures, cache_salt, scripted_drafts) = Default::default();
        let stalls_streams = false;
        Self { job, stop_condition, grammar, pictures, cache_salt, stalls_streams, scripted_drafts }
    }
}

#[derive(Clone, Debug)]
pub enum EngineEvent {
    /// A group has started serving, when no group was.
    Serving,
    /// This model could not be loaded, which leaves the engine with none.
    LoadFailed(Arc<PlannedModel>),
    /// The engine will run no further task.
    Halted(HaltReason),
}

/// Which of the working groups have a model's weights loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residency {
    None,
    Some,
    All,
}

/// Queries an engine from any thread, without keeping it alive.
#[derive(Clone)]
pub struct EngineMonitor(mpsc::Sender<Input>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MonitorError {
    Stopped,
    TimedOut,
}

impl EngineMonitor {
    pub fn residency(&self, model: &Arc<PlannedModel>) -> Residency {
        let (reply, response) = mpsc::channel();
        let _ = self.0.send(Input::Residency(model.clone(), reply));
        response.recv().unwrap_or(Residency::None)
    }

    pub fn status(&self, timeout: Duration) -> Result<Status, MonitorError> {
        let (reply, response) = mpsc::channel();
        self.0.send(Input::Status(reply)).map_err(|_| MonitorError::Stopped)?;
        response.recv_timeout(timeout).map_err(|error| match error {
            mpsc::RecvTimeoutError::Timeout => MonitorError::TimedOut,
            mpsc::RecvTimeoutError::Disconnected => MonitorError::Stopped,
        })
    }
}

/// Ranks start when a model first needs them, and stay until the engine is dropped.
pub struct Engine {
    inputs: mpsc::Sender<Input>,
    next_task: AtomicU64,
    driver: Option<JoinHandle<()>>,
}

impl Engine {
    /// Every model given to the engine must have been planned for `devices.machine`.
    pub fn start(devices: impl Into<EngineDevices>, options: &EngineOptions) -> Self {
        let (devices, (inputs, received)) = (devices.into(), mpsc::channel());
        let driver = Driver::new(devices.clone(), options, inputs.clone());
        let driver = std::thread::spawn(move || driver.run(&received));
        let engine = Self { inputs, next_task: AtomicU64::new(0), driver: Some(driver) };
        engine.avoid_transports(&devices.failed_transports);
        engine
    }

    /// Leaves each replica's transports out of what `--exchange auto` tries, before its first model.
    pub fn avoid_transports(&self, by_replica: &[Vec<Transport>]) {
        for (replica, transports) in by_replica.iter().enumerate() {
            let _ = self.inputs.send(Input::Avoid(replica, transports.clone()));
        }
    }

    /// Starts loading a model ahead of its first task, in each group that has none.
    pub fn preload<D>(&self, model: &Arc<Model<D>>) {
        self.preload_planned(model.planned().clone());
    }

    pub fn preload_planned(&self, model: Arc<PlannedModel>) {
        let _ = self.inputs.send(Input::Preload(model));
    }

    /// Queues a job. Jobs start in order; one for another model waits until those before it end.
    pub fn submit(
        &self,
        model: &Arc<Model>,
        request: impl Into<Request>,
    ) -> Result<Task, EngineError> {
        let mut request = request.into();
        if request.grammar.is_some() && request.job.sampling.beams.is_some() {
            return Err(EngineError::Grammar("a beam search cannot be constrained".into()));
        }
        let length_limit = model.validate_and_truncate(&mut request.job)?;
        let new_task = |id| TaskState::Text(TextTaskState::new(id, request).into());
        self.enqueue(model.planned(), new_task, length_limit)
    }

    /// Queues an image job, in the same queue as text jobs.
    pub fn submit_image(
        &self,
        model: &Arc<Model<Pipeline>>,
        job: ImageJob,
    ) -> Result<Task, EngineError> {
        if job.images == 0 || job.steps.is_empty() {
            return Err(EngineError::NothingToGenerate);
        }
        self.enqueue(
            model.planned(),
            |id| TaskState::Image(ImageTaskState::new(id, job).into()),
            LengthLimit::Request,
        )
    }

    fn enqueue(
        &self,
        model: &Arc<PlannedModel>,
        new_task: impl FnOnce(TaskId) -> TaskState,
        length_limit: LengthLimit,
    ) -> Result<Task, EngineError> {
        let id = self.next_task.fetch_add(1, Ordering::Relaxed);
        let (outputs, events) = tokio::sync::mpsc::unbounded_channel();
        let submission =
            Submission { model: model.clone(), task: new_task(id), length_limit, outputs };
        self.inputs.send(Input::Submit(Box::new(submission))).map_err(|_| EngineError::Stopped)?;
        Ok(Task { id, events, engine: self.inputs.clone() })
    }

    pub fn status(&self) -> Result<Status, EngineError> {
        self.query(Input::Status)
    }

    pub fn monitor(&self) -> EngineMonitor {
        EngineMonitor(self.inputs.clone())
    }

    /// Subscribes to future events. An engine that has already halted reports that too.
    pub fn events(&self) -> mpsc::Receiver<EngineEvent> {
        let (events, receiver) = mpsc::channel();
        let _ = self.inputs.send(Input::Subscribe(events));
        receiver
    }

    /// Measures rank 0's device. A model must be loaded, and no task running.
    pub fn measure(&self) -> Result<DeviceLimits, EngineError> {
        match self.query(|reply| Input::Measure(MeasureRequest::DeviceLimits, reply))??[..] {
            [Measurement::DeviceLimits(limits)] => Ok(limits),
            _ => Err(EngineError::Refused(WRONG_MEASUREMENT.into())),
        }
    }

    /// Each rank's reads of experts since the last call, on the same conditions.
    pub fn host_reads(&self) -> Result<Vec<HostReads>, EngineError> {
        let measurements =
            self.query(|reply| Input::Measure(MeasureRequest::HostReads, reply))??;
        let reads = |measurement| match measurement {
            Measurement::HostReads(reads) => Ok(reads),
            _ => Err(EngineError::Refused(WRONG_MEASUREMENT.into())),
        };
        measurements.into_iter().map(reads).collect()
    }

    /// Runs a collective on the first group, and returns each rank's result. A model must be
    /// loaded, and no task running.
    pub fn test_collective(
        &self,
        test: CollectiveTest,
    ) -> Result<Vec<CollectiveResult>, EngineError> {
        let measurements =
            self.query(|reply| Input::Measure(MeasureRequest::CollectiveTest(test), reply))??;
        let result = |measurement| match measurement {
            Measurement::CollectiveTest(result) => Ok(result),
            _ => Err(EngineError::Refused(WRONG_MEASUREMENT.into())),
        };
        measurements.into_iter().map(result).collect()
    }

    /// Starts or stops timing steps. Each group then forms again, and replays its running tasks.
    pub fn set_timeline_observer(&self, observer: Option<TimelineObserver>) {
        let _ = self.inputs.send(Input::Observe(observer));
    }

    fn query<T>(
        &self,
        make_input: impl FnOnce(mpsc::Sender<T>) -> Input,
    ) -> Result<T, EngineError> {
        let (reply, response) = mpsc::channel();
        self.inputs.send(make_input(reply)).map_err(|_| EngineError::Stopped)?;
        response.recv().map_err(|_| EngineError::Stopped)
    }
}

impl Drop for Engine {
    /// Fails the tasks that are left, and waits until the ranks are gone.
    fn drop(&mut self) {
        let _ = self.inputs.send(Input::Stop);
        let _ = self.driver.take().map(JoinHandle::join);
    }
}
