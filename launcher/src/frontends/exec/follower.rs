//! A program's processes on any machine but the first.

use super::Program;
use super::environment::Environment;
use super::processes::{Event, Processes};
use crate::ranks::cluster::{Duty, News, Order, Place, Post, Roster, Sender};

pub struct ProgramDuty<'a> {
    processes: Processes<'a>,
    leader: Sender,
}

impl<'a> ProgramDuty<'a> {
    pub fn new(
        program: &'a Program,
        place: &'a Place,
        roster: Roster,
        leader: Sender,
        post: Post<Event>,
    ) -> Self {
        let environment = Environment { program, roster, place: Some(place) };
        Self { processes: Processes::new(environment, post), leader }
    }
}

impl Duty for ProgramDuty<'_> {
    type Event = Event;

    fn obey(&mut self, order: Order) {
        match order {
            Order::Start(attempt) => {
                if let Err(error) = self.processes.start(&attempt) {
                    self.leader.send(&News::CannotRun(error.to_string()));
                }
            }
            Order::TerminateAll => self.processes.terminate(),
            Order::KillAll => self.processes.kill(),
            Order::Signal(signal) => crate::util::process::end_on(signal),
            other => tracing::warn!("{other:?} is not for a program"),
        }
    }

    fn handle(&mut self, event: Event) {
        self.leader.send(&match event {
            Event::Exited(rank, exit) => News::Exited { rank, exit },
            Event::StdoutFailed(error) => {
                News::CannotRun(format!("cannot write to stdout: {error}"))
            }
        });
    }
}
