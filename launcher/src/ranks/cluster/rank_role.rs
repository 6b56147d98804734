//! A follower's ranks, which the leader's supervisor runs.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crynux_protocol::failure::FailureKind;
use crynux_protocol::message::{Activity, Command, Report};

use super::weight_check::{Copies, WeightCheck};
use super::weight_files::{self, Finder};
use super::{ClusterSlots, FollowerMessage, FollowerRole, LeaderMessage, RoleSender, Sender};
use crate::models::hub::HubOptions;
use crate::ranks::host::{Host, HostEvent};

/// What a follower brings of its own.
#[derive(Clone)]
pub struct RankSetup {
    pub program: PathBuf,
    pub hub: HubOptions,
    pub models: Vec<String>,
}

pub enum Event {
    Host { stops: u64, slot: usize, event: HostEvent },
    Found { slot: usize, load_id: u64, copies: Copies },
}

pub struct RankRole {
    roster: ClusterSlots,
    program: PathBuf,
    finder: Finder,
    leader: Sender,
    post: RoleSender<Event>,
    host: Option<Host>,
    /// Tells the events of a host that has been stopped from those of the next.
    stops: u64,
    customs: BTreeMap<usize, WeightCheck>,
    /// For each slot, how many ticks its files have taken to fetch and check.
    checking: BTreeMap<usize, u64>,
}

impl RankRole {
    pub fn new(
        setup: RankSetup,
        roster: ClusterSlots,
        leader: Sender,
        post: RoleSender<Event>,
    ) -> Self {
        let RankSetup { program, hub, models } = setup;
        let finder = Finder { names: roster.models.iter().cloned().zip(models).collect(), hub };
        let (host, stops, customs, checking) = Default::default();
        Self { roster, program, finder, leader, post, host, stops, customs, checking }
    }

    fn host(&mut self) -> &mut Host {
        let (post, stops) = (self.post.clone(), self.stops);
        let notify = move |slot, event| post(Event::Host { stops, slot, event });
        self.host.get_or_insert_with(|| {
            Host::new(self.roster.machine(), self.program.clone(), notify)
                .networked(self.roster.is_networked)
        })
    }

    fn accept(&mut self, slot: usize, mut command: Command) {
        if let Some((load_id, theirs)) = weight_files::of_load(&mut command) {
            let (theirs, finder, post) = (theirs.clone(), self.finder.clone(), self.post.clone());
            std::thread::spawn(move || {
                let own: Result<Vec<_>, _> =
                    theirs.iter().map(|file| finder.copy_of(file)).collect();
                let copies =
                    own.and_then(|own| weight_files::digests(&own).map(|digests| (own, digests)));
                post(Event::Found { slot, load_id, copies });
            });
        }
        self.pass(slot, |customs| customs.push(command));
    }

    fn pass(&mut self, slot: usize, change: impl FnOnce(&mut WeightCheck)) {
        let customs = self.customs.entry(slot).or_default();
        change(customs);
        for released in Vec::from_iter(std::iter::from_fn(|| customs.release())) {
            match (released, &self.host) {
                (Ok(command), Some(host)) => host.send(slot, &command),
                (Ok(_), None) => {}
                (Err((load_id, why)), _) => self.refuse(slot, Activity::Loading { load_id }, why),
            }
        }
    }

    /// Speaks for the rank, which has not been asked.
    fn refuse(&self, slot: usize, during: Activity, why: String) {
        let failure = FailureKind::Configuration.because(why);
        self.leader.send(&FollowerMessage::Host(
            slot,
            HostEvent::Report(Report::Failed { during, failure }),
        ));
    }
}

impl FollowerRole for RankRole {
    type Event = Event;

    fn obey(&mut self, order: LeaderMessage) {
        match order {
            LeaderMessage::Spawn { slot, numerics, transport } => {
                if let Err(error) = self.host().spawn(slot, numerics, transport) {
                    self.refuse(slot, Activity::Opening, error.to_string());
                }
            }
            LeaderMessage::Send { slot, command } => self.accept(slot, command),
            LeaderMessage::Digests { slot, load_id, digests } => {
                self.pass(slot, |customs| drop(customs.leaders.insert(load_id, digests)));
            }
            LeaderMessage::Kill { slot } => self.host.iter().for_each(|host| host.kill(slot)),
            LeaderMessage::Probe { slot } => self.host().probe(slot),
            LeaderMessage::Stop => {
                (self.host, self.customs, self.stops) = (None, BTreeMap::new(), self.stops + 1);
                self.leader.send(&FollowerMessage::Stopped);
            }
            other => tracing::warn!("{other:?} is not for ranks"),
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Host { stops, .. } if stops != self.stops => {}
            Event::Host { slot, event, .. } => {
                if let (HostEvent::Exited(_), Some(host)) = (&event, &mut self.host) {
                    host.forget(slot);
                    self.customs.remove(&slot);
                }
                if let Err(error) = self.leader.try_send(&FollowerMessage::Host(slot, event)) {
                    self.leader
                        .send(&FollowerMessage::Host(slot, HostEvent::Garbled(error.to_string())));
                }
            }
            Event::Found { slot, load_id, copies } => {
                self.pass(slot, |customs| drop(customs.own.insert(load_id, copies)));
            }
        }
    }

    fn tick(&mut self) {
        let Some(host) = &self.host else { return };
        let seen = self.roster.own.clone().filter_map(|slot| {
            let mut sighting = host.sight(slot)?;
            // A download is no hang.
            let checking = self.checking.entry(slot).or_default();
            *checking += u64::from(self.customs.get(&slot).is_some_and(WeightCheck::is_holding));
            sighting.observation.progress.ticks += *checking;
            Some((slot, sighting))
        });
        let seen = FollowerMessage::Seen(seen.collect());
        self.leader.send(&seen);
    }
}
