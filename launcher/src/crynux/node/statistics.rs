//! Which side has run the latest inference tasks, and why.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::web::status::{DelegatedTasks, Routing, truncated};

const MAX_TASKS: usize = 1000;
const MAX_REASONS: usize = 8;
/// How many of a model's latest tasks say which side should hold it.
const RECENT_TASKS: usize = 8;

#[derive(Default)]
pub struct Statistics {
    tasks: VecDeque<(String, Side)>,
    /// Tasks since the worker started.
    pub total: usize,
}

pub enum Side {
    /// `speed_up` is the model's, as measured on tasks that both sides have run.
    Native {
        time: Duration,
        speed_up: Option<f64>,
    },
    Delegate {
        reason: String,
        is_covered: bool,
    },
}

impl Statistics {
    pub fn add(&mut self, model: &str, mut side: Side) {
        if let Side::Delegate { reason, .. } = &mut side {
            *reason = truncated(reason);
        }
        self.total += 1;
        self.tasks.push_back((truncated(model), side));
        self.tasks.drain(..self.tasks.len().saturating_sub(MAX_TASKS));
    }

    /// Whether at least half of the model's latest tasks may run natively, counting a new one.
    pub fn is_mostly_covered(&self, model: &str) -> bool {
        let model = truncated(model);
        let own = self.tasks.iter().rev().filter(|(name, _)| *name == model);
        let is_uncovered =
            |(_, side): &&_| matches!(side, Side::Delegate { is_covered: false, .. });
        let recent: Vec<_> = own.take(RECENT_TASKS - 1).collect();
        2 * recent.iter().copied().filter(is_uncovered).count() <= recent.len() + 1
    }

    pub fn summary(&self) -> Routing {
        let (mut native_tasks, mut native_seconds, mut stock_seconds) = (0, 0.0, 0.0);
        let mut reasons = BTreeMap::new();
        for (model, side) in &self.tasks {
            match side {
                Side::Native { time, speed_up } => {
                    native_tasks += 1;
                    native_seconds += speed_up.map_or(0.0, |_| time.as_secs_f64());
                    stock_seconds += speed_up.map_or(0.0, |ratio| time.as_secs_f64() * ratio);
                }
                Side::Delegate { reason, .. } => *reasons.entry((model, reason)).or_insert(0) += 1,
            }
        }
        let delegated = reasons.into_iter().map(|((model, reason), tasks)| DelegatedTasks {
            model: model.clone(),
            reason: reason.clone(),
            tasks,
        });
        let mut delegated: Vec<_> = delegated.collect();
        delegated.sort_by_key(|it| std::cmp::Reverse(it.tasks));
        delegated.truncate(MAX_REASONS);
        let speed_up = (native_seconds > 0.0).then(|| stock_seconds / native_seconds);
        Routing {
            tasks: self.tasks.len(),
            native_tasks,
            speed_up,
            delegated,
            verifying: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn native(seconds: u64, speed_up: Option<f64>) -> Side {
        Side::Native { time: Duration::from_secs(seconds), speed_up }
    }

    fn delegated(reason: &str) -> Side {
        Side::Delegate { reason: reason.into(), is_covered: false }
    }

    #[test]
    fn the_speed_up_weighs_each_task_by_its_time() {
        let mut statistics = Statistics::default();
        for side in [native(3, Some(2.0)), native(1, Some(6.0)), native(9, None)] {
            statistics.add("a/b", side);
        }
        for reason in ["rare", "usual", "usual"] {
            statistics.add("a/c", delegated(reason));
        }
        assert_eq!(
            statistics.summary().to_string(),
            "3 of the last 6 tasks ran natively (50%), 3.0 times as fast as the stock worker; \
             2 of a/c went to the delegate: usual; 1 of a/c went to the delegate: rare"
        );
    }

    #[test]
    fn a_model_is_mostly_covered_by_its_own_latest_tasks() {
        let mut statistics = Statistics::default();
        (0..20).for_each(|_| statistics.add("a/b", delegated("no pass")));
        assert!(statistics.is_mostly_covered("a/c"));
        let mut after_one_more = || {
            statistics.add("a/b", Side::Delegate { reason: "no room".into(), is_covered: true });
            statistics.is_mostly_covered("a/b")
        };
        assert_eq!([(); 4].map(|()| after_one_more()), [false, false, true, true]);
    }
}
