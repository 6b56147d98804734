//! The answers to the launcher's commands.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use crynux_protocol::codec;
use crynux_protocol::job::{Job, Token};
use crynux_protocol::links::{LinkCheck, LinkSpeed, Transport};
use crynux_protocol::measure::{CollectiveResult, MeasureRequest, Measurement};
use crynux_protocol::message::{
    Activity, Command, Device, Generation, GroupId, LoadRequest, LoadedLibrary, Report, Runtime,
};
use crynux_protocol::progress::{CollectiveKind, ProgressRecord};
use crynux_protocol::step::{Step, TaskId, TaskOutput, Work};
use crynux_tests::injection::{Fault, LINK_SPEED_VARIABLE, Moment};

use crate::Result;
use crate::script::Script;

/// The tokens below it are often end tokens.
const FIRST_TOKEN: u64 = 3;

pub struct Rank {
    script: Script,
    progress: Arc<ProgressRecord>,
    shard: Option<Box<LoadRequest>>,
    /// With the number of tokens that each has been given.
    tasks: BTreeMap<TaskId, (Job, usize)>,
    /// Whether the generation has ended for this rank, which then only waits to leave.
    is_out: bool,
}

impl Rank {
    pub fn new(script: Script, progress: Arc<ProgressRecord>) -> Self {
        Self { script, progress, shard: None, tasks: BTreeMap::new(), is_out: false }
    }

    /// The frame to send, if any.
    pub fn answer(&mut self, command: Command) -> Result<Option<Vec<u8>>> {
        let (moment, during, report) = match command {
            Command::Open(device) => {
                let [name, version, path] = ["libtorch", "0.0", "nowhere"].map(String::from);
                let libraries = vec![LoadedLibrary { name, version, path }];
                let runtime = Runtime { device, libraries, has_peer_access: true };
                (Moment::Open, Activity::Opening, Report::Opened(runtime))
            }
            Command::MakeId { generation, .. } => {
                return frame(&Report::Id { generation, id: GroupId::default() });
            }
            Command::Join(membership) => {
                self.progress.start_generation();
                let (generation, transports) =
                    (membership.generation, &membership.links.transports);
                self.script.set_transports(transports)?;
                let joined = Report::Joined { generation, links: link_checks(transports) };
                (Moment::Join, Activity::Joining { generation }, joined)
            }
            Command::Leave { generation } => {
                self.tasks.clear();
                self.is_out = false;
                (Moment::Leave, Activity::Leaving, Report::Left { generation })
            }
            Command::Load(shard) => {
                let load_id = shard.load_id;
                let weight_bytes = shard.plan.weight_bytes(&shard.description, shard.rank);
                self.shard = Some(shard);
                let loaded = Report::Loaded { load_id, weight_bytes };
                (Moment::Load, Activity::Loading { load_id }, loaded)
            }
            Command::Unload => {
                self.shard = None;
                return Ok(None);
            }
            Command::Step { .. } if self.is_out => return Ok(None),
            Command::Step { generation, step } => return self.step(generation, step),
            Command::LoadPipeline(_) => return Err("a stand-in cannot generate images".into()),
            Command::Measure(MeasureRequest::DeviceLimits | MeasureRequest::HostReads) => {
                return Err("a stand-in has no device to measure".into());
            }
            Command::Measure(MeasureRequest::CollectiveTest(_)) => {
                // It exchanges nothing, so nothing that it should get is right.
                let result = CollectiveResult { seconds: 1.0, wrong_elements: 1 };
                return frame(&Report::Measured(Measurement::CollectiveTest(result)));
            }
        };
        match self.script.inject(moment, &[])? {
            None => frame(&report),
            Some(fault) => self.misbehave(fault, during),
        }
    }

    fn step(&mut self, generation: Generation, step: Step) -> Result<Option<Vec<u8>>> {
        let (number, tasks) = (step.number, step.work.output_tasks());
        match step.work {
            Work::Prefill { task, job } | Work::Admit { task, job } => {
                drop(self.tasks.insert(task, (Arc::unwrap_or_clone(job), 0)))
            }
            Work::Decode(_)
            | Work::Spans(_)
            | Work::Sample(_)
            | Work::Draft(_)
            | Work::Copy(_)
            | Work::Image { .. } => {}
            Work::Release(task) => {
                self.tasks.remove(&task).ok_or("an unknown task was released")?;
            }
        }
        let mut sampled = Vec::new();
        for task in tasks {
            let shard = self.shard.as_ref().ok_or("no model is loaded")?;
            let (job, given) = self.tasks.get_mut(&task).ok_or("an unknown task was fed")?;
            let shift = match self.script.inject(Moment::Token(*given), &job.prompt)? {
                None => 0,
                Some(Fault::Disagree) => 1,
                Some(fault) => return self.misbehave(fault, Activity::Step { generation, number }),
            };
            let choices = shard.description.vocab as u64 - FIRST_TOKEN;
            let token = |row| (FIRST_TOKEN + (draw(job, row, *given) + shift) % choices) as Token;
            let tokens = Some((0..job.rows).map(token).collect());
            *given += 1;
            self.progress.finish(self.enter_collective());
            if shard.plan.ranks[shard.rank].samples {
                sampled.push(TaskOutput {
                    task,
                    tokens,
                    beams: None,
                    digest: None,
                    logits: Vec::new(),
                    logprobs: Vec::new(),
                    image: None,
                });
            }
        }
        frame(&Report::Stepped { generation, number, sampled })
    }

    fn misbehave(&mut self, fault: Fault, during: Activity) -> Result<Option<Vec<u8>>> {
        match fault {
            Fault::Fail(failure) => {
                self.is_out = matches!(during, Activity::Joining { .. } | Activity::Step { .. });
                frame(&Report::Failed { during, failure })
            }
            Fault::Wait => {
                self.enter_collective();
                self.is_out = true;
                Ok(None)
            }
            Fault::OpenCard(uuid) => {
                let device = Device::Cuda { uuid };
                frame(&Report::Opened(Runtime {
                    device,
                    libraries: Vec::new(),
                    has_peer_access: false,
                }))
            }
            Fault::Garbage => Ok(Some(vec![codec::VERSION, 0xfe, 0xfe])),
            Fault::Skip => Ok(None),
            other => Err(format!("{other:?} cannot be acted during {during:?}").into()),
        }
    }

    fn enter_collective(&self) -> u64 {
        self.progress.enter(CollectiveKind::AllReduce, 192)
    }
}

/// Every transport works, and the first is chosen.
fn link_checks(transports: &[Transport]) -> Vec<LinkCheck> {
    let rate = std::env::var(LINK_SPEED_VARIABLE).ok().and_then(|rate| rate.parse().ok());
    let check = |&transport: &Transport| LinkCheck {
        transport,
        failure: None,
        speed: rate.map(|bytes_per_s| LinkSpeed { latency_s: 5e-6, bytes_per_s }),
        carries_small: transport == transports[0],
        carries_large: transport == transports[0],
    };
    transports.iter().map(check).collect()
}

fn frame(report: &Report) -> Result<Option<Vec<u8>>> {
    Ok(Some(codec::encode(report)?))
}

fn draw(job: &Job, row: usize, position: usize) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&job.prompt, job.seed, row, position).hash(&mut hasher);
    hasher.finish() >> 1
}
