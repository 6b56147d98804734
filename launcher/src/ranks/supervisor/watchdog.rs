//! Detects hangs by lack of progress, and names the rank that the others are waiting for.

use std::time::Duration;

use crynux_protocol::plan::Mode;
use crynux_protocol::progress::HEARTBEAT;

use super::faults::FaultOrigin;
use super::rank::{Membership, Process, Rank, Shard};
use super::{Phase, Supervisor};
use crate::ranks::host::Observation;

/// Step timeouts allowed for starting, which reads gigabytes of libraries, perhaps from a cold
/// disk.
const START_TIMEOUTS: u32 = 4;
/// Step timeouts allowed for joining, for a block of weights and for a measurement.
const SLOW_OPERATION_TIMEOUTS: u32 = 2;
/// A prefill gets one more step timeout for each this many tokens.
const PREFILL_TOKENS_PER_TIMEOUT: usize = 1024;
const MAX_LEAVE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a killed process may take to exit, and NVML to answer.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(30);
/// A longer gap between ticks means that the launcher itself was suspended.
const MAX_TICK_GAP: Duration = Duration::from_secs(2);

impl Supervisor {
    pub(super) fn watch(&mut self, observed: Vec<(usize, Observation)>) {
        if self.now - std::mem::replace(&mut self.last_tick, self.now) > MAX_TICK_GAP {
            self.ranks.iter_mut().for_each(|rank| rank.reset_timers(self.now));
        }
        for (slot, observed) in observed {
            self.ranks[slot].observe(observed, self.now);
        }
        for slot in 0..self.ranks.len() {
            if self.phase != Phase::Halted {
                self.watch_rank(slot);
            }
        }
        self.watch_group();
    }

    /// Checks the timeouts of operations in which a rank depends on no other.
    fn watch_rank(&mut self, slot: usize) {
        let (rank, step) = (&self.ranks[slot], self.limits.step_timeout);
        let limit = match (rank.process, rank.membership, rank.shard) {
            (Process::Dying | Process::Probing, ..) => KERNEL_TIMEOUT,
            (Process::Starting, ..) if rank.observed.stopped => step,
            (Process::Starting, ..) => START_TIMEOUTS * step,
            (_, _, Shard::Loading { .. }) => SLOW_OPERATION_TIMEOUTS * step,
            (_, Membership::Leaving, _) => step.min(MAX_LEAVE_TIMEOUT),
            _ => return,
        };
        if self.now - rank.last_progress < limit {
            return;
        }
        match rank.process {
            Process::Dying => {
                self.mark_lost(slot, &format!("has not exited {limit:?} after SIGKILL"))
            }
            Process::Probing => {
                self.mark_lost(slot, &format!("got no answer from NVML in {limit:?}"))
            }
            _ => {
                let (state, origin) = self.state_of(rank);
                let mut what =
                    format!("{state} and made no progress for {limit:?} {}", self.activity(slot));
                if rank.process == Process::Starting && origin == FaultOrigin::Internal {
                    what += " (a larger --step-timeout gives it longer)";
                }
                // A rank that cannot leave is a victim, unless nothing else explains the incident.
                let is_victim = rank.membership == Membership::Leaving && !self.is_unexplained();
                let origin = if is_victim { FaultOrigin::External } else { origin };
                self.replace(slot, &what, origin);
            }
        }
    }

