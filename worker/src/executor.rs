//! The compute thread: it executes the launcher's commands in order.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use crynux_protocol::description::DType;
use crynux_protocol::diffusion::Pipeline;
use crynux_protocol::measure::{HostReads, MeasureRequest, Measurement, StepKind};
use crynux_protocol::message::{Activity, Command, Generation, JoinRequest, LoadRequest, Report};
use crynux_protocol::progress::ProgressRecord;
use crynux_protocol::step::{Step, Work};

use crate::collective::{AbortHandle, Group, Rendezvous, bench, join};
use crate::control::Outbox;
use crate::decoder::Model;
use crate::device::Device;
use crate::diffusion::PipelineShard;
use crate::error::{Error, Result};
use crate::reporter::{Reporter, StepOutput};
use crate::stopwatch::Stopwatch;
use crate::weights::Loader;
use crate::{measure, numerics};

/// A command, with the abort handle of the generation in which it came.
pub type QueuedCommand = (Command, Arc<AbortHandle>);

pub fn run(commands: &Receiver<QueuedCommand>, outbox: Outbox, progress: Arc<ProgressRecord>) {
    // The no-grad mode is per thread.
    let _no_gradients = tch::no_grad_guard();
    let mut executor: Option<Executor> = None;
    loop {
        let polled = executor.as_mut().and_then(|executor| executor.reporter.poll(commands));
        let Some((command, abort_handle)) = polled.or_else(|| commands.recv().ok()) else { return };
        let during = activity(&command);
        let outcome = match (&mut executor, command) {
            (None, Command::Open(wanted)) => Device::open(&wanted).and_then(|(device, runtime)| {
                executor = Some(Executor::new(device, outbox.clone(), progress.clone())?);
                Ok(Some(Report::Opened(runtime)))
            }),
            (None, _) => Err(Error::fault("the device is not open")),
            (Some(executor), command) => executor.execute(command, &abort_handle),
        };
        let in_generation = matches!(during, Activity::Joining { .. } | Activity::Step { .. });
        match outcome {
            Ok(report) => report.iter().for_each(|report| outbox.send(report)),
            Err(error) if in_generation && abort_handle.is_aborted() => {
                tracing::debug!("aborted: {error}")
            }
            Err(Error(failure)) => outbox.send(&Report::Failed { during, failure }),
        }
    }
}

fn activity(command: &Command) -> Activity {
    match *command {
        Command::Open(_) => Activity::Opening,
        Command::MakeId { generation, .. } | Command::Join(JoinRequest { generation, .. }) => {
            Activity::Joining { generation }
        }
        Command::Leave { .. } | Command::Unload => Activity::Leaving,
        Command::Load(ref request) => Activity::Loading { load_id: request.load_id },
        Command::LoadPipeline(ref request) => Activity::Loading { load_id: request.load_id },
        Command::Step { generation, ref step } => {
            Activity::Step { generation, number: step.number }
        }
        Command::Measure(_) => Activity::Measuring,
    }
}

/// Whether the step makes or checks drafts, on which the launcher's next step depends.
fn is_awaited(work: &Work) -> bool {
    match work {
        Work::Spans(spans) => spans.iter().any(|span| !span.drafts().is_empty()),
        Work::Draft(requests) => requests.iter().any(|request| request.count > 0),
        _ => false,
    }
}

struct LoadedShard {
    model: LoadedModel,
    dtype: DType,
}

enum LoadedModel {
    Decoder(Box<dyn Model>),
    Pipeline(Box<PipelineShard>),
}

impl LoadedModel {
    fn run(&mut self, group: &Group, work: &Work) -> Result<StepOutput> {
        Ok(match (self, work) {
            (Self::Decoder(model), work) => StepOutput::Tokens(model.run(group, work)?),
            (Self::Pipeline(pipeline), Work::Image { task, work }) => {
                StepOutput::Image(*task, pipeline.run(group, *task, work)?)
            }
            (Self::Pipeline(pipeline), Work::Release(task)) => {
                pipeline.release(*task)?;
                StepOutput::Image(*task, None)
            }
            _ => return Err(Error::fault("the step is for another kind of model")),
        })
    }

    fn end_generation(&mut self) {
        match self {
            Self::Decoder(model) => model.end_generation(),
            Self::Pipeline(pipeline) => pipeline.end_generation(),
        }
    }
}

struct Executor {
    device: Device,
    progress: Arc<ProgressRecord>,
    reporter: Reporter,
    shard: Option<LoadedShard>,
    rendezvous: Option<Rendezvous>,
    /// `None` outside a generation.
    group: Option<Group>,
    /// After a step has failed the ranks are out of step, and wait to leave.
    has_failed: bool,
}

impl Executor {
    fn new(device: Device, outbox: Outbox, progress: Arc<ProgressRecord>) -> Result<Self> {
        let reporter = Reporter::start(device, outbox, progress.clone())?;
        let (shard, rendezvous, group, has_failed) = Default::default();
        Ok(Self { device, progress, reporter, shard, rendezvous, group, has_failed })
    }

