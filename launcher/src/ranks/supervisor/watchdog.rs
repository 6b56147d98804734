//! Finds hangs by progress, and names the rank that the others are waiting for.

use std::time::Duration;

use crynux_protocol::plan::Mode;
use crynux_protocol::progress::HEARTBEAT;

use super::faults::Suspicion;
use super::rank::{Process, Rank, Seat, Shard};
use super::{Phase, Supervisor};
use crate::ranks::host::Observation;

/// Starting reads gigabytes of libraries, perhaps from a cold disk.
const START_TIMEOUTS: u32 = 4;
/// For joining, for a block of weights and for a measurement.
const SLOW_TIMEOUTS: u32 = 2;
/// A prefill gets one more step timeout for every so many tokens.
const PREFILL_TOKENS: usize = 1024;
const LONGEST_LEAVE: Duration = Duration::from_secs(10);
/// For a killed process to exit, and for NVML to answer.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(30);
/// After a longer gap between ticks it is the launcher that was not running.
const LONGEST_TICK: Duration = Duration::from_secs(2);

impl Supervisor {
    pub(super) fn watch(&mut self, seen: Vec<(usize, Observation)>) {
        if self.now - std::mem::replace(&mut self.last_tick, self.now) > LONGEST_TICK {
            self.ranks.iter_mut().for_each(|rank| rank.restart_clocks(self.now));
        }
        for (slot, seen) in seen {
            self.ranks[slot].observe(seen, self.now);
        }
        for slot in 0..self.ranks.len() {
            if self.phase != Phase::Halted {
                self.watch_rank(slot);
            }
        }
        self.watch_group();
    }

    /// The waits in which a rank depends on no other.
    fn watch_rank(&mut self, slot: usize) {
        let (rank, step) = (&self.ranks[slot], self.limits.step_timeout);
        let limit = match (rank.process, rank.seat, rank.shard) {
            (Process::Dying | Process::Probing, ..) => KERNEL_TIMEOUT,
            (Process::Starting, ..) if rank.seen.stopped => step,
            (Process::Starting, ..) => START_TIMEOUTS * step,
            (_, _, Shard::Loading { .. }) => SLOW_TIMEOUTS * step,
            (_, Seat::Leaving, _) => step.min(LONGEST_LEAVE),
            _ => return,
        };
        if self.now - rank.last_progress < limit {
            return;
        }
        match rank.process {
            Process::Dying => self.lose(slot, &format!("has not exited {limit:?} after SIGKILL")),
            Process::Probing => self.lose(slot, &format!("got no answer from NVML in {limit:?}")),
            _ => {
                let (state, suspicion) = self.state_of(rank);
                let mut what =
                    format!("{state} and made no progress for {limit:?} {}", self.activity(slot));
                if rank.process == Process::Starting && suspicion == Suspicion::Itself {
                    what += " (a larger --step-timeout gives it longer)";
                }
                // A rank that cannot leave is a victim, unless nothing else explains the incident.
                let is_victim = rank.seat == Seat::Leaving && !self.is_unexplained();
                let suspicion = if is_victim { Suspicion::Outside } else { suspicion };
                self.replace(slot, &what, suspicion);
            }
        }
    }

    /// The waits in which one stuck rank stops them all.
    fn watch_group(&mut self) {
        let prompt_tokens = self.steps.iter().map(|step| step.prompt_tokens).max();
        let timeouts = match (self.phase, prompt_tokens) {
            (Phase::Inviting | Phase::Joining, _) => SLOW_TIMEOUTS,
            (Phase::Serving, _) if self.is_measuring() => SLOW_TIMEOUTS,
            (Phase::Serving, Some(tokens)) => 1 + (tokens / PREFILL_TOKENS) as u32,
            _ => return,
        };
        let (limit, members) = (timeouts * self.limits.step_timeout, self.members());
        if members.iter().any(|&slot| self.now - self.ranks[slot].last_progress < limit) {
            return;
        }
        let frozen: Vec<_> =
            members.iter().copied().filter(|&slot| self.is_frozen(&self.ranks[slot])).collect();
        if frozen.is_empty()
            && self.phase == Phase::Joining
            && !self.links_proven
            && members.len() > 1
        {
            return self
                .on_broken_links(&format!("the ranks did not pass their link check in {limit:?}"));
        }
        let culprits =
            if frozen.is_empty() { self.laggard(&members).into_iter().collect() } else { frozen };
        let verdicts: Vec<_> =
            culprits.into_iter().map(|slot| (slot, self.verdict(slot, &members, limit))).collect();
        if verdicts.is_empty() {
            self.rejoin_unexplained(format!(
                "every rank waited on its device or its peers for {limit:?}"
            ));
        }
        for (slot, (what, suspicion)) in verdicts {
            if self.phase != Phase::Halted {
                self.replace(slot, &what, suspicion);
            }
        }
    }