    /// Checks the timeouts of operations in which one stuck rank blocks them all.
    fn watch_group(&mut self) {
        let prefill_cost = self.steps.iter().map(|step| step.prefill_cost).max();
        let timeouts = match (self.phase, prefill_cost) {
            (Phase::CreatingId | Phase::Joining, _) => SLOW_OPERATION_TIMEOUTS,
            (Phase::Serving, _) if self.is_measuring() => SLOW_OPERATION_TIMEOUTS,
            (Phase::Serving, Some(tokens)) => 1 + (tokens / PREFILL_TOKENS_PER_TIMEOUT) as u32,
            _ => return,
        };
        let (limit, members) = (timeouts * self.limits.step_timeout, self.members());
        if members.iter().any(|&slot| self.now - self.ranks[slot].last_progress < limit) {
            return;
        }
        let frozen: Vec<_> =
            members.iter().copied().filter(|&slot| self.is_frozen(&self.ranks[slot])).collect();
        if frozen.is_empty() && self.is_checking_links() {
            return self
                .on_broken_links(&format!("the ranks did not pass their link check in {limit:?}"));
        }
        let stuck_slots = if frozen.is_empty() {
            self.find_straggler(&members).into_iter().collect()
        } else {
            frozen
        };
        let diagnoses: Vec<_> = stuck_slots
            .into_iter()
            .map(|slot| (slot, self.diagnose(slot, &members, limit)))
            .collect();
        if diagnoses.is_empty() {
            self.rejoin_unexplained(format!(
                "every rank waited on its device or its peers for {limit:?}"
            ));
        }
        for (slot, (what, origin)) in diagnoses {
            if self.phase != Phase::Halted {
                self.replace(slot, &what, origin);
            }
        }
    }

    /// The running rank that is furthest behind, if one stands out. If none does, the group is
    /// told to leave, and the stuck rank is the one that cannot.
    fn find_straggler(&self, members: &[usize]) -> Option<usize> {
        let oldest = self.steps.front().map(|step| step.number);
        let has_work = |&&slot: &&usize| match self.phase {
            Phase::Joining => self.ranks[slot].membership == Membership::Joining,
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
        let progress = |slot: usize| &self.ranks[slot].observed.progress;
        let behind = busy.iter().copied().min_by_key(|&slot| progress(slot).entered());
        let is_behind_another = |&slot: &usize| {
            members.iter().any(|&peer| progress(peer).entered() > progress(slot).entered())
        };
        // Only tensor-parallel ranks all go through the same collectives.
        let behind = behind.filter(|_| self.is_tensor_parallel()).filter(is_behind_another);
        behind.or_else(|| busy.iter().copied().find(|&slot| !progress(slot).is_in_collective()))
    }

    fn diagnose(&self, slot: usize, members: &[usize], limit: Duration) -> (String, FaultOrigin) {
        let (state, origin) = self.state_of(&self.ranks[slot]);
        let own = &self.ranks[slot].observed.progress;
        let awaited = members.iter().filter(|&&peer| peer != slot).find_map(|&peer| {
            let theirs = &self.ranks[peer].observed.progress;
            let last = theirs.collectives.last().filter(|_| theirs.is_in_collective())?;
            let missed = theirs.collectives.iter().find(|next| next.number == own.entered() + 1);
            Some(match missed.filter(|_| self.is_tensor_parallel()) {
                Some(missed) => format!("never reached {missed}, where rank {peer} waits"),
                None => format!("keeps rank {peer} waiting in {last}"),
            })
        });
        let position = match own.collectives.last() {
            Some(last) if own.is_in_collective() => format!("it last entered {last}"),
            Some(last) => format!("it last finished {last}"),
            None => "it has entered no collective".to_owned(),
        };
        let awaited = awaited.unwrap_or_else(|| "does not answer".to_owned());
        let stall = format!("no progress for {limit:?} {}", self.activity(slot));
        (format!("{state} and {awaited} ({position}; {stall})"), origin)
    }

    fn state_of(&self, rank: &Rank) -> (&'static str, FaultOrigin) {
        if rank.observed.stopped {
            ("is stopped by a signal", FaultOrigin::External)
        } else if self.is_frozen(rank) {
            ("is frozen", FaultOrigin::External)
        } else {
            ("is stuck", FaultOrigin::Internal)
        }
    }

    /// Whether the whole process has stopped running, and not just its compute thread.
    fn is_frozen(&self, rank: &Rank) -> bool {
        let timeout = (self.limits.step_timeout / 2).max(3 * HEARTBEAT);
        rank.observed.stopped
            || (rank.process == Process::Up && self.now - rank.last_heartbeat > timeout)
    }

    fn is_tensor_parallel(&self) -> bool {
        self.deployment.as_ref().is_some_and(|model| model.plan.mode == Mode::TensorParallel)
    }
}
