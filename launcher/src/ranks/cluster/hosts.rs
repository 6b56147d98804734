//! The rank processes of every machine, by slot, as the engine sees them.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use crynux_protocol::message::Command;

use super::{
    FollowerEvent, FollowerInfo, FollowerMessage, Leader, LeaderMessage, Sender, leader,
    weight_files,
};
use crate::devices::{Machine, ring_order_matters};
use crate::ranks::host::{Host, HostEvent, Observation, RankEnvironment, RankSnapshot};

/// A little longer than a follower waits for its own ranks.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Hosts {
    local: Host,
    /// The followers as the engine last heard of them, so that no message for a lost machine
    /// reaches its replacement.
    members: BTreeMap<usize, FollowerInfo>,
    /// The latest snapshot of each remote rank.
    snapshots: BTreeMap<usize, RankSnapshot>,
    /// Gets one message from each follower that has stopped its ranks.
    stopped: mpsc::Receiver<usize>,
    notify: Arc<dyn Fn(usize, HostEvent) + Send + Sync>,
}

impl Hosts {
    /// Every event that `notify_follower` gets must be passed to [`Self::on_follower_event`].
    pub fn new(
        machine: Machine,
        leader: Option<&Leader>,
        program: PathBuf,
        on_event: impl Fn(usize, HostEvent) + Clone + Send + Sync + 'static,
        notify_follower: impl Fn(usize, FollowerEvent) + Send + 'static,
    ) -> Self {
        let (stops, stopped) = mpsc::channel();
        let listener = move |number, event| match event {
            FollowerEvent::Message(FollowerMessage::Stopped) => drop(stops.send(number)),
            event => notify_follower(number, event),
        };
        let members = leader.map(|leader| leader.listen(listener)).unwrap_or_default();
        for member in members.values().filter(|member| member.link.is_err()) {
            events_of(member).for_each(|(slot, event)| on_event(slot, event));
        }
        let local = Host::new(machine, program, on_event.clone())
            .networked(leader.is_some_and(|leader| leader.cluster_slots().is_networked));
        let (snapshots, notify) = (BTreeMap::new(), Arc::new(on_event));
        Self { local, members, snapshots, stopped, notify }
    }

    /// Translates a follower's event into events of its slots.
    pub fn on_follower_event(
        &mut self,
        number: usize,
        event: FollowerEvent,
    ) -> Vec<(usize, HostEvent)> {
        let slots = self.members[&number].slots.clone();
        match event {
            FollowerEvent::Message(FollowerMessage::Host(slot, event)) if slots.contains(&slot) => {
                vec![(slot, event)]
            }
            FollowerEvent::Message(FollowerMessage::Snapshots(snapshots)) => {
                self.snapshots
                    .extend(snapshots.into_iter().filter(|(slot, _)| slots.contains(slot)));
                Vec::new()
            }
            FollowerEvent::Message(_) => Vec::new(),
            FollowerEvent::Changed(member) => {
                self.snapshots.retain(|slot, _| !slots.contains(slot));
                let events = events_of(&member).collect();
                self.members.insert(number, member);
                events
            }
        }
    }

    /// The follower that has the slot, or `None` for this machine.
    pub fn machine_of(&self, slot: usize) -> Option<&FollowerInfo> {
        self.members.values().find(|member| member.slots.contains(&slot))
    }

    /// Sends the message if the slot is a follower's, and returns whether it is.
    fn forward(&self, slot: usize, message: &LeaderMessage) -> bool {
        let link = self.machine_of(slot).map(|member| &member.link);
        if let Some(Ok(Err(error))) = link.map(|link| link.as_ref().map(|it| it.try_send(message)))
        {
            (self.notify)(slot, HostEvent::ProtocolError(error.to_string()));
        }
        link.is_some()
    }

    /// Those of the environment's neighbours that are on other machines are left out.
    pub fn spawn(&mut self, slot: usize, mut environment: RankEnvironment) -> io::Result<()> {
        let machine = |slot| self.machine_of(slot).map(|member| &member.slots);
        environment.neighbours.retain(|&other| machine(other) == machine(slot));
        match self.forward(slot, &LeaderMessage::Spawn { slot, environment: environment.clone() }) {
            true => Ok(()),
            false => self.local.spawn(slot, &environment),
        }
    }

    pub fn send(&self, slot: usize, mut command: Command) {
        let Some(member) = self.machine_of(slot) else { return self.local.send(slot, &command) };
        if let Command::Load(shard) = &command
            && ring_order_matters(shard.plan.numerics, shard.plan.mode, shard.plan.world_size())
        {
            leader::require_same_cards();
        }
        let load = weight_files::listed_files(&mut command);
        self.forward(slot, &LeaderMessage::Send { slot, command });
        if let (Some((load_id, files)), Ok(link)) = (load, member.link.clone()) {
            std::thread::spawn(move || {
                link.send(&LeaderMessage::Digests {
                    slot,
                    load_id,
                    digests: weight_files::digests(&files),
                });
            });
        }
    }

    pub fn kill(&self, slot: usize) {
        if !self.forward(slot, &LeaderMessage::Kill { slot }) {
            self.local.kill(slot);
        }
    }

    pub fn probe(&self, slot: usize) {
        if !self.forward(slot, &LeaderMessage::Probe { slot }) {
            self.local.probe(slot);
        }
    }

    /// Drops the record of a process whose exit has been reported.
    pub fn forget(&mut self, slot: usize) {
        self.snapshots.remove(&slot);
        self.local.forget(slot);
    }

    pub fn observe(&self) -> Vec<(usize, Observation)> {
        let remote =
            self.snapshots.iter().map(|(&slot, snapshot)| (slot, snapshot.observation.clone()));
        self.local.observe().into_iter().chain(remote).collect()
    }

    pub fn snapshot(&self, slot: usize) -> Option<RankSnapshot> {
        self.snapshots.get(&slot).cloned().or_else(|| self.local.snapshot(slot))
    }

    /// Kills every rank and waits, for a while, until they are gone.
    pub fn stop(&mut self) {
        let links: Vec<&Sender> = self.members.values().flat_map(|member| &member.link).collect();
        links.iter().for_each(|link| link.send(&LeaderMessage::Stop));
        self.local.stop();
        let deadline = Instant::now() + STOP_TIMEOUT;
        for _ in links {
            let _ = self.stopped.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
        self.snapshots.clear();
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.stop();
    }
}

fn events_of(member: &FollowerInfo) -> impl Iterator<Item = (usize, HostEvent)> {
    let event = |device| match &member.link {
        Ok(_) => HostEvent::MachineReturned { device, machine: member.name.clone() },
        Err(why) => HostEvent::MachineLost(why.clone()),
    };
    member.slots.clone().zip(member.devices.iter().cloned().map(event))
}