    /// The running rank that is furthest behind, if one stands out. If none does, the group is
    /// told to leave, and the stuck rank is the one that cannot.
    fn laggard(&self, members: &[usize]) -> Option<usize> {
        let oldest = self.steps.front().map(|step| step.number);
        let has_work = |&&slot: &&usize| match self.phase {
            Phase::Joining => self.ranks[slot].seat == Seat::Joining,
            Phase::Serving if oldest.is_some() => Some(self.ranks[slot].next_step) == oldest,
            Phase::Serving => self.measuring.contains(&(slot, None)),
            _ => slot == members[0],
        };
        let busy: Vec<usize> = members.iter().filter(has_work).copied().collect();
        if let [only] = busy[..] {
            return Some(only);
        }
        // The record of a rank that has not begun to join is still the last generation's.
        if self.phase == Phase::Joining {
            return None;
        }
        let progress = |slot: usize| &self.ranks[slot].seen.progress;
        let behind = busy.iter().copied().min_by_key(|&slot| progress(slot).entered());
        let is_behind_another = |&slot: &usize| {
            members.iter().any(|&peer| progress(peer).entered() > progress(slot).entered())
        };
        // Only tensor-parallel ranks all go through the same collectives.
        let behind = behind.filter(|_| self.is_tensor_parallel()).filter(is_behind_another);
        behind.or_else(|| busy.iter().copied().find(|&slot| !progress(slot).is_in_collective()))
    }

    fn verdict(&self, slot: usize, members: &[usize], limit: Duration) -> (String, Suspicion) {
        let (state, suspicion) = self.state_of(&self.ranks[slot]);
        let own = &self.ranks[slot].seen.progress;
        let awaited = members.iter().filter(|&&peer| peer != slot).find_map(|&peer| {
            let theirs = &self.ranks[peer].seen.progress;
            let last = theirs.collectives.last().filter(|_| theirs.is_in_collective())?;
            let missed = theirs.collectives.iter().find(|next| next.number == own.entered() + 1);
            Some(match missed.filter(|_| self.is_tensor_parallel()) {
                Some(missed) => format!("never reached {missed}, where rank {peer} waits"),
                None => format!("keeps rank {peer} waiting in {last}"),
            })
        });
        let place = match own.collectives.last() {
            Some(last) if own.is_in_collective() => format!("it last entered {last}"),
            Some(last) => format!("it last finished {last}"),
            None => "it has entered no collective".to_owned(),
        };
        let awaited = awaited.unwrap_or_else(|| "does not answer".to_owned());
        let silence = format!("no progress for {limit:?} {}", self.activity(slot));
        (format!("{state} and {awaited} ({place}; {silence})"), suspicion)
    }

    fn state_of(&self, rank: &Rank) -> (&'static str, Suspicion) {
        if rank.seen.stopped {
            ("is stopped by a signal", Suspicion::Outside)
        } else if self.is_frozen(rank) {
            ("is frozen", Suspicion::Outside)
        } else {
            ("is stuck", Suspicion::Itself)
        }
    }

    /// Whether the whole process stands still, and not just its compute thread.
    fn is_frozen(&self, rank: &Rank) -> bool {
        let silence = (self.limits.step_timeout / 2).max(3 * HEARTBEAT);
        rank.seen.stopped
            || (rank.process == Process::Up && self.now - rank.last_heartbeat > silence)
    }

    fn is_tensor_parallel(&self) -> bool {
        self.deployment.as_ref().is_some_and(|model| model.plan.mode == Mode::TensorParallel)
    }
}
