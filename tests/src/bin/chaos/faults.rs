//! One round: a fault of some kind at some moment, and the checks after it.
//!
//! A victim is frozen first. The group cannot pass a moment without it, so the moment can then be
//! confirmed at leisure; if it was missed, the victim is let go and the round tries again.

use std::thread;
use std::time::Duration;

use crynux_launch::ranks::supervisor::Phase;
use crynux_tests::{Process, Random};
use libc::{SIGCONT, SIGKILL};

use crate::batch::{Batch, NEW_TOKENS};
use crate::counts::FaultCounts;
use crate::harness::Harness;

/// For what a victim sent before it froze to arrive.
const IN_TRANSIT: Duration = Duration::from_millis(30);
const ATTEMPTS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Moment {
    Spawn,
    Load,
    Prefill,
    Decode,
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Kill,
    Stop,
    /// One rank is killed, and another is killed or stopped with it.
    TwoAtOnce,
    /// A kill, and a survivor's before the tasks have caught up.
    KillInRecovery,
}

impl Moment {
    pub const ALL: [Self; 5] = [Self::Spawn, Self::Load, Self::Prefill, Self::Decode, Self::Idle];
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Kill, Self::Stop, Self::TwoAtOnce, Self::KillInRecovery];
}

pub fn inject(harness: &mut Harness, moment: Moment, kind: Kind, counts: &mut FaultCounts) {
    let before = harness.group.ranks();
    let [first, second] = harness.pick_victims();
    let (heads, random) = (harness.random.below(2) == 0, harness.random.fork());
    let mut round = Round { harness, counts, random, struck: Vec::new() };
    let caught = (0..ATTEMPTS).find_map(|_| round.catch(first, moment));
    let (victim, batch) = caught.unwrap_or_else(|| panic!("no rank was caught at {moment:?}"));

    if kind == Kind::Stop {
        round.stop(victim);
    } else {
        round.kill(victim);
    }
    match kind {
        Kind::TwoAtOnce if heads => round.kill(before[second]),
        Kind::TwoAtOnce => round.stop(before[second]),
        _ => {}
    }
    let batch = batch.unwrap_or_else(|| {
        // An idle group must notice a dead rank unprompted. A stopped one takes a task to find.
        if kind != Kind::Stop {
            round.await_end(victim);
        }
        round.harness.submit()
    });
    if kind == Kind::KillInRecovery {
        round.kill_in_recovery(first, before[second], heads);
    }
    round.harness.check(batch);

    let Round { struck, .. } = round;
    for (before, after) in before.into_iter().zip(harness.group.ranks()) {
        assert!(!struck.contains(&after), "{after:?} was not replaced");
        if !struck.contains(&before) {
            assert_eq!(before, after, "a survivor was replaced, after {kind:?} at {moment:?}");
            counts.survivors += 1;
        }
    }
    harness.check_leaks();
    *counts.rounds.entry((moment, kind)).or_default() += 1;
}

struct Round<'a> {
    harness: &'a mut Harness,
    counts: &'a mut FaultCounts,
    random: Random,
    struck: Vec<Process>,
}

impl Round<'_> {
    /// Returns the rank frozen at `moment`, with the tasks that are in flight.
    fn catch(&mut self, rank: usize, moment: Moment) -> Option<(Process, Option<Batch>)> {
        let mut victim = self.harness.group.ranks()[rank];
        match moment {
            Moment::Idle => {
                victim.freeze();
                return Some((victim, None));
            }
            Moment::Spawn => {
                self.kill(victim);
                victim = self.successor(rank);
            }
            Moment::Load => self.harness.swap_models(),
            Moment::Prefill | Moment::Decode => {}
        }
        let (harness, batch) = (&*self.harness, self.harness.submit());
        match moment {
            // Either before it has connected to the launcher, or as it does.
            Moment::Spawn if self.random.below(2) == 0 => {
                harness.wait_until("the rank's threads", || victim.footprint().threads != 1);
            }
            Moment::Spawn | Moment::Idle => {}
            Moment::Load => harness.wait_until("the load", || {
                harness.group.status().phase == Phase::Loading || batch.has_tokens()
            }),
            Moment::Prefill => thread::sleep(harness.prefill_time.mul_f32(self.random.fraction())),
            Moment::Decode => {
                let steps = 1 + self.random.below(NEW_TOKENS - 4);
                harness.wait_until("some tokens", || {
                    batch.least_steps() >= steps || batch.has_ended()
                });
            }
        }
        victim.freeze();
        thread::sleep(IN_TRANSIT);

        let status = harness.group.status();
        let is_caught = match moment {
            Moment::Spawn => status.phase == Phase::WaitingForRanks,
            Moment::Load => status.phase == Phase::Loading && status.ranks[rank].weight_bytes == 0,
            Moment::Prefill => status.phase == Phase::Serving && !batch.has_tokens(),
            // A few steps short of the end, so that the last cannot be on its way.
            Moment::Decode | Moment::Idle => batch.least_steps() < NEW_TOKENS - 2,
        };
        if is_caught {
            return Some((victim, Some(batch)));
        }
        victim.signal(SIGCONT);
        self.harness.check(batch);
        None
    }

    /// Kills `survivor` while the successor of `rank` starts, or else once it has.
    fn kill_in_recovery(&mut self, rank: usize, survivor: Process, early: bool) {
        let (successor, group) = (self.successor(rank), &self.harness.group);
        if !early {
            self.harness
                .wait_until("the group to form", || group.status().phase != Phase::WaitingForRanks);
        }
        successor.freeze();
        self.kill(survivor);
        // Were the tasks over by now, the checks would otherwise race this recovery.
        self.await_end(survivor);
        successor.signal(SIGCONT);
        let group = &self.harness.group;
        self.harness.wait_until("the recovery", || group.status().phase == Phase::Serving);
    }

    fn await_end(&self, victim: Process) {
        self.harness.wait_until("a killed rank's end", || {
            self.harness.group.status().ranks.iter().all(|rank| rank.pid != Some(victim.0))
        });
    }

    fn successor(&self, rank: usize) -> Process {
        let mut successor = None;
        self.harness.wait_until("a new process", || {
            let process = self.harness.group.status().ranks[rank].pid.map(Process);
            successor = process.filter(|process| !self.struck.contains(process));
            successor.is_some()
        });
        successor.expect("the wait has ended")
    }

    fn kill(&mut self, victim: Process) {
        victim.signal(SIGKILL);
        self.struck.push(victim);
        self.counts.kills += 1;
    }

    fn stop(&mut self, victim: Process) {
        victim.freeze();
        self.struck.push(victim);
        self.counts.stops += 1;
    }
}
