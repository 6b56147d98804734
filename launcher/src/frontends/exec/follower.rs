//! Runs the program's processes on a follower machine, as the leader directs.

use super::Program;
use super::environment::Environment;
use super::processes::{Event, Processes};
use crate::ranks::cluster::{
    ClusterConfig, ClusterSlots, FollowerMessage, FollowerRole, LeaderMessage, RoleSender, Sender,
};

pub struct ProgramRole<'a> {
    processes: Processes<'a>,
    leader: Sender,
}

impl<'a> ProgramRole<'a> {
    pub fn new(
        program: &'a Program,
        cluster_config: &'a ClusterConfig,
        cluster: ClusterSlots,
        leader: Sender,
        send_event: RoleSender<Event>,
    ) -> Self {
        let environment = Environment { program, cluster, cluster_config: Some(cluster_config) };
        Self { processes: Processes::new(environment, send_event), leader }
    }
}

impl FollowerRole for ProgramRole<'_> {
    type Event = Event;

    fn on_leader_message(&mut self, message: LeaderMessage) {
        match message {
            LeaderMessage::Start(attempt) => {
                if let Err(error) = self.processes.start(&attempt) {
                    self.leader.send(&FollowerMessage::CannotRun(error.to_string()));
                }
            }
            LeaderMessage::TerminateAll => self.processes.terminate(),
            LeaderMessage::KillAll => self.processes.kill(),
            LeaderMessage::Signal(signal) => crate::util::process::end_on(signal),
            other => tracing::warn!("{other:?} is not for a program"),
        }
    }

    fn handle(&mut self, event: Event) {
        self.leader.send(&match event {
            Event::Exited(rank, exit) => FollowerMessage::Exited { rank, exit },
            Event::StdoutFailed(error) => {
                FollowerMessage::CannotRun(format!("cannot write to stdout: {error}"))
            }
        });
    }
}
