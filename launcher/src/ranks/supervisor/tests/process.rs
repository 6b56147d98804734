//! A simulated rank process, which waits for its peers as a real one does.

use std::collections::{BTreeMap, VecDeque};

use crynux_protocol::failure::FailureKind;
use crynux_protocol::measure::{DeviceLimits, Measurement};
use crynux_protocol::message::{Activity, Command, Generation, JoinRequest, Report, Runtime};
use crynux_protocol::plan::Mode;
use crynux_protocol::progress::{Collective, CollectiveKind, Progress};
use crynux_protocol::step::TaskOutput;

/// How many collectives each rank of each generation has entered, and how many it has finished.
pub type CollectiveCounts = BTreeMap<(Generation, usize), (u64, u64)>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Condition {
    #[default]
    Healthy,
    /// It makes progress, and never finishes.
    Busy,
    /// It sends heartbeats, and makes no progress.
    Stalled,
    Stopped,
}

#[derive(Default)]
pub struct Process {
    pub inbox: VecDeque<Command>,
    pub condition: Condition,
    pub progress: Progress,
    /// Whether it samples, once it has a shard.
    samples: Option<bool>,
    group: Option<JoinRequest>,
    /// After a failure in a generation it only waits to leave.
    has_failed: bool,
}

impl Process {
    /// Goes as far with its next command as its peers allow.
    pub fn work(&mut self, collective_counts: &mut CollectiveCounts) -> Option<Report> {
        self.progress.heartbeats += u64::from(self.condition != Condition::Stopped);
        self.progress.ticks += u64::from(self.condition == Condition::Busy);
        if self.condition != Condition::Healthy {
            return None;
        }
        let is_aborted = self.inbox.iter().any(|command| matches!(command, Command::Leave { .. }));
        let command = self.inbox.front()?.clone();
        let report = match command {
            Command::Join(_) | Command::Step { .. } if is_aborted || self.has_failed => None,
            Command::Open(device) => {
                Some(Report::Opened(Runtime { has_peer_access: true, device, libraries: vec![] }))
            }
            Command::MakeId { generation, .. } => {
                Some(Report::Id { generation, id: Default::default() })
            }
            Command::Join(request) => {
                let generation = request.generation;
                match self.group.replace(request) {
                    Some(group) => assert_eq!(group.generation, generation, "it is in two groups"),
                    None => (self.progress.collectives, self.progress.finished) = (vec![], 0),
                }
                self.run_collective(collective_counts, Mode::TensorParallel)?;
                Some(Report::Joined { generation, links: Vec::new() })
            }
            Command::Leave { generation } => {
                (self.group, self.has_failed) = (None, false);
                Some(Report::Left { generation })
            }
            Command::Load(request) => {
                self.samples = Some(request.plan.ranks[request.rank].samples);
                Some(Report::Loaded { load_id: request.load_id, weight_bytes: 1 })
            }
            Command::LoadPipeline(_) => unreachable!("these ranks hold decoders"),
            Command::Unload => {
                self.samples = None;
                None
            }
            Command::Step { generation, step } => {
                let group = self.group.as_ref().expect("a step came outside a group");
                assert_eq!(group.generation, generation);
                let samples = self.samples.expect("a step came before a shard");
                self.run_collective(collective_counts, group.mode)?;
                let mut tasks = step.work.output_tasks();
                tasks.retain(|_| samples);
                let sample = |task| TaskOutput {
                    beams: None,
                    task,
                    tokens: Some(vec![7]),
                    digest: None,
                    logits: Vec::new(),
                    logprobs: Vec::new(),
                    image: None,
                };
                let sampled = tasks.into_iter().map(sample).collect();
                Some(Report::Stepped { generation, number: step.number, sampled })
            }
            Command::Measure(_) => {
                let limits = DeviceLimits { memory_bytes_per_s: 1.0, flops_per_s: 1.0 };
                Some(Report::Measured(Measurement::DeviceLimits(limits)))
            }
        };
        self.inbox.pop_front();
        report
    }

    /// Enters a collective, and finishes it if the peers that it needs are far enough.
    fn run_collective(
        &mut self,
        collective_counts: &mut CollectiveCounts,
        mode: Mode,
    ) -> Option<()> {
        let JoinRequest { generation, rank, world_size, .. } = *self.group.as_ref()?;
        let number = self.progress.finished + 1;
        if !self.progress.is_in_collective() {
            let kind = match mode {
                Mode::TensorParallel => CollectiveKind::AllReduce,
                Mode::DeviceMap => CollectiveKind::Receive,
            };
            self.progress.collectives.push(Collective { number, kind, bytes: 4096 });
            self.progress.ticks += 1;
            collective_counts.insert((generation, rank), (number, number - 1));
        }
        let of = |peer| collective_counts.get(&(generation, peer)).copied().unwrap_or_default();
        let is_ready = match mode {
            Mode::TensorParallel => (0..world_size).all(|peer| of(peer).0 >= number),
            Mode::DeviceMap => rank == 0 || of(rank - 1).1 >= number,
        };
        is_ready.then(|| {
            self.progress.finished = number;
            collective_counts.insert((generation, rank), (number, number));
        })
    }

    /// Fails its next command, if it has one that can fail.
    pub fn fail(&mut self, kind: FailureKind) -> Option<Report> {
        let during = match *self.inbox.front()? {
            Command::Open(_) => Activity::Opening,
            Command::MakeId { generation, .. } | Command::Join(JoinRequest { generation, .. }) => {
                Activity::Joining { generation }
            }
            Command::Leave { .. } | Command::Unload => Activity::Leaving,
            Command::LoadPipeline(ref request) => Activity::Loading { load_id: request.load_id },
            Command::Load(ref request) => Activity::Loading { load_id: request.load_id },
            Command::Step { generation, ref step } => {
                Activity::Step { generation, number: step.number }
            }
            Command::Measure(_) => Activity::Measuring,
        };
        let command = self.inbox.pop_front()?;
        self.has_failed |= matches!(command, Command::Join(_) | Command::Step { .. });
        Some(Report::Failed { during, failure: kind.because("a simulated failure") })
    }
}
