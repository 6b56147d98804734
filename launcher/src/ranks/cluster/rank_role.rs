//! Runs a follower's ranks on the commands of the leader's supervisor.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crynux_protocol::failure::FailureKind;
use crynux_protocol::message::{Activity, Command, Report};

use super::weight_check::{LocalFiles, WeightCheck};
use super::weight_files::{self, FileResolver};
use super::{ClusterSlots, FollowerMessage, FollowerRole, LeaderMessage, RoleSender, Sender};
use crate::models::hub::HubOptions;
use crate::ranks::host::{Host, HostEvent};

/// The settings that a follower takes from its own command line.
#[derive(Clone)]
pub struct RankSetup {
    pub program: PathBuf,
    pub hub: HubOptions,
    pub models: Vec<String>,
}

pub enum Event {
    Host { epoch: u64, slot: usize, event: HostEvent },
    FilesResolved { slot: usize, load_id: u64, local_files: LocalFiles },
}

pub struct RankRole {
    cluster: ClusterSlots,
    program: PathBuf,
    resolver: FileResolver,
    leader: Sender,
    sender: RoleSender<Event>,
    host: Option<Host>,
    /// Counts stops, to tell the events of a stopped host from those of the next.
    epoch: u64,
    weight_checks: BTreeMap<usize, WeightCheck>,
    /// For each slot, how many ticks its files have taken to fetch and check.
    check_ticks: BTreeMap<usize, u64>,
}

impl RankRole {
    pub fn new(
        setup: RankSetup,
        cluster: ClusterSlots,
        leader: Sender,
        sender: RoleSender<Event>,
    ) -> Self {
        let RankSetup { program, hub, models } = setup;
        let resolver =
            FileResolver { names: cluster.models.iter().cloned().zip(models).collect(), hub };
        let (host, epoch, weight_checks, check_ticks) = Default::default();
        Self { cluster, program, resolver, leader, sender, host, epoch, weight_checks, check_ticks }
    }

    fn host(&mut self) -> &mut Host {
        let (sender, epoch) = (self.sender.clone(), self.epoch);
        let notify = move |slot, event| sender(Event::Host { epoch, slot, event });
        self.host.get_or_insert_with(|| {
            Host::new(self.cluster.machine(), self.program.clone(), notify)
                .networked(self.cluster.is_networked)
        })
    }

    fn queue_command(&mut self, slot: usize, mut command: Command) {
        if let Some((load_id, theirs)) = weight_files::listed_files(&mut command) {
            let (resolver, sender) = (self.resolver.clone(), self.sender.clone());
            std::thread::spawn(move || {
                let own = resolver.local_copies(&theirs);
                let local_files =
                    own.and_then(|own| weight_files::digests(&own).map(|digests| (own, digests)));
                sender(Event::FilesResolved { slot, load_id, local_files });
            });
        }
        self.update_check(slot, |check| check.push(command));
    }

    fn update_check(&mut self, slot: usize, change: impl FnOnce(&mut WeightCheck)) {
        let check = self.weight_checks.entry(slot).or_default();
        change(check);
        for ready in Vec::from_iter(std::iter::from_fn(|| check.pop_ready())) {
            match (ready, &self.host) {
                (Ok(command), Some(host)) => host.send(slot, &command),
                (Ok(_), None) => {}
                (Err((load_id, why)), _) => {
                    self.report_failure(slot, Activity::Loading { load_id }, why)
                }
            }
        }
    }

    /// Reports a failure on behalf of the rank, which never got the command.
    fn report_failure(&self, slot: usize, during: Activity, why: String) {
        let failure = FailureKind::Configuration.because(why);
        self.leader.send(&FollowerMessage::Host(
            slot,
            HostEvent::Report(Report::Failed { during, failure }),
        ));
    }
}

impl FollowerRole for RankRole {
    type Event = Event;

    fn on_leader_message(&mut self, message: LeaderMessage) {
        match message {
            LeaderMessage::Spawn { slot, environment } => {
                if let Err(error) = self.host().spawn(slot, &environment) {
                    self.report_failure(slot, Activity::Opening, error.to_string());
                }
            }
            LeaderMessage::Send { slot, command } => self.queue_command(slot, command),
            LeaderMessage::Digests { slot, load_id, digests } => {
                self.update_check(slot, |check| {
                    drop(check.leader_digests.insert(load_id, digests))
                });
            }
            LeaderMessage::Kill { slot } => self.host.iter().for_each(|host| host.kill(slot)),
            LeaderMessage::Probe { slot } => self.host().probe(slot),
            LeaderMessage::Stop => {
                (self.host, self.weight_checks, self.epoch) =
                    (None, BTreeMap::new(), self.epoch + 1);
                self.leader.send(&FollowerMessage::Stopped);
            }
            other => tracing::warn!("{other:?} is not for ranks"),
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Host { epoch, .. } if epoch != self.epoch => {}
            Event::Host { slot, event, .. } => {
                if let (HostEvent::Exited(_), Some(host)) = (&event, &mut self.host) {
                    host.forget(slot);
                    self.weight_checks.remove(&slot);
                }
                if let Err(error) = self.leader.try_send(&FollowerMessage::Host(slot, event)) {
                    self.leader.send(&FollowerMessage::Host(
                        slot,
                        HostEvent::ProtocolError(error.to_string()),
                    ));
                }
            }
            Event::FilesResolved { slot, load_id, local_files } => {
                self.update_check(slot, |check| drop(check.local.insert(load_id, local_files)));
            }
        }
    }

    fn tick(&mut self) {
        let Some(host) = &self.host else { return };
        let snapshots = self.cluster.own.clone().filter_map(|slot| {
            let mut snapshot = host.snapshot(slot)?;
            // A download counts as progress, so the watchdog does not take it for a hang.
            let check_ticks = self.check_ticks.entry(slot).or_default();
            *check_ticks +=
                u64::from(self.weight_checks.get(&slot).is_some_and(WeightCheck::is_holding));
            snapshot.observation.progress.ticks += *check_ticks;
            Some((slot, snapshot))
        });
        let snapshots = FollowerMessage::Snapshots(snapshots.collect());
        self.leader.send(&snapshots);
    }
}
