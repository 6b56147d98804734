//! The supervisor of `exec`'s processes. They cannot be told to rejoin, so one failure restarts
//! them all. Like the supervisor of ranks, it is pure: exits and the time go in, and actions come
//! out.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::RestartBudget;
use crate::util::process::Exit;

/// From SIGTERM to SIGKILL.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
/// A process on a card that has left the bus may never die.
const KILL_WAIT: Duration = Duration::from_secs(30);
/// A failure after this long starts the back-off afresh.
const STABLE_AFTER: Duration = Duration::from_secs(60);
/// The exit code of every command that has lost a device.
const MACHINE_LOST: i32 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Start every rank.
    Start {
        restarts: u32,
    },
    /// Send SIGTERM to the ranks that are left.
    Terminate,
    Kill,
    Warn(String),
    /// Always the last action.
    End(Result<(), Failure>),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct Failure {
    pub cause: String,
    /// The exit code of the rank that failed first in the last attempt, as a shell reports it.
    pub code: i32,
}

#[derive(Debug)]
enum State {
    Waiting { until: Instant },
    Running { since: Instant },
    Stopping { until: Instant, killed: bool, failure: Failure, restart: bool },
    Ended,
}

#[derive(Debug)]
pub struct Group {
    world_size: usize,
    state: State,
    running: BTreeSet<usize>,
    budget: RestartBudget,
    restarts: u32,
    /// Since the last attempt that was stable: the first cause, and how many attempts failed.
    streak: Option<(String, u32)>,
}

impl Group {
    pub fn new(world_size: usize, max_restarts: u32, now: Instant) -> Self {
        Self {
            world_size,
            state: State::Waiting { until: now },
            running: BTreeSet::new(),
            budget: RestartBudget::new(max_restarts),
            restarts: 0,
            streak: None,
        }
    }

    /// When [`Self::tick`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Waiting { until } | State::Stopping { until, .. } => Some(until),
            State::Running { .. } | State::Ended => None,
        }
    }

    pub fn tick(&mut self, now: Instant) -> Vec<Action> {
        match &mut self.state {
            State::Waiting { until } if *until <= now => {
                (self.state, self.running) =
                    (State::Running { since: now }, (0..self.world_size).collect());
                vec![Action::Start { restarts: self.restarts }]
            }
            State::Stopping { until, killed: killed @ false, .. } if *until <= now => {
                (*until, *killed) = (now + KILL_WAIT, true);
                vec![Action::Kill]
            }
            State::Stopping { until, failure, .. } if *until <= now => {
                let rank = self.running.first().copied().unwrap_or_default();
                let cause =
                    format!("{failure}; rank {rank} has not exited {KILL_WAIT:?} after SIGKILL");
                let code = failure.code;
                vec![self.end(Err(Failure { cause, code }))]
            }
            _ => Vec::new(),
        }
    }

    pub fn exited(&mut self, rank: usize, exit: &Exit, now: Instant) -> Vec<Action> {
        self.running.remove(&rank);
        // Only an attempt's first failure is a cause. The others follow from it.
        let actions = match self.state {
            State::Running { since } if !exit.status.success() => {
                let mut cause = format!("rank {rank} {exit}");
                if exit.was_killed_externally() {
                    // A program that always fails after an hour must not earn its own restarts.
                    self.budget.mark_healthy(since);
                } else {
                    cause += &exit.last_output();
                }
                self.fail(cause, exit.code(), since, now)
            }
            _ => Vec::new(),
        };
        self.settle(actions, now)
    }

    /// Handles the loss of these ranks' machine. Their exits will not be reported.
    pub fn lost(&mut self, ranks: Range<usize>, cause: &str, now: Instant) -> Vec<Action> {
        if self.running.extract_if(ranks, |_| true).count() == 0 {
            return Vec::new();
        }
        let actions = match self.state {
            State::Running { since } => {
                self.budget.mark_healthy(since);
                self.fail(cause.into(), MACHINE_LOST, since, now)
            }
            _ => Vec::new(),
        };
        self.settle(actions, now)
    }

    /// Adds what follows once the attempt's last process has gone.
    fn settle(&mut self, mut actions: Vec<Action>, now: Instant) -> Vec<Action> {
        match &self.state {
            _ if !self.running.is_empty() => {}
            State::Running { .. } => actions.push(self.end(Ok(()))),
            State::Stopping { restart: true, .. } => {
                let failures = self.streak.as_ref().map_or(0, |(_, failures)| *failures);
                self.restarts += 1;
                self.state = State::Waiting { until: now + RestartBudget::back_off(failures) };
            }
            State::Stopping { failure, .. } => actions.push(self.end(Err(failure.clone()))),
            State::Waiting { .. } | State::Ended => {}
        }
        actions
    }

    fn fail(&mut self, mut cause: String, code: i32, since: Instant, now: Instant) -> Vec<Action> {
        let streak = self.streak.take().filter(|_| now - since < STABLE_AFTER);
        let (first, failures) = streak.unwrap_or_else(|| (cause.clone(), 0));
        self.streak = Some((first.clone(), failures + 1));

        let (attempt, limit) = (self.budget.spend(now), self.budget.limit());
        let mut actions = Vec::new();
        if let Some(attempt) = attempt {
            let text = format!("{cause}; starting every rank again, restart {attempt} of {limit}");
            actions.push(Action::Warn(text));
        } else if limit > 0 {
            let history = if first == cause { first } else { format!("{first}; later, {cause}") };
            cause = format!("{history}; no restart is left (--max-restarts is {limit})");
        }
        actions.push(Action::Terminate);
        let (failure, restart) = (Failure { cause, code }, attempt.is_some());
        self.state = State::Stopping { until: now + GRACE_PERIOD, killed: false, failure, restart };
        actions
    }

    fn end(&mut self, outcome: Result<(), Failure>) -> Action {
        self.state = State::Ended;
        Action::End(outcome)
    }
}

#[cfg(test)]
mod tests;
