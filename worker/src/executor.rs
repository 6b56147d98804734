//! The compute thread: it executes the launcher's commands in order.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use crynux_protocol::description::DType;
use crynux_protocol::diffusion::Pipeline;
use crynux_protocol::measure::{MeasureRequest, Measurement, StepKind};
use crynux_protocol::message::{Activity, Command, Generation, JoinRequest, LoadRequest, Report};
use crynux_protocol::progress::Record;
use crynux_protocol::step::{Step, Work};

use crate::collective::{AbortHandle, Group, Rendezvous, bench};
use crate::control::Outbox;
use crate::decoder::Model;
use crate::device::Device;
use crate::diffusion::PipelineShard;
use crate::error::{Error, Result};
use crate::reporter::{Outcome, Reporter};
use crate::stopwatch::Stopwatch;
use crate::vision::Tower;
use crate::weights::Loader;
use crate::{measure, numerics};

/// A command, with the lifeline of the generation in which it came.
pub type Order = (Command, Arc<AbortHandle>);

pub fn run(orders: &Receiver<Order>, outbox: Outbox, progress: Arc<Record>) {
    // The mode belongs to the thread.
    let _no_gradients = tch::no_grad_guard();
    let mut executor = None;
    for (command, lifeline) in orders {
        let during = activity(&command);
        let outcome = match (&mut executor, command) {
            (None, Command::Open(wanted)) => Device::open(&wanted).and_then(|(device, runtime)| {
                executor = Some(Executor::new(device, outbox.clone(), progress.clone())?);
                Ok(Some(Report::Opened(runtime)))
            }),
            (None, _) => Err(Error::fault("the device is not open")),
            (Some(executor), command) => executor.execute(command, &lifeline),
        };
        let in_generation = matches!(during, Activity::Joining { .. } | Activity::Step { .. });
        match outcome {
            Ok(report) => report.iter().for_each(|report| outbox.send(report)),
            Err(error) if in_generation && lifeline.is_cut() => tracing::debug!("aborted: {error}"),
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
        Command::Load(ref assignment) => Activity::Loading { load_id: assignment.load_id },
        Command::LoadPipeline(ref assignment) => Activity::Loading { load_id: assignment.load_id },
        Command::Step { generation, ref step } => {
            Activity::Step { generation, number: step.number }
        }
        Command::Measure(_) => Activity::Measuring,
    }
}

struct Shard {
    networks: Networks,
    dtype: DType,
}

enum Networks {
    Decoder(Box<dyn Model>, Option<Box<Tower>>),
    Pipeline(Box<PipelineShard>),
}

impl Networks {
    fn run(&mut self, group: &Group, work: &Work) -> Result<Outcome> {
        Ok(match (self, work) {
            (Self::Decoder(model, tower), Work::Admit { task, job }) => {
                let seen = tower.as_ref().zip(job.images.as_ref());
                let features = seen.map(|(tower, images)| tower.encode(group, job, images));
                Outcome::Picked(model.admit(group, *task, job, features.transpose()?.as_ref())?)
            }
            (Self::Decoder(model, _), Work::Decode(feeds)) => {
                Outcome::Picked(model.decode(group, feeds)?)
            }
            (Self::Decoder(model, _), Work::Release(task)) => {
                model.release(*task);
                Outcome::Picked(Vec::new())
            }
            (Self::Pipeline(studio), Work::Image { task, work }) => {
                Outcome::ImageOutput(*task, studio.paint(group, *task, work)?)
            }
            (Self::Pipeline(studio), Work::Release(task)) => {
                studio.release(*task)?;
                Outcome::ImageOutput(*task, None)
            }
            _ => return Err(Error::fault("the step is for another kind of model")),
        })
    }

    fn end_generation(&mut self) {
        match self {
            Self::Decoder(model, _) => model.end_generation(),
            Self::Pipeline(studio) => studio.end_generation(),
        }
    }
}

struct Executor {
    device: Device,
    progress: Arc<Record>,
    reporter: Reporter,
    shard: Option<Shard>,
    invitation: Option<Rendezvous>,
    /// `None` outside a generation, and after a step has failed in one.
    group: Option<Group>,
}

impl Executor {
    fn new(device: Device, outbox: Outbox, progress: Arc<Record>) -> Result<Self> {
        let reporter = Reporter::start(device, outbox, progress.clone())?;
        Ok(Self { device, progress, reporter, shard: None, invitation: None, group: None })
    }

    fn execute(&mut self, command: Command, lifeline: &Arc<AbortHandle>) -> Result<Option<Report>> {
        Ok(Some(match command {
            Command::Open(_) => return Err(Error::fault("the device is already open")),
            Command::MakeId { generation, world_size } => {
                let invitation = self.invitation.insert(Rendezvous::new(&self.device, world_size)?);
                Report::Id { generation, id: invitation.id.clone() }
            }
            Command::Join(membership) => {
                lifeline.check()?;
                let (lifeline, progress) = (lifeline.clone(), self.progress.clone());
                self.group = Some(Group::join(&self.device, &membership, lifeline, progress)?);
                // The link check's tensors, which a survivor would keep until it next unloads.
                self.device.release_cached_memory()?;
                Report::Joined { generation: membership.generation }
            }
            Command::Leave { generation } => {
                self.leave(lifeline)?;
                Report::Left { generation }
            }
            Command::Load(assignment) => self.load(&assignment)?,
            Command::LoadPipeline(assignment) => self.load_pipeline(&assignment)?,
            Command::Unload => return self.unload().map(|()| None),
            Command::Step { generation, step } => {
                return self.step(generation, step, lifeline).map(|()| None);
            }
            Command::Measure(question) => Report::Measured(self.measure(question)?),
        }))
    }

    fn measure(&self, question: MeasureRequest) -> Result<Measurement> {
        match question {
            MeasureRequest::DeviceLimits => {
                let dtype = self.shard.as_ref().map_or(DType::BFloat16, |shard| shard.dtype);
                measure::ceilings(&self.device, dtype, &self.progress)
                    .map(Measurement::DeviceLimits)
            }
            MeasureRequest::CollectiveTest(wanted) => {
                let group = self.group.as_ref().ok_or_else(|| Error::collective("no group"))?;
                bench::run(group, &self.device, wanted).map(Measurement::CollectiveTest)
            }
        }
    }

    fn load(&mut self, assignment: &LoadRequest) -> Result<Report> {
        self.unload()?;
        let started = Instant::now();
        let mut loader = Loader::new(self.device, assignment, &self.progress);
        let model = numerics::load(self.device, assignment, &mut loader)?;
        let tower = Tower::load(self.device, assignment, &mut loader)?;
        let weight_bytes = loader.loaded_bytes();
        self.hold(Networks::Decoder(model, tower.map(Box::new)), assignment, weight_bytes, started)
    }

    fn load_pipeline(&mut self, assignment: &LoadRequest<Pipeline>) -> Result<Report> {
        self.unload()?;
        let started = Instant::now();
        let studio = PipelineShard::load(self.device, assignment, &self.progress)?;
        let weight_bytes = studio.weight_bytes();
        self.hold(Networks::Pipeline(Box::new(studio)), assignment, weight_bytes, started)
    }

    fn hold<D>(
        &mut self,
        networks: Networks,
        assignment: &LoadRequest<D>,
        weight_bytes: u64,
        started: Instant,
    ) -> Result<Report> {
        self.device.synchronize()?;
        self.device.release_cached_memory()?;
        self.shard = Some(Shard { networks, dtype: assignment.plan.dtype });
        tracing::debug!("loaded {weight_bytes} bytes in {:.2?}", started.elapsed());
        Ok(Report::Loaded { load_id: assignment.load_id, weight_bytes })
    }

    fn unload(&mut self) -> Result<()> {
        self.shard = None;
        self.device.release_cached_memory()
    }

    fn step(
        &mut self,
        generation: Generation,
        step: Step,
        lifeline: &Arc<AbortHandle>,
    ) -> Result<()> {
        // After a failure the ranks are out of step, so the group is put back only on success.
        let Some(group) = self.group.take() else { return Ok(()) };
        group.tick()?;
        let shard = self.shard.as_mut().ok_or_else(|| Error::fault("no model is loaded"))?;
        group.stopwatch().map(Stopwatch::begin).transpose()?;
        let outcome = shard.networks.run(&group, &step.work)?;
        let lap = group.stopwatch().map(Stopwatch::end).transpose()?;
        let lap = lap.map(|lap| (StepKind::from(&step.work), lap));
        self.reporter.when_finished(generation, step.number, outcome, lap, lifeline.clone())?;
        self.group = Some(group);
        Ok(())
    }

    /// The control thread has cut the lifeline, so whatever is queued on the card will end.
    fn leave(&mut self, lifeline: &AbortHandle) -> Result<()> {
        self.device.synchronize()?;
        if let Some(shard) = &mut self.shard {
            shard.networks.end_generation();
        }
        (self.group, self.invitation) = (None, None);
        lifeline.close();
        self.device.release_cached_memory()
    }
}
