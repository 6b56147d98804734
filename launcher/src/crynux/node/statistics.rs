//! Which side has run the latest inference tasks, and why.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::web::status::{DelegatedTasks, Routing, truncated};

const MAX_TASKS: usize = 1000;
const MAX_REASONS: usize = 8;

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
    },
}

impl Statistics {
    pub fn add(&mut self, model: &str, mut side: Side) {
        if let Side::Delegate { reason } = &mut side {
            *reason = truncated(reason);
        }
        self.total += 1;
        self.tasks.push_back((truncated(model), side));
        self.tasks.drain(..self.tasks.len().saturating_sub(MAX_TASKS));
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
                Side::Delegate { reason } => *reasons.entry((model, reason)).or_insert(0) += 1,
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
        Side::Delegate { reason: reason.into() }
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
            "3 of the last 6 tasks ran natively (50%), 3.0 times as fast as the stock worker once loaded; \
             2 of a/c went to the delegate: usual; 1 of a/c went to the delegate: rare"
        );
    }
}