    fn execute(
        &mut self,
        command: Command,
        abort_handle: &Arc<AbortHandle>,
    ) -> Result<Option<Report>> {
        Ok(Some(match command {
            Command::Open(_) => return Err(Error::fault("the device is already open")),
            Command::MakeId { generation, world_size, links } => {
                let rendezvous = self.rendezvous.insert(Rendezvous::new(world_size, &links)?);
                Report::Id { generation, id: rendezvous.id.clone() }
            }
            Command::Join(request) => {
                abort_handle.check()?;
                let (abort_handle, progress) = (abort_handle.clone(), self.progress.clone());
                let (group, links) = join(&self.device, &request, abort_handle, progress)?;
                self.group = Some(group);
                // This frees the link check's tensors, which a rank that survives a restart would
                // otherwise keep until it unloads.
                self.device.release_cached_memory()?;
                Report::Joined { generation: request.generation, links }
            }
            Command::Leave { generation } => {
                self.leave(abort_handle)?;
                Report::Left { generation }
            }
            Command::Load(request) => self.load(&request)?,
            Command::LoadPipeline(request) => self.load_pipeline(&request)?,
            Command::Unload => return self.unload().map(|()| None),
            Command::Step { generation, step } => {
                return self.step(generation, step, abort_handle).map(|()| None);
            }
            Command::Measure(request) => Report::Measured(self.measure(request)?),
        }))
    }

    fn measure(&self, request: MeasureRequest) -> Result<Measurement> {
        match request {
            MeasureRequest::DeviceLimits => {
                let dtype = self.shard.as_ref().map_or(DType::BFloat16, |shard| shard.dtype);
                measure::device_limits(&self.device, dtype, &self.progress)
                    .map(Measurement::DeviceLimits)
            }
            MeasureRequest::HostReads => {
                let reads = match self.shard.as_ref().map(|shard| &shard.model) {
                    Some(LoadedModel::Decoder(model)) => model.take_host_reads()?,
                    _ => HostReads::default(),
                };
                let link_bytes_per_s = measure::host_link_rate(&self.device, &self.progress)?;
                Ok(Measurement::HostReads(HostReads { link_bytes_per_s, ..reads }))
            }
            MeasureRequest::CollectiveTest(wanted) => {
                let group = self.group.as_ref().ok_or_else(|| {
                    Error::collective(
                        "cannot measure a collective before the rank has joined a group",
                    )
                })?;
                bench::run(group, &self.device, wanted).map(Measurement::CollectiveTest)
            }
        }
    }

    fn load(&mut self, request: &LoadRequest) -> Result<Report> {
        self.unload()?;
        let started = Instant::now();
        let mut loader = Loader::new(self.device, request, &self.progress)?;
        let model = numerics::load(self.device, request, &mut loader)?;
        let weight_bytes = loader.loaded_bytes();
        self.finish_load(LoadedModel::Decoder(model), request, weight_bytes, started)
    }

    fn load_pipeline(&mut self, request: &LoadRequest<Pipeline>) -> Result<Report> {
        self.unload()?;
        let started = Instant::now();
        let pipeline = PipelineShard::load(self.device, request, &self.progress)?;
        let weight_bytes = pipeline.weight_bytes();
        self.finish_load(LoadedModel::Pipeline(Box::new(pipeline)), request, weight_bytes, started)
    }

    fn finish_load<D>(
        &mut self,
        model: LoadedModel,
        request: &LoadRequest<D>,
        weight_bytes: u64,
        started: Instant,
    ) -> Result<Report> {
        self.device.synchronize()?;
        self.device.release_cached_memory()?;
        self.shard = Some(LoadedShard { model, dtype: request.plan.dtype });
        tracing::debug!("loaded {weight_bytes} bytes in {:.2?}", started.elapsed());
        Ok(Report::Loaded { load_id: request.load_id, weight_bytes })
    }

    fn unload(&mut self) -> Result<()> {
        self.shard = None;
        self.device.release_cached_memory()
    }

    fn step(
        &mut self,
        generation: Generation,
        step: Step,
        abort_handle: &Arc<AbortHandle>,
    ) -> Result<()> {
        let Some(group) = self.group.as_ref().filter(|_| !self.has_failed) else { return Ok(()) };
        self.has_failed = true;
        group.tick()?;
        let shard = self.shard.as_mut().ok_or_else(|| Error::fault("no model is loaded"))?;
        group.stopwatch().map(Stopwatch::begin).transpose()?;
        let output = shard.model.run(group, &step.work)?;
        let timings = group.stopwatch().map(Stopwatch::end).transpose()?;
        let timings = timings.map(|timings| (StepKind::from(&step.work), timings));
        self.reporter.when_finished(
            generation,
            step.number,
            output,
            is_awaited(&step.work),
            timings,
            abort_handle.clone(),
        )?;
        self.has_failed = false;
        Ok(())
    }

    /// The control thread has aborted the generation, so whatever is queued on the card will end.
    fn leave(&mut self, abort_handle: &AbortHandle) -> Result<()> {
        self.device.synchronize()?;
        if let Some(shard) = &mut self.shard {
            shard.model.end_generation();
        }
        (self.group, self.rendezvous, self.has_failed) = (None, None, false);
        abort_handle.close();
        self.device.release_cached_memory()
    }
}
