//! How often, and how soon, something may be restarted.

use std::time::{Duration, Instant};

/// This much time without a failure earns one restart back.
const REFILL_INTERVAL: Duration = Duration::from_secs(60);
const FIRST_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct RestartBudget {
    limit: u32,
    spent: u32,
    healthy_since: Option<Instant>,
}

impl RestartBudget {
    pub fn new(limit: u32) -> Self {
        Self { limit, spent: 0, healthy_since: None }
    }

    pub fn limit(&self) -> u32 {
        self.limit
    }

    /// Starts the time that refills the budget.
    pub fn mark_healthy(&mut self, now: Instant) {
        self.healthy_since.get_or_insert(now);
    }

    /// How many restarts count against the limit at this time.
    pub fn spent(&self, now: Instant) -> u32 {
        let healthy = self.healthy_since.map_or(Duration::ZERO, |since| now - since);
        self.spent.saturating_sub(healthy.div_duration_f64(REFILL_INTERVAL) as u32)
    }

    /// Takes one restart and returns its number, or `None` if there is none left.
    pub fn spend(&mut self, now: Instant) -> Option<u32> {
        (self.spent, self.healthy_since) = (self.spent(now), None);
        (self.spent < self.limit).then(|| {
            self.spent += 1;
            self.spent
        })
    }

    /// The wait before starting something that has failed this often in a row. The first restart
    /// is immediate, since a task is waiting for it.
    pub fn back_off(failures: u32) -> Duration {
        match failures.checked_sub(2) {
            None => Duration::ZERO,
            Some(doublings) => (FIRST_DELAY * (1 << doublings.min(16))).min(MAX_DELAY),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_healthy_time_refills() {
        let (mut budget, start) = (RestartBudget::new(2), Instant::now());
        assert_eq!([0; 3].map(|_| budget.spend(start)), [Some(1), Some(2), None]);
        assert_eq!(budget.spend(start + 10 * REFILL_INTERVAL), None);
        budget.mark_healthy(start + 10 * REFILL_INTERVAL);
        assert_eq!([0; 2].map(|_| budget.spend(start + 11 * REFILL_INTERVAL)), [Some(2), None]);
    }

    #[test]
    fn back_off_doubles_up_to_a_ceiling() {
        let delays =
            [1, 2, 3, 4, 1000].map(|failures| RestartBudget::back_off(failures).as_millis());
        assert_eq!(delays, [0, 100, 200, 400, 10_000]);
    }
}
