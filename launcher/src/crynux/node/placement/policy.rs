//! The rules for unloading a model that the next real task could need.
//!
//! For a replay, each bounds one harm: a missed deadline, time that is never won back, and a replay
//! that has no chance to finish.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The native side is taken to save half of the stock worker's time.
const PAYBACK: u32 = 2;
const MAX_GAPS: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Wait {
    #[error("it needs more tasks")]
    Tasks,
    #[error(
        "a replay has no room beside the loaded model, which would take about {} s to load again; \
         it waits for a lighter model, a restart of the node, verify, or a higher --max-cold-start",
        .0.as_secs()
    )]
    Deadline(Duration),
    #[error(
        "a replay has no room beside the loaded model, and unloading it would not pay back yet"
    )]
    Payback,
    #[error("a replay has no room beside the loaded model, and waits for a longer pause")]
    Pause,
}

/// What a model's kept tasks would gain.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// The stock worker's time on tasks that would have run natively, had the replays been done.
    missed: Duration,
    /// How often a model has been unloaded for them since the last pass.
    attempts: u32,
}

impl Demand {
    pub fn on_missed_task(&mut self, time: Duration) {
        self.missed += time;
    }

    pub fn on_unloaded(&mut self) {
        *self = Self { missed: Duration::ZERO, attempts: self.attempts + 1 };
    }

    pub fn on_pass(&mut self) {
        self.attempts = 0;
    }
}

/// The pauses between real tasks.
pub struct Pauses {
    started: Instant,
    latest: VecDeque<Duration>,
}

impl Pauses {
    pub fn new(now: Instant) -> Self {
        Self { started: now, latest: VecDeque::new() }
    }

    pub fn start(&mut self, now: Instant) {
        self.started = now;
    }

    pub fn end(&mut self, now: Instant) {
        self.latest.push_back(now - self.started);
        self.latest.drain(..self.latest.len().saturating_sub(MAX_GAPS));
    }

    /// What is left of a median pause. One that has already lasted longer may last as long again.
    pub fn expected_rest(&self, now: Instant) -> Duration {
        let (mut sorted, elapsed) = (Vec::from(self.latest.clone()), now - self.started);
        sorted.sort();
        let median = sorted.get(sorted.len().saturating_sub(1) / 2).copied().unwrap_or_default();
        median.checked_sub(elapsed).unwrap_or(elapsed)
    }
}

/// Whether the stock worker has spent so long on tasks that could have been native, that waiting has
/// lost as much as a cold start would.
pub fn pays_back(missed: Duration, cold_start: Duration) -> bool {
    missed >= cold_start.saturating_mul(PAYBACK)
}

pub struct Unloading {
    /// What a real task would lose by loading that model again.
    pub cold_start: Duration,
    pub max_cold_start: Duration,
    pub demand: Demand,
    /// How long the stock worker took over the first task to replay, without loading.
    pub first_replay: Duration,
    pub expected_pause: Duration,
}

impl Unloading {
    pub fn check(&self) -> Result<(), Wait> {
        let Self { cold_start, demand: Demand { missed, attempts }, .. } = *self;
        // Doubling it after each try that brought no pass makes such tries cost an ever smaller share.
        let at_stake = cold_start.saturating_mul(2_u32.saturating_pow(attempts));
        if missed.is_zero() {
            Err(Wait::Tasks)
        } else if cold_start > self.max_cold_start {
            Err(Wait::Deadline(cold_start))
        } else if !pays_back(missed, at_stake) {
            Err(Wait::Payback)
        } else if self.expected_pause < cold_start + self.first_replay {
            Err(Wait::Pause)
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    fn unloading(cold_start: u64, demand: Demand, pause: u64) -> Result<(), Wait> {
        let (cold_start, expected_pause) = (seconds(cold_start), seconds(pause));
        let (max_cold_start, first_replay) = (seconds(30), seconds(5));
        Unloading { cold_start, max_cold_start, demand, first_replay, expected_pause }.check()
    }

    fn missed(time: u64) -> Demand {
        Demand { missed: seconds(time), attempts: 0 }
    }

    #[test]
    fn each_rule_alone_keeps_the_model_loaded() {
        assert_eq!(unloading(20, missed(40), 25), Ok(()));
        assert_eq!(unloading(0, missed(0), 25), Err(Wait::Tasks));
        assert_eq!(unloading(20, missed(39), 25), Err(Wait::Payback));
        assert_eq!(unloading(20, missed(40), 24), Err(Wait::Pause));
        assert_eq!(unloading(31, missed(9999), 9999), Err(Wait::Deadline(seconds(31))));
    }

    #[test]
    fn replays_that_are_always_interrupted_cost_a_shrinking_share() {
        let (mut demand, mut unloaded_after) = (Demand::default(), Vec::new());
        for task in 1..=1000 {
            demand.on_missed_task(seconds(10));
            if unloading(20, demand, 60).is_ok() {
                demand.on_unloaded();
                unloaded_after.push(task);
            }
        }
        assert_eq!(unloaded_after, [4, 12, 28, 60, 124, 252, 508]);
        demand.on_pass();
        assert_eq!(demand.attempts, 0);
    }

    #[test]
    fn a_pause_is_expected_to_be_a_median_one_until_it_has_outlasted_that() {
        let mut now = Instant::now();
        let mut pauses = Pauses::new(now);
        for pause in [900, 10, 60] {
            now += seconds(pause);
            pauses.end(now);
            pauses.start(now);
        }
        let rests = [0, 50, 200].map(|elapsed| pauses.expected_rest(now + seconds(elapsed)));
        assert_eq!(rests, [60, 10, 200].map(seconds));
    }
}
