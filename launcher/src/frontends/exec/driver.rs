//! Starts, stops and restarts the program, on one machine or as the leader of several.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::environment::Environment;
use super::processes::{Event, Processes};
use super::{ExecError, JobOptions, Program};
use crate::ranks::cluster::{
    Attempt, ClusterSlots, FollowerEvent, FollowerInfo, FollowerMessage, Leader, LeaderMessage,
};
use crate::ranks::supervisor::program::{Action, Group};
use crate::util::random_u64;

enum Input {
    Local(Event),
    Follower(usize, FollowerEvent),
}

struct Driver<'a> {
    group: Group,
    processes: Processes<'a>,
    members: BTreeMap<usize, FollowerInfo>,
    /// How long to wait for a lost machine to come back.
    rejoin_timeout: Duration,
    inputs: mpsc::Receiver<Input>,
}

/// Runs one process for each slot of the cluster, until all of one attempt have succeeded.
pub fn run(
    program: &Program,
    cluster: ClusterSlots,
    leader: Option<&Leader>,
) -> Result<(), ExecError> {
    let (local, inputs) = mpsc::channel();
    let followers = local.clone();
    let on_follower_event =
        move |number, event| drop(followers.send(Input::Follower(number, event)));
    let (cluster_config, group) = (
        leader.map(Leader::config),
        Group::new(cluster.slots.len(), program.max_restarts, Instant::now()),
    );
    let send_event = Arc::new(move |event| drop(local.send(Input::Local(event))));
    Driver {
        group,
        processes: Processes::new(Environment { program, cluster, cluster_config }, send_event),
        members: leader.map(|leader| leader.listen(on_follower_event)).unwrap_or_default(),
        rejoin_timeout: cluster_config
            .map(|cluster_config| cluster_config.rendezvous_timeout)
            .unwrap_or_default(),
        inputs,
    }
    .run(&program.job)
}

impl Driver<'_> {
    fn run(mut self, job: &JobOptions) -> Result<(), ExecError> {
        let random_id = format!("{:016x}", random_u64());
        let run_id = job.run_id.clone().unwrap_or(random_id);
        let mut port = 0;
        loop {
            for action in self.next_actions()? {
                match action {
                    Action::Start { restarts } => {
                        self.await_machines()?;
                        port = match job.master_port {
                            Some(chosen) => check_free(chosen)?,
                            None => free_port(port).map_err(ExecError::NoPort)?,
                        };
                        let attempt = Attempt { run_id: run_id.clone(), restarts, port };
                        self.processes.start(&attempt)?;
                        self.broadcast(&LeaderMessage::Start(attempt));
                    }
                    Action::Terminate => {
                        self.processes.terminate();
                        self.broadcast(&LeaderMessage::TerminateAll);
                    }
                    Action::Kill => {
                        self.processes.kill();
                        self.broadcast(&LeaderMessage::KillAll);
                    }
                    Action::Warn(text) => tracing::warn!("{text}"),
                    Action::End(outcome) => return outcome.map_err(ExecError::Failed),
                }
            }
        }
    }

    fn next_actions(&mut self) -> Result<Vec<Action>, ExecError> {
        let input = match self.group.deadline() {
            Some(due) => self.receive_until(due),
            None => self.inputs.recv().ok(),
        };
        let now = Instant::now();
        Ok(match input {
            None => self.group.tick(now),
            Some(
                Input::Local(Event::Exited(rank, exit))
                | Input::Follower(_, FollowerEvent::Message(FollowerMessage::Exited { rank, exit })),
            ) => self.group.exited(rank, &exit, now),
            Some(Input::Local(Event::StdoutFailed(error))) => return Err(ExecError::Stdout(error)),
            Some(Input::Follower(
                number,
                FollowerEvent::Message(FollowerMessage::CannotRun(why)),
            )) => {
                return Err(ExecError::Elsewhere(format!("{} {why}", self.members[&number].name)));
            }
            Some(Input::Follower(_, FollowerEvent::Message(_))) => Vec::new(),
            Some(Input::Follower(number, FollowerEvent::Changed(member))) => {
                let loss = member.link.as_ref().err();
                let actions = loss.map(|why| self.group.lost(member.slots.clone(), why, now));
                self.members.insert(number, member);
                actions.unwrap_or_default()
            }
        })
    }

    /// Waits for lost machines. It runs between attempts, so no process's event can be missed.
    fn await_machines(&mut self) -> Result<(), ExecError> {
        let deadline = Instant::now() + self.rejoin_timeout;
        while let Some(why) = self.members.values().find_map(|it| it.link.clone().err()) {
            let input = self.receive_until(deadline).ok_or(ExecError::MachineLost(why))?;
            if let Input::Follower(number, FollowerEvent::Changed(member)) = input {
                self.members.insert(number, member);
            }
        }
        Ok(())
    }

    fn receive_until(&self, deadline: Instant) -> Option<Input> {
        self.inputs.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
    }

    fn broadcast(&self, message: &LeaderMessage) {
        self.members.values().flat_map(|member| &member.link).for_each(|link| link.send(message));
    }
}

/// On a port that is taken, the ranks could join the store of another job.
fn check_free(port: u16) -> Result<u16, ExecError> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    listener.map(|_| port).map_err(|error| ExecError::PortTaken(port, error))
}

/// Finds a free port other than `last`, to which a stray process may still be connecting.
fn free_port(last: u16) -> io::Result<u16> {
    let bind = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let first = bind()?;
    let listener = if first.local_addr()?.port() == last { bind()? } else { first };
    Ok(listener.local_addr()?.port())
}
