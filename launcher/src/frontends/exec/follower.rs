//! A program's processes on any machine but the first.

use super::Program;
use super::environment::Environment;
use super::processes::{Event, Processes};
use crate::ranks::cluster::{
    ClusterSlots, FollowerMessage, FollowerRole, LeaderMessage, Place, RoleSender, Sender,
};

pub struct ProgramRole<'a> {
    processes: Processes<'a>,
    leader: Sender,
}

impl<'a> ProgramRole<'a> {
    pub fn new(
        program: &'a Program,
        place: &'a Place,
        roster: ClusterSlots,
        leader: Sender,
        post: RoleSender<Event>,
    ) -> Self {
        let environment = Environment { program, roster, place: Some(place) };
        Self { processes: Processes::new(environment, post), leader }
    }
}

impl FollowerRole for ProgramRole<'_> {
    type Event = Event;

    fn obey(&mut self, order: LeaderMessage) {
        match order {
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
